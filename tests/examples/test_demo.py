import re
import shutil

import pytest

from jaxquant.calibration import sequential
from jaxquant.examples import demo
from tests.io.trees import DATA
from tests.llm import tiny_model

TEXT = "the river runs,\nand the river bends.\n"
INT8 = "--format", "int8", "--compute", "float"  # Tests that use these share their programs.


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tiny_model.write(tmp_path)

    def run(*arguments):
        demo.main(["--model", str(folder), "--prompt", "a river", "--tokens", "5", *arguments])
        return capsys.readouterr().out

    return run


def figures(output, label):
    return [float(n) for n in re.findall(r"\d+\.\d+", re.search(f"^{label}.*", output, re.M)[0])]


def test_it_compares_both_models_on_a_text_from_windows(run, tmp_path):
    (path := tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    output = run(*INT8, "--report", "--text", str(path))
    assert f"over {len(TEXT)} tokens" in output
    texts = re.findall(r"\[(?:float32|int8)\] (a river.{5})", output, re.S)
    assert len(texts) == 2
    assert texts[0] == texts[1]
    assert "mlp.down_proj.weight" in output
    assert figures(output, "Weights")[2] == pytest.approx(3.7, abs=0.1)
    before, after, _ = figures(output, "Perplexity")
    assert after == pytest.approx(before, rel=0.02)
    assert figures(output, "KL")[0] < 0.002
    assert len(figures(output, "Tokens a second")) == 3


def test_the_cache_option_counts_in_the_accuracy(run):
    assert figures(run(*INT8, "--cache", "int2"), "KL")[0] > 0.01


@pytest.mark.slow
def test_by_default_it_compresses(run):
    assert figures(run(), "KL")[0] < 0.8 * figures(run("--format", "int4"), "KL")[0]


@pytest.mark.slow
def test_it_keeps_the_result_for_that_model_and_text(run, tmp_path, monkeypatch):
    def perplexity_and_work():
        rounded.clear()
        return figures(run("--compute", "float"), "Perplexity"), len(rounded)

    rounded, round_matrix = [], sequential.round_matrix
    monkeypatch.setattr(
        sequential, "round_matrix", lambda *a: rounded.append(1) or round_matrix(*a)
    )
    first, count = perplexity_and_work()
    assert (count, perplexity_and_work()) == (15, (first, 0))
    tiny_model.write(tmp_path, rope_theta=600.0)
    assert perplexity_and_work()[1] == 15
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"a": 0, "b": 1', '"a": 1, "b": 0'))
    assert perplexity_and_work()[1] == 15


@pytest.mark.slow
def test_it_calibrates_on_a_text_and_runs_fp8_in_float_compute(run, tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    output = run("--format", "mxfp8", "--method", "gptq", "--calibration", str(path))
    assert "float compute" in output
    before, after, _ = figures(output, "Perplexity")
    assert after == pytest.approx(before, rel=0.1)


def test_a_bitsandbytes_checkpoint_runs_as_it_is(run, tmp_path):
    folder = shutil.copytree(DATA / "bitsandbytes" / "nf4_double_sharded", tmp_path / "nf4")
    shutil.copy(tmp_path / "tokenizer.json", folder)
    output = run("--model", str(folder), "--compute", "float", "--report")
    assert "as Format('nf4', group_size=64, double_quant=256)" in output
    before, after, _ = figures(output, "Perplexity")
    assert after == pytest.approx(before, rel=1e-3)
    assert figures(output, "Weights")[2] > 5
    with pytest.raises(SystemExit, match="quantized already; leave out --format"):
        run("--model", str(folder), "--format", "int8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "int3.5"], "'int3.5' is not a format"),
        (["--group-size", "rows"], "group_size='rows'"),
        (["--method", "gptq"], "needs --calibration"),
        (["--cache", "int8,int9"], "'int9' is not a format"),
        (["--cache", "nvfp4"], "A cache cannot be in nvfp4"),
        (["--prompt", ""], "--prompt is empty"),
        (["--model", "./absent"], r"no folder \./absent"),
        (["--text", "absent.txt"], r"absent\.txt"),
    ],
)
def test_bad_arguments_give_one_line(arguments, message, run):
    with pytest.raises(SystemExit, match=message):
        run(*arguments)


def test_too_many_tokens_are_refused_before_compressing(run, tmp_path):
    tiny_model.write(tmp_path, max_position_embeddings=12)
    with pytest.raises(SystemExit, match=r"7 tokens and --tokens adds 5.* context of 12"):
        run()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text.txt", b"", "too short"),
        ("text.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("config.json", b"{", r"config\.json"),
        ("config.json", b"[]", r"config\.json"),
        ("tokenizer.json", b"{}", r"tokenizer\.json"),
        ("model.safetensors", b"cut short", r"model\.safetensors"),
    ],
)
def test_bad_files_are_named(name, content, message, run, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("--text", str(tmp_path / "text.txt"))
