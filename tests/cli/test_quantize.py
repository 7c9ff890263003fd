import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxquant as jq
from harness.processes import peak_bytes
from harness.reference import assert_close, decode
from jaxquant.io import unread
from jaxquant.llm import convert, source
from tests.io.trees import DATA, assert_identical
from tests.peers.samples import SAMPLES, logits

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("flags", "fmt", "is_portable"),
    [
        ("--format int4 --group-size 32", jq.Format("int4", group_size=32), True),
        ("--format int8", jq.Format("int8", group_size=32), True),
        ("--format int4", jq.Format("int4"), False),  # 64 does not divide a row of 96.
        ("--format nf4 --double-quant", jq.Format("nf4", double_quant=True), False),
        ("--format trellis3", jq.Format("trellis3"), False),
    ],
)
def test_quantize_writes_what_quantize_gives(
    flags, fmt, is_portable, floats, output, run, monkeypatch
):
    monkeypatch.setattr(convert, "_LEAST_SHARD_BYTES", 1)
    printed = run("quantize", floats, output, *flags.split())
    assert ("transformers opens" in printed, "Only jaxquant" in printed) == (
        is_portable,
        not is_portable,
    )
    assert len(list(output.glob("model-*" if is_portable else "jaxquant-*"))) > 1
    assert (output / "tokenizer.json").read_bytes() == (floats / "tokenizer.json").read_bytes()
    want = {
        name: jq.quantize(w, fmt, axis=1) if "_proj" in name else jax.device_put(w)
        for name, w in safetensors.numpy.load_file(floats / "model.safetensors").items()
    }
    assert_identical(*jq.dequantize((jq.io.load_pretrained(output), want)))


def test_embeddings_are_quantized_on_request_and_routers_never(output, run):
    run("quantize", SAMPLES / "qwen3_moe", output, "--format", "int8", "--embeddings")
    weights = jq.io.load_pretrained(output)
    floats = [name for name, w in weights.items() if w.ndim == 2 and not isinstance(w, jq.QArray)]
    assert floats == [f"model.layers.{i}.mlp.gate.weight" for i in range(2)]
    assert_close(logits(output), logits(SAMPLES / "qwen3_moe"), 0.03)


def write_tensors(folder, tensors, **settings):
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def change_tensors(folder, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(change(tensors), folder / "model.safetensors")


def test_only_linear_layers_are_rounded(tmp_path, output, run, normal):
    linear = ["mixer.in_proj", "mlp.shared_expert.up", *(f"mlp.experts.{i}.up" for i in range(4))]
    layers = ["mlp.gate.wg", "mlp.router.layer", "mlp.chooser", "q_norm", "pos_emb", "embed_out"]
    others = ["mixer.A_log", "mlp.experts.down_proj_bias", *(f"{name}.weight" for name in layers)]
    tensors = {name: normal(4, 64) for name in (*others, *(f"{name}.weight" for name in linear))}
    run("quantize", write_tensors(tmp_path / "in", tensors), output, "--format", "int8")
    weights = jq.io.load_pretrained(output)
    assert_identical({name: weights[name] for name in others}, {n: tensors[n] for n in others})
    assert all(isinstance(weights[f"{name}.weight"], jq.QArray) for name in linear)


def test_a_tree_of_our_own_has_its_matrices_rounded(tmp_path, output, run, normal):
    w = normal(4, 64)
    jq.save(file := tmp_path / "tree.safetensors", {"up": {"kernel": w, "bias": w}, "down": w})
    assert "Only jaxquant opens" in run("quantize", file, output, "--format", "int8")
    weights = jq.io.load_pretrained(output)
    assert [n for n, w in weights.items() if isinstance(w, jq.QArray)] == ["down", "up/kernel"]


@pytest.mark.parametrize(
    "settings",
    [{}, {"model_type": "new"}, {"model_type": "llava", "text_config": {"model_type": "new"}}],
)
def test_an_untested_model_is_not_said_to_open(settings, tmp_path, output, run, normal):
    source = write_tensors(tmp_path / "in", {"up.weight": normal(4, 64)}, **settings)
    assert "transformers" not in run("quantize", source, output, "--format", "int8")


def test_one_shard_of_a_model_is_not_said_to_open(floats, output, run):
    shard = (floats / "model.safetensors").rename(floats / "model-00001-of-00002.safetensors")
    assert "transformers" not in run("quantize", shard, output, "--format", "int8")


@pytest.mark.parametrize("has_code", [False, True])
def test_what_the_model_needs_is_copied_and_nothing_else(has_code, floats, output, run):
    code = ["modeling_own.py", "layers/attention.py"]
    data = ["qwen.tiktoken", "additional_chat_templates/tools.jinja", "1_Pooling/config.json"]
    for name in (*code, *data, ".env", "notes.txt", "scripts/train.py"):
        (floats / name).parent.mkdir(exist_ok=True)
        (floats / name).write_text("from .layers.attention import Attention")
    settings = {"auto_map": {"AutoTokenizer": ["modeling_own.Own", None]}} if has_code else {}
    (floats / "tokenizer_config.json").write_text(json.dumps(settings))
    for _ in range(2):
        run("quantize", floats, output, "--format", "int8")
    usual = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    written = [str(file.relative_to(output)) for file in output.rglob("[!.]*") if file.is_file()]
    assert sorted(written) == sorted(usual + data + code * has_code)
    assert not (output / ".env").exists()


def test_another_models_files_are_neither_removed_nor_left_with_the_new_one(floats, output, run):
    (floats / "generation_config.json").write_text("{}")
    run("quantize", floats, output, "--format", "int8")
    (floats / "generation_config.json").unlink()
    with pytest.raises(SystemExit, match=r"holds another model's generation_config\.json"):
        run("quantize", floats, output, "--format", "int8")
    assert (output / "generation_config.json").exists()


@pytest.mark.parametrize(
    ("name", "value", "flags"),
    [
        (UP, np.inf, "--format int8"),
        (UP, np.nan, "--format int8"),
        (UP, -np.inf, "--bits 4"),
        ("model.embed_tokens.weight", np.nan, "--format int8"),
        ("model.norm.weight", np.inf, "--format int8"),
    ],
)
def test_a_weight_that_is_not_finite_is_refused(
    name, value, flags, floats, output, run, monkeypatch
):
    def spoil(tensors):
        tensors[name].flat[-1] = value
        return tensors

    monkeypatch.setattr(unread, "_PIECE_VALUES", 1000)
    change_tensors(floats, spoil)
    with pytest.raises(SystemExit, match=f"at '{name}': it holds NaN or infinity"):
        run("quantize", floats, output, *flags.split())
    assert list(output.parent.iterdir()) == [floats]


def test_float16_weights_whose_scales_float16_cannot_hold(tmp_path, output, run, normal):
    tensors = {"usual.weight": normal(4, 64), "small.weight": normal(4, 64) * 3e-6}
    tensors = {name: w.astype(np.float16) for name, w in tensors.items()}
    run("quantize", write_tensors(tmp_path / "in", tensors), output, "--format", "int8")
    weights = jq.io.load_pretrained(output)
    assert [weights[name].format.scale_dtype for name in tensors] == [np.float16, np.float32]
    for name, w in tensors.items():
        assert_close(decode(weights[name]), w.astype(np.float64), 0.007)

    largest = {"large.weight": np.full((4, 64), 65504, np.float16)}
    with pytest.raises(SystemExit, match=r"'large\.weight': rounding takes a weight past 65504"):
        run("quantize", write_tensors(tmp_path / "large", largest), output, "--format", "int8")


def test_a_few_rows_too_small_for_float16_scales_lose_only_its_last_bit(
    tmp_path, output, run, normal
):
    w = normal(16, 64)
    w[:4] *= np.float32([[3e-7], [3e-6], [1e-5], [3e-5]])
    source = write_tensors(tmp_path / "in", {"up.weight": (w := w.astype(np.float16))})
    run("quantize", source, output, "--format", "int8")
    errors = np.abs(decode(jq.io.load_pretrained(output)["up.weight"]) - w).max(1)
    assert (errors <= np.abs(w).max(1) / 127 + np.finfo(np.float16).smallest_subnormal).all()


def test_a_mask_may_hold_infinities(floats, output, run):
    change_tensors(floats, lambda tensors: tensors | {"mask": np.float32([[0, -np.inf]])})
    run("quantize", floats, output, "--format", "int8")
    assert jq.io.load_pretrained(output)["mask"].tolist() == [[0, -np.inf]]


@pytest.mark.parametrize("name", ["compressed_tensors", "own", "calibrated"])
def test_the_folders_of_the_first_release_still_run(name):
    """tests/io/data/make_folders.py wrote them, and that release's logits."""
    # Its embedding decodes to the checkpoint's bfloat16, where that release decoded to float32.
    tolerance = 2**-8 if name == "own" else 2e-5
    model = jq.llm.load(DATA / "folders" / name)
    tokens = np.array([model.tokenizer.encode("dbebfjcg").ids])
    with np.load(DATA / "folders" / "logits.npz") as expected:
        assert_close(jax.jit(model.logits)(model.params, tokens), expected[name], tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--format int4", "--format nf4 --double-quant --embeddings"])
def test_ten_times_smollm2_needs_under_three_times_its_largest_tensor(flags, floats, tmp_path):
    (large := tmp_path / "large").mkdir()
    file = source.locate("HuggingFaceTB/SmolLM2-135M") / "model.safetensors"
    tensors = jq.io.load_pretrained(file)
    for i in range(10):
        safetensors.numpy.save_file(
            {f"{i}.{name}": np.asarray(a) for name, a in tensors.items()},
            large / f"{i}.safetensors",
        )
    own, peak = (
        peak_bytes("quantize", m, tmp_path / f"{m.name}-out", *flags.split())
        for m in (floats, large)
    )
    largest = max(a.nbytes for a in tensors.values())
    print(f"{(peak - own) / largest:.2f} times the largest tensor, above {own / 1e6:.0f} MB")
    assert peak - own < 3 * largest
