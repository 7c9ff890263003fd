"""`jaxquant compare`, against float64 NumPy on the logits of each model."""

import dataclasses
import json
import shutil

import gguf
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxquant as jq
from jaxquant import cli
from jaxquant.llm import calibration_text, quality
from tests.calibration.test_compare import divergence, log_softmax
from tests.io.gguf.models import convert
from tests.llm import tiny_model
from tests.peers.samples import SAMPLES

LETTERS = "abcdefghijklmnopqrstuvwxyz .,\n'?"
TEXT = "a river rarely\nruns."


@pytest.fixture
def folder(tmp_path):
    return tiny_model.write(tmp_path / "float", max_position_embeddings=8)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT.replace("\n", "\r\n"), "utf-8-sig", newline="")
    return tmp_path / "text.txt"


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def letters(tokens):
    def write(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("one that jaxquant cannot run")
        writer.add_token_list(tokens)

    return write


def logits_of(path, windows):
    model = jq.llm.load(path)
    return np.asarray(jax.jit(model.logits)(jq.dequantize(model.params), windows))[..., :32]


def test_a_gguf_file_with_its_own_head_settings_and_padding(folder, file, tmp_path, normal):
    """The tokenizer has a BOS, the context holds 8 tokens, and the last window is short."""
    other = tiny_model.write(tmp_path / "other", rope_theta=50.0, tie_word_embeddings=False)
    tensors = safetensors.numpy.load_file(other / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.vstack([tensors[name], normal(2, 64)])
    safetensors.numpy.save_file(tensors, other / "model.safetensors")
    small = tmp_path / "small.gguf"
    convert(other, small, gguf.GGMLQuantizationType.Q8_0, letters([*LETTERS, "[PAD32]", "[PAD33]"]))
    bos, text = {"SpecialToken": {"id": "?", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    template = {"type": "TemplateProcessing", "single": [bos, text], "pair": [bos, text]}
    template["pair"].append({"Sequence": {"id": "B", "type_id": 0}})
    template["special_tokens"] = {"?": {"id": "?", "ids": [31], "tokens": ["?"]}}
    edit(folder / "tokenizer.json", lambda tokenizer: tokenizer | {"post_processor": template})

    result = quality.measure(jq.llm.load(folder), jq.llm.load(small), file, compute=None)

    windows = np.array([LETTERS.index(c) for c in "?a river? rarely?\nruns.a"]).reshape(3, 8)
    a, b = logits_of(folder, windows), logits_of(small, windows)
    divergences = divergence(a, b).ravel()[:-1]
    assert result.comparison.distance == pytest.approx(divergences.mean(), 1e-3)
    scores = np.take_along_axis(log_softmax(b)[:, :-1], windows[:, 1:, None], -1).ravel()[:-1]
    assert result.comparison.perplexity == pytest.approx(np.exp(-scores.mean()), 1e-3)
    row, column = divmod(divergences.argmax(), 8)
    assert str(result).endswith(repr("".join(LETTERS[i] for i in windows[row, : column + 1])))
    assert str(result).startswith(f"On 20 tokens of {file}, with float compute:")


def test_a_gptq_folder_with_no_tokenizer_on_the_float_models_own_text(tmp_path, capsys):
    small = jq.llm.load(SAMPLES / "gptq")
    floats = {name: np.array(w, "f4", order="C") for name, w in jq.dequantize(small.params).items()}
    floats["model.layers.0.mlp.up_proj.weight"] *= 2
    safetensors.numpy.save_file(floats, tmp_path / "model.safetensors")
    shutil.copy(SAMPLES / "gptq" / "config.json", tmp_path)
    edit(tmp_path / "config.json", lambda c: {k: v for k, v in c.items() if "quant" not in k})

    cli.main(["compare", str(tmp_path), str(small.path), "--tokens", "8", "--costliest", "3"])

    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "On 8 tokens that the float model wrote, with int8 compute:"
    original = jq.llm.load(tmp_path)
    windows = calibration_text.own_texts(original, 1, 8, [], seed=1)
    assert not np.array_equal(windows, calibration_text.own_texts(original, 1, 8, []))
    expected = divergence(logits_of(tmp_path, windows), logits_of(small.path, windows)).mean()
    assert float(lines[2].split()[2]) == pytest.approx(expected, 0.1)
    name, cost = lines[-3].split()
    assert (name, float(cost)) == (
        "model.layers.0.mlp.up_proj.weight",
        pytest.approx(expected, 0.01),
    )


@pytest.fixture
def compared(monkeypatch):
    """Returns the arguments that `compare` would get for a call of `measure`."""

    def stop(fn, params, qparams, batches, **options):
        raise StopIteration((params, qparams, np.concatenate([tokens for (tokens,) in batches])))

    def run(*args, **options):
        with pytest.raises(StopIteration) as stopped:
            quality.measure(*args, **options)
        return stopped.value.value

    monkeypatch.setattr(quality, "compare", stop)
    return run


def test_a_long_text_is_sampled_from_end_to_end(folder, file, compared):
    model = jq.llm.load(folder)
    *_, windows = compared(model, model, file, tokens=17)
    assert [model.tokenizer.decode(row.tolist()) for row in windows] == [TEXT[:8], TEXT[-8:]]


def test_the_name_of_a_special_token_is_read_as_text(folder, file, compared):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = {"id": 32, "content": "river", "special": True} | flags
    edit(folder / "tokenizer.json", lambda tokenizer: tokenizer | {"added_tokens": [special]})
    model = jq.llm.load(folder)
    *_, windows = compared(model, model, file)
    assert windows.ravel()[:20].tolist() == list(map(LETTERS.index, TEXT))


def test_a_tied_and_an_untied_model_get_the_same_weights(folder, file, compared):
    tied = jq.llm.load(folder)
    table = tied.params["model.embed_tokens.weight"]
    untied = dataclasses.replace(tied, params=tied.params | {"lm_head.weight": 2 * table})
    params, qparams, _ = compared(tied, untied, file)
    assert params.keys() == qparams.keys()
    assert np.array_equal(2 * params["lm_head.weight"], qparams["lm_head.weight"])


def test_bad_input_is_named(folder, file, tmp_path):
    def error(*args):
        with pytest.raises(SystemExit) as stopped:
            cli.main(["compare", *map(str, args)])
        return stopped.value.code

    swapped = convert(folder, tmp_path / "a.gguf", tokenizer=letters(["b", "a", *LETTERS[2:]]))
    assert "different tokenizers: token 0 is 'a' in one and 'b'" in error(folder, swapped)
    shorter = convert(folder, tmp_path / "b.gguf", tokenizer=letters(list(LETTERS[:20])))
    assert "one has 32 tokens and the other 20" in error(folder, shorter)
    assert "Name the float model first" in error(SAMPLES / "gptq", folder)
    assert "has a tokenizer" in error(SAMPLES / "gptq", SAMPLES / "gptq", "--text", file)
    assert "missing.txt" in error(folder, folder, "--text", tmp_path / "missing.txt")
    file.write_text("a")
    assert "too short" in error(folder, folder, "--text", file)
    file.write_text(TEXT, "utf-16")
    assert "not UTF-8" in error(folder, folder, "--text", file)
