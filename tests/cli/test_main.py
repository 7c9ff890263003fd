"""What all the commands share: how they fail, and which packages they need."""

import subprocess
import sys

import pytest

from jaxquant import cli
from tests.peers.samples import SAMPLES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("quantize IN IN --format int4", "is or holds the input"),
        ("quantize IN IN/.. --format int4", "is or holds the input"),
        ("quantize IN IN/config.json --format int4", "not a folder"),
        ("quantize IN OUT --format int9", "'int9' is not a format"),
        ("quantize IN OUT --bits 4 --offset int", "leave out --offset"),
        ("quantize IN OUT --format int4 --calibration a.txt", "--calibration is for --bits"),
        ("quantize IN OUT --size 10kB", r"does not fit in 0\.01 MB\. The least --size is 0\.\d+MB"),
        ("quantize IN OUT --bits 2", "cannot be met"),
        ("quantize IN OUT --calibration IN/config.json", "Line 1 of .* is not an object with"),
        ("quantize IN OUT --workdir OUT/work", "lies in the output"),
        ("quantize GPTQ OUT --format int4", "quantized already"),
        ("inspect ./absent", r"no folder \./absent"),
        ("inspect absent.gguf", r"no file absent\.gguf"),
        ("inspect IN/tokenizer.json", "'weight_map' is missing"),
    ],
)
def test_bad_input_gives_one_line(arguments, message, floats, output, run):
    paths = {"IN": floats, "OUT": output, "GPTQ": SAMPLES / "gptq"}
    parts = (argument.partition("/") for argument in arguments.split())
    with pytest.raises(SystemExit, match=rf"^error: [^\n]*{message}[^\n]*$"):
        run(*(f"{paths.get(first, first)}{slash}{rest}" for first, slash, rest in parts))
    assert list(output.parent.iterdir()) == [floats]


@pytest.mark.parametrize(
    "arguments", ["", "quantize a", "quantize a b --size 800", "run a --prompt a --temperature -1"]
)
def test_bad_usage_gives_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")


def test_quantize_and_inspect_need_no_extra(floats, output):
    program = (
        "import sys; sys.modules.update(tokenizers=None, huggingface_hub=None, gguf=None)\n"
        "from jaxquant.cli import main\n"
        "main(['quantize', *sys.argv[1:], '--format', 'int8']); main(['inspect', sys.argv[2]])\n"
        "main(['run', sys.argv[2], '--prompt', 'a'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, floats, output], capture_output=True, text=True
    )
    assert "Format('int8'" in done.stdout
    assert (done.returncode, done.stderr.splitlines()[-1]) == (
        1,
        "error: this needs more packages: run `pip install huggingface_hub jinja2 tokenizers`.",
    )
