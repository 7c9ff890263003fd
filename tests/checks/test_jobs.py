import sys
import time

from checks.jobs import Job, run_all


def python(name, script, **options):
    return Job(name, [sys.executable, "-c", script], **options)


def summaries(jobs, seconds):
    outcomes = run_all(jobs, 2, time.monotonic() + seconds, {"GREETING": "hello"})
    return {outcome.job.name: outcome.summary for outcome in outcomes}


def test_a_hang_or_an_abort_loses_nothing_else():
    jobs = [
        python("last", "print('first'); print('alone')", alone=True),
        python("hang", "import time; print('began'); time.sleep(600)", seconds=3),
        python("abort", "import os; os.abort()"),
        python("error", "print('too far'); raise SystemExit(3)"),
        python("good", "import os; print(os.environ['GREETING'])"),
    ]
    results = summaries(jobs, 100)
    assert list(results)[-1] == "last"
    assert results == {
        "hang": "FAILED: stopped after 3 s. began",
        "abort": "FAILED: killed by SIGABRT.",
        "error": "FAILED: exit status 3. too far",
        "good": "hello",
        "last": "alone",
    }


def test_every_job_is_accounted_for_by_the_deadline():
    results = summaries([python(str(i), "import time; time.sleep(600)") for i in range(3)], 1)
    assert results["0"] == "FAILED: stopped after 1 s."
    assert results["2"] == "FAILED: no time was left to start it."
