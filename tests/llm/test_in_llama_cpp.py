"""llama.cpp judges the GGUF files that jaxquant writes. `make test-llama-cpp` installs it."""

import json
import re
import shutil
import subprocess

import jax
import numpy as np
import pytest

import jaxquant as jq
from harness.reference import assert_close, relative_error
from jaxquant import cli
from tests.cli.test_quantize import change_tensors
from tests.llm import real_shapes
from tests.llm.real_shapes import AWKWARD, MODELS, TOKENIZERS
from tests.llm.test_gguf_target import write_every_type, write_floats

pytestmark = pytest.mark.slow
PROMPT = "A river rarely runs straight for long, it's said: 1234567 bends. Größe — Москва? Yes!"


@pytest.fixture(autouse=True)
def installed(request):
    if not shutil.which("llama-debug"):
        stop = pytest.fail if request.config.getoption("--require-llama-cpp") else pytest.skip
        stop("llama.cpp's programs are not on the path")


def run(*command):
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    assert not done.returncode, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def their_tokens(path, words):
    return json.loads(run("llama-tokenize", "-m", path, "-p", words, "--ids", "--no-escape"))


def their_logits(path):
    """After the prompt's last token."""
    options = "--save-logits -t 1 -fa off -ctk f32 -ctv f32 -c 256 --logits-output-dir"
    run("llama-debug", "-m", path, "-p", PROMPT, *options.split(), path.parent / "logits")
    (file,) = (file for file in path.parent.glob("logits/*.bin") if "tokens" not in file.name)
    return np.fromfile(file, np.float32)


def our_logits(model, params=None, position=-1):
    tokens = np.array([model.tokenizer.encode(PROMPT).ids])
    assert tokens.size > 16  # So that windows and LongRoPE matter.
    return np.asarray(jax.jit(model.logits)(params or model.params, tokens))[0, position]


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_each_architecture_as_the_source_model(name, tmp_path):
    model = jq.llm.load(real_shapes.write(name, tmp_path))
    # llama.cpp takes Gemma's GELU from a table in float16.
    tolerance = 2e-3 if "gemma" in name else 5e-5
    assert_close(their_logits(write_floats(tmp_path)), our_logits(model), tolerance)


@pytest.mark.filterwarnings("ignore:llama.cpp will tokenize the spaces in ' a'")
@pytest.mark.parametrize("name", TOKENIZERS)
def test_its_tokens_are_those_of_the_source(name, tmp_path):
    tokenizer = jq.llm.load(real_shapes.write("llama", tmp_path, tokenizer=name)).tokenizer
    # A name that says Phi-3 must not bring that model's rule to another.
    path = write_floats(tmp_path, "tiny" if name == "phi 3" else "distilled-from-Phi-3")
    words = AWKWARD if name == "mistral" else f"{AWKWARD}<|end|> \nwe<think> and<s>a</s>"
    if name in ("gpt-4o", "tekken"):  # llama.cpp's patterns for these end a word at a vowel sign.
        words = words.replace("नमस्ते", "नमन")
    assert their_tokens(path, words) == tokenizer.encode(words).ids


def test_it_decodes_every_type_as_we_do(tmp_path):
    path, params = write_every_type(tmp_path)
    model = jq.llm.load(tmp_path)
    want = our_logits(model, params)
    # It rounds the activations to 8 bits, which changes far less than the weights' rounding has.
    assert relative_error(their_logits(path), want) < 0.1 * relative_error(our_logits(model), want)
    assert_close(our_logits(jq.llm.load(path)), want, 1e-4)


@pytest.mark.parametrize(
    ("name", "sizes", "kilobytes"),
    [
        ("llama 3", {"intermediate_size": 256}, 160),
        ("qwen3_moe, stacked", {}, 260),
    ],
)
def test_it_runs_what_the_command_writes(name, sizes, kilobytes, tmp_path, capsys):
    source = real_shapes.write(name, tmp_path / "floats", "bfloat16", **sizes)
    dead = "layers.1.mlp.experts.down_proj", "layers.1.mlp.down_proj"  # Float16 cannot scale them.
    change_tensors(
        source,
        lambda t: {
            n: w * w.dtype.type(1e-9 if any(map(n.count, dead)) else 1) for n, w in t.items()
        },
    )
    path, options = tmp_path / "new/small.gguf", ["--workdir", str(tmp_path / "work")]
    cli.main(["quantize", str(source), str(path), "--size", f"{kilobytes}kB", *options])
    assert re.search("It is a GGUF file.*KL divergence", capsys.readouterr().out, re.DOTALL)
    assert 0.97 * kilobytes < path.stat().st_size / 1000 <= kilobytes
    small = jq.llm.load(path)
    assert len({w.format for w in small.params.values() if isinstance(w, jq.QArray)}) > 1
    assert relative_error(their_logits(path), our_logits(small)) < 0.03
    # At a few positions, a random router chooses other experts.
    got, want = (our_logits(model, position=np.s_[:]) for model in (small, jq.llm.load(source)))
    assert np.median(list(map(relative_error, got, want))) < 0.25
