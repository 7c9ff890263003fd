"""`jaxquant quantize` with calibration, which is its default."""

import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import jaxquant as jq
from harness.reference import assert_close
from jaxquant import cli
from jaxquant.calibration import measure
from jaxquant.llm import calibration_text
from jaxquant.llm.targets import folders
from tests.calibration.test_compare import divergence
from tests.cli.test_quantize import change_tensors, write_tensors
from tests.peers.samples import SAMPLES, logits


def bytes_on_disk(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.slow
def test_by_default_it_calibrates_and_says_what_was_lost(floats, output, capsys):
    change_tensors(floats, lambda tensors: {n: w.astype("bfloat16") for n, w in tensors.items()})
    cli.main(["quantize", str(floats), str(output)])
    printed, noted = capsys.readouterr()
    assert re.search(r"about \d+ min, [\d.]+ GB of memory", noted)
    assert "Only jaxquant" in printed
    before, after = jq.llm.load(floats), jq.llm.load(output)
    assert {w.dtype.name for w in after.params.values()} == {"bfloat16"}
    matrices = [w for w in after.params.values() if w.ndim == 2]
    assert 4.4 < 8 * sum(w.nbytes for w in matrices) / sum(w.size for w in matrices) <= 4.5

    tokens = calibration_text.choose(before).held_out
    want = divergence(*(np.float64(m.logits(m.params, tokens)) for m in (before, after))).mean()
    assert float(re.search(r"KL divergence +(\S+)", printed)[1]) == pytest.approx(want, 0.03)


@pytest.mark.slow
def test_a_size_holds_for_the_files_and_reuses_the_measurements(floats, output, run, monkeypatch):
    (floats / "LICENSE").write_text("terms " * 2000)
    with pytest.raises(SystemExit, match="The least --size is") as caught:
        run("quantize", floats, output, "--size", "1kB")
    least = re.search(r"--size is ([\d.]+)MB", str(caught.value))[1]
    run("quantize", floats, output, "--size", f"{least}MB")
    assert bytes_on_disk(output) <= float(least) * 1e6

    monkeypatch.delattr(measure._Measuring, "_run_segment")
    monkeypatch.setattr(folders, "SHARD_BYTES", 20_000)
    run("quantize", floats, output, "--size", "100 KiB")
    assert 80_000 < bytes_on_disk(output) <= 102_400


@pytest.mark.slow
def test_experts_keep_their_names_and_dtypes(tmp_path, floats, output, run):
    source = shutil.copytree(SAMPLES / "qwen3_moe_partly", tmp_path / "experts")
    change_tensors(source, lambda tensors: {n: w.astype("float16") for n, w in tensors.items()})
    # Its rows are so short that most of their bits are padding.
    assert "that the float model wrote" in run("quantize", source, output, "--bits", "15.5")
    before, after = (jq.llm.load(folder).params for folder in (source, output))
    assert {name: (w.shape, w.dtype) for name, w in after.items()} == {
        name: (w.shape, w.dtype) for name, w in before.items()
    }
    assert_close(logits(output), logits(source), 0.03)


@pytest.mark.slow
def test_a_killed_command_goes_on_and_writes_the_same_bytes(floats, tmp_path):
    def start(name):
        arguments = ["quantize", floats, tmp_path / name, "--workdir", tmp_path / f"{name}.work"]
        program = "from jaxquant.cli import main; main()"
        return subprocess.Popen([sys.executable, "-c", program, *arguments])

    whole, killed = start("whole"), start("killed")
    while not list(tmp_path.glob("killed.work/*/rounded-*/checkpoint-*")):
        assert killed.poll() is None
        time.sleep(0.05)
    killed.kill()
    assert (killed.wait(), whole.wait(), start("killed").wait()) == (-signal.SIGKILL, 0, 0)
    files = (tmp_path / name / "jaxquant.safetensors" for name in ("whole", "killed"))
    assert len({file.read_bytes() for file in files}) == 1


def test_a_model_that_it_cannot_run_is_told_of_format(tmp_path, output, run, normal):
    source = write_tensors(tmp_path / "in", {"up.weight": normal(4, 64)}, model_type="new")
    with pytest.raises(SystemExit, match="`--format int8` rounds any"):
        run("quantize", source, output)
