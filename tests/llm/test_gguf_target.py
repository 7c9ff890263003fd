"""The GGUF files that jaxquant writes, as the gguf package and jaxquant read them.

test_in_llama_cpp.py has llama.cpp itself judge them.
"""

import json

import gguf
import jax
import numpy as np
import pytest

import jaxquant as jq
from harness.reference import assert_close, decode
from jaxquant import cli
from jaxquant.io.gguf.blocks import BLOCK_TYPES
from jaxquant.llm import text
from jaxquant.llm.targets.gguf import TYPES, GgufFile
from tests.cli.test_quantize import change_tensors
from tests.llm import architectures, real_shapes, tiny_model
from tests.llm.real_shapes import AWKWARD, MODELS, TOKENIZERS


def write_floats(folder, name="tiny"):
    model, path = jq.llm.load(folder), folder / "written.gguf"
    file = GgufFile(model, path, name)
    file.write_weights({}, file.model.params.__getitem__)
    return path


def write_every_type(folder):
    """Returns the file, and the weights that it must hold."""
    real_shapes.write("llama 3", folder, "bfloat16", hidden_size=256, intermediate_size=512)
    file = GgufFile(model := jq.llm.load(folder), folder / "written.gguf", "tiny")
    matrices = [name for name, w in model.params.items() if w.ndim == 2]
    plan = {name: BLOCK_TYPES[[*TYPES][i % len(TYPES)]].format for i, name in enumerate(matrices)}
    params = {
        name: jq.quantize(np.float32(w), plan[name], axis=1) if name in plan else w
        for name, w in model.params.items()
    }
    file.write_weights(plan, params.__getitem__)
    return folder / "written.gguf", params


def edit_json(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep
def test_the_file_is_the_same_model(name, tmp_path):
    source = jq.llm.load(real_shapes.write(name, tmp_path))
    written = jq.llm.load(write_floats(tmp_path))
    got, want = (jax.jit(m.logits)(m.params, architectures.TOKENS) for m in (written, source))
    assert_close(got, want, 2e-5)
    assert written.tokenizer.encode(AWKWARD).ids == source.tokenizer.encode(AWKWARD).ids
    assert written.chat_template.source == real_shapes.TEMPLATE


@pytest.mark.slow
def test_packing_changes_no_value_of_any_type(tmp_path):
    path, params = write_every_type(tmp_path)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert {tensor.tensor_type.name for tensor in tensors.values()} == {*TYPES, "F32"}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, q in params.items():
        if isinstance(q, jq.QArray):
            tensor = tensors[names.get_name(name, try_suffixes=[".weight"])]
            got = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
            if "q_proj" in name or "k_proj" in name:
                got = got.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(got.shape)
            assert_close(got, decode(q), 1e-7)
            assert tensor.n_bytes == q.nbytes


@pytest.mark.parametrize("pre", list(TOKENIZERS)[:7])
def test_a_pre_tokenizer_gets_its_name(pre, tmp_path):
    path = write_floats(real_shapes.write("llama", tmp_path, tokenizer=pre))
    assert jq.io.gguf_metadata(path)["tokenizer.ggml.pre"] == pre


def test_the_awkward_text_tells_the_pre_tokenizers_apart(tmp_path):
    def tokens(pre):
        tokenizer = text.load_tokenizer(tmp_path, real_shapes.tokenizer_json(pre))
        return tuple(tokenizer.encode(AWKWARD, add_special_tokens=False).ids)

    assert len(set(map(tokens, ["gpt-2", "smollm", "dbrx", "qwen2", "gpt-4o", "tekken"]))) == 6


def test_every_end_token_is_named(tmp_path):
    metadata = jq.io.gguf_metadata(
        write_floats(real_shapes.write("llama", tmp_path, eos_token_id=[3, 5]))
    )
    ids = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom")]
    assert ids == [1, 4, 5, None]  # llama.cpp knows <|endoftext|> by its text.


def test_a_window_that_llama_cpp_ignores_ends_the_context(tmp_path):
    real_shapes.write("mistral", tmp_path, sliding_window=24, max_position_embeddings=99)
    with pytest.warns(UserWarning, match="window of 24 tokens, and not 99"):
        assert jq.io.gguf_metadata(write_floats(tmp_path))["llama.context_length"] == 24


def test_spaces_that_llama_cpp_treats_otherwise_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="tokenize the spaces in ' a' otherwise"):
        write_floats(real_shapes.write("mistral", tmp_path, tokenizer="mistral"))


def test_a_folder_made_from_a_file_keeps_what_the_file_had(tmp_path):
    real_shapes.write("qwen2", tmp_path / "floats")
    edit_json(
        tmp_path / "floats/tokenizer_config.json",
        lambda settings: settings.update({"tokenizer.ggml.pre": "deepseek-r1-qwen"}),
    )
    first, folder = write_floats(tmp_path / "floats"), tmp_path / "folder"
    cli.main(["quantize", str(first), str(folder), "--format", "int8"])
    assert jq.llm.load(folder).config["architectures"] == ["Qwen2ForCausalLM"]
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    (folder / ".jaxquant.json").unlink()
    (tmp_path / "floats/model.safetensors").rename(folder / "model.safetensors")
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    before, after = map(jq.io.gguf_metadata, (first, write_floats(folder)))
    assert after == before
    assert after["tokenizer.ggml.pre"] == "deepseek-r1-qwen"


def test_a_file_made_from_a_file_has_the_same_keys(tmp_path):
    first = write_floats(real_shapes.write("gemma3", tmp_path))
    file = GgufFile(jq.llm.load(first), second := tmp_path / "second.gguf", "tiny")
    file.write_weights({}, file.model.params.__getitem__)
    assert jq.io.gguf_metadata(second) == jq.io.gguf_metadata(first)


def test_it_leaves_out_a_vision_tower(tmp_path):
    def nested(tensors):
        tower = {"vision_tower.patches.weight": np.ones((8, 64), np.float32)}
        return tower | {f"language_model.{name}": w for name, w in tensors.items()}

    plain = write_floats(real_shapes.write("gemma3", tmp_path)).read_bytes()
    change_tensors(tmp_path, nested)
    edit_json(
        tmp_path / "config.json", lambda c: c.update(text_config=dict(c), model_type="gemma3")
    )
    assert write_floats(tmp_path).read_bytes() == plain


def refusal(folder, output, *options):
    with pytest.raises(SystemExit) as caught:
        cli.main(["quantize", str(folder), str(output), "--workdir", str(folder / "w"), *options])
    assert not (folder / "w").exists()  # Calibration has not started.
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "this model's activation"),
        ("qwen2", architectures.CASES["yarn tuned"], "this model's RoPE settings"),
        ("qwen2", {"head_dim": 32}, "add up to its hidden_size"),
        ("qwen3", {"attention_bias": True}, "with attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "this model's norm_topk_prob"),
        ("gemma3", architectures.CASES["gemma3 capped"], "this model's layer_types"),
        ("llama", {"eos_token_id": [10, 11, 12]}, "room for three"),
    ],
)
def test_a_model_that_llama_cpp_would_change_is_refused(name, changes, message, tmp_path):
    assert message in refusal(real_shapes.write(name, tmp_path, **changes), tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(individual_digits=False), "pre-"),
        (lambda t: t["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True), "pre-"),
        (lambda t: t.update(normalizer={"type": "Lowercase"}), "its normalizer is not"),
        (lambda t: t.update(pre_tokenizer=None), "neither works on bytes"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_change_is_refused(change, message, tmp_path):
    edit_json(real_shapes.write("llama", tmp_path) / "tokenizer.json", change)
    assert message in refusal(tmp_path, tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--bits", "4"], "The least that can is 4.5"),
        (["--size", "50kB"], "The least --size is"),
        (["--for", "vllm"], "writes a folder"),
    ],
)
def test_what_a_file_cannot_be_is_refused(options, message, tmp_path):
    assert message in refusal(real_shapes.write("llama", tmp_path), tmp_path / "m.gguf", *options)


def test_another_file_is_never_replaced(tmp_path):
    (output := tmp_path / "m.gguf").write_text("mine")
    assert "jaxquant did not write it" in refusal(tiny_model.write(tmp_path / "in"), output)
    assert output.read_text() == "mine"
    ours = write_floats(real_shapes.write("llama", tmp_path / "other"))
    with pytest.raises(SystemExit, match="is or holds the input"):
        cli.main(["quantize", str(ours), str(ours)])
    with pytest.raises(SystemExit, match="leave out --format"):
        cli.main(["quantize", str(tmp_path / "in"), str(ours), "--format", "int8"])
