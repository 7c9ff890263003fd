"""The samples are other libraries' own files. `make test-peers` runs those libraries themselves."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness.reference import decode, levels_of
from jaxquant import io
from jaxquant.io.huggingface import pretrained_writer, streaming
from tests.io.trees import DATA, assert_identical
from tests.peers import samples
from tests.peers.samples import SAMPLES

K = "model.layers.0.self_attn.k_proj"


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(SAMPLES / name, tmp_path / name)


def change_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    settings = config["quantization_config"]
    if "weights" in changes:
        settings["config_groups"]["group_0"]["weights"] |= changes.pop("weights")
    settings |= changes
    (folder / "config.json").write_text(json.dumps(config))


def write(folder, tensors, settings=None, name="model.safetensors"):
    safetensors.numpy.save_file(tensors, folder / name)
    if settings:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))


@pytest.mark.parametrize("name", samples.ARCHITECTURES + samples.QUANTIZED)
def test_values_and_logits_are_those_of_the_library_that_wrote_them(name, small_pieces):
    samples.check(SAMPLES / name)


def test_symmetric_gptq_needs_no_zero_points():
    q = io.load_pretrained(SAMPLES / "gptq")[f"{K}.weight"]
    assert (type(q), q.format) == (
        jq.QArray,
        jq.Format("int4", group_size=32, scale_dtype="float16"),
    )


def test_a_zero_point_of_0_in_the_first_gptq_format(tmp_path):
    zeros = np.array([0, 5, 0, 0, 15, 1, 0, 7])
    word = (sum(int(z) << 4 * i for i, z in enumerate(zeros)) - 0x11111111) % 2**32
    tensors = {
        "a.qweight": np.zeros((1, 8), np.int32),
        "a.qzeros": np.uint32([[word]]).view(np.int32),
        "a.scales": np.ones((1, 8), np.float16),
    }
    write(tmp_path, tensors, {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False})
    np.testing.assert_array_equal(
        jq.dequantize(io.load_pretrained(tmp_path)["a.weight"])[:, 0], -zeros
    )


def test_older_compressed_tensors_with_spare_bits_and_act_order(tmp_path, normal):
    rng = np.random.default_rng(0)
    levels, groups, scales = rng.integers(0, 8, (2, 64)), rng.permutation(64) // 32, normal(2, 2)
    words = (
        np.pad(levels, [(0, 0), (0, 6)]).reshape(2, 7, 10) << 3 * np.arange(10)[None, None]
    ).sum(-1)
    tensors = {
        "packed": np.int32(words),
        "scale": scales,
        "shape": np.array([2, 64]),
        "g_idx": np.int32(groups),
    }
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 3, "group_size": 32}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    write(tmp_path, {f"a.weight_{part}": a for part, a in tensors.items()}, settings)
    got = jq.dequantize(io.load_pretrained(tmp_path)["a.weight"])
    np.testing.assert_allclose(got, (levels - 4) * scales[:, groups], 1e-6)


def test_fp8_in_blocks_that_do_not_divide_the_weight(tmp_path, normal):
    codes, scales = normal(5, 40).astype(jnp.float8_e4m3fn), normal(2, 2)
    settings = {"quant_method": "fp8", "weight_block_size": [4, 32]}
    write(tmp_path, {"a.weight": codes, "a.weight_scale_inv": scales}, settings)
    want = np.float32(codes) * scales.repeat(4, 0).repeat(32, 1)[:5, :40]
    np.testing.assert_array_equal(jq.dequantize(io.load_pretrained(tmp_path)["a.weight"]), want)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, copy):
    folder = copy(name)
    (folder / "config.json").unlink()
    (folder / file).write_bytes(json.dumps(settings).encode("utf-8-sig"))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_identical(io.load_pretrained(folder), io.load_pretrained(SAMPLES / name))


def test_bitsandbytes_and_our_own_files(tmp_path, normal):
    folder = DATA / "bitsandbytes" / "nf4_double_sharded"
    assert_identical(io.load_pretrained(folder), io.load_bitsandbytes(folder))
    q = jq.quantize(normal(64, 4), jq.Format("nf4", rotate=True))
    jq.save(tmp_path / "ours.safetensors", {"layers": [{"w": q}], "step": 7})
    assert_identical(io.load_pretrained(tmp_path), {"layers/0/w": q, "step": 7})


@pytest.mark.parametrize(
    "names",
    [
        ("encoder.safetensors", "größe.safetensors"),
        ("part-00001-of-00002.safetensors", "part-00002-of-00002.safetensors"),
        ("model-00000-of-00001.safetensors", "model-00001-of-00001.safetensors"),
    ],
)
def test_files_of_any_name_with_no_index(names, tmp_path):
    for i, name in enumerate(names):
        write(tmp_path, {f"w{i}": np.full(2, i, np.float32)}, name=name)
    (tmp_path / f"._{names[0]}").write_bytes(b"what macOS leaves in an archive")
    assert_identical(io.load_pretrained(tmp_path), {"w0": jnp.zeros(2), "w1": jnp.ones(2)})


def test_an_index_decides_and_other_files_are_mentioned(tmp_path):
    (tmp_path / "parts").mkdir()
    write(tmp_path, {"w": np.ones(2, np.float32)}, name="parts/a.safetensors")
    write(tmp_path, {"w": np.zeros(2, np.float32)}, name="consolidated.safetensors")
    index = {"weight_map": {"w": "parts/a.safetensors"}}
    (tmp_path / "diffusion.safetensors.index.json").write_text(json.dumps(index))
    with pytest.warns(UserWarning, match=r"also holds \['consolidated.safetensors'\]"):
        assert_identical(io.load_pretrained(tmp_path), {"w": jnp.ones(2)})


@pytest.mark.parametrize(
    "name", ["../w.safetensors", "a/../../w.safetensors", "..\\w", "C:w", None]
)
def test_an_index_cannot_point_outside(name, tmp_path):
    write(tmp_path, {"w": np.ones(2)}, name="w.safetensors")
    (folder := tmp_path / "model").mkdir()
    index = {"weight_map": {"w": name or str(tmp_path / "w.safetensors")}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(
        ValueError, match=r"index\.json: the file name .* points outside the folder"
    ):
        io.load_pretrained(folder)


def test_missing_repeated_and_pickled_files_are_named(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"a pickle")
    with pytest.raises(FileNotFoundError, match=r"Pickled checkpoints.* are never read"):
        io.load_pretrained(tmp_path)
    write(tmp_path, {"w": np.ones(2)}, name="m-00001-of-00002.safetensors")
    with pytest.raises(FileNotFoundError, match=r"m-00002-of-00002\.safetensors is missing"):
        io.load_pretrained(tmp_path)
    write(tmp_path, {"w": np.ones(2)}, name="m-00002-of-00002.safetensors")
    with pytest.raises(ValueError, match=r"both m-00001.* and m-00002.* hold 'w'"):
        io.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptq", {"quant_method": "aqlm"}, "quant_method is 'aqlm'"),
        ("gptq", {"quant_method": "bitsandbytes"}, "does not explain the tensor"),
        ("gptq", {"bits": 8}, r"qweight is int32\[8, 64\], but the settings need int32\[16, 64\]"),
        ("gptq", {"bits": "4"}, "bits is '4'"),
        ("gptq", {"group_size": 64}, "qzeros is"),
        ("gptq", {"group_size": 0}, "group_size is 0"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"sym": "false"}, "must be true or false"),
        ("gptq", {"quant_method": "awq", "format": None}, "qzeros is"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("awq", {"quant_method": "gptq", "format": None, "desc_act": True}, "no g_idx"),
        ("int4_zero_points", {"weights": {"num_bits": 8}}, "weight_packed is"),
        ("int4_zero_points", {"weights": {"group_size": 16}}, "weight_scale is"),
        ("int4_zero_points", {"weights": {"symmetric": True}}, "say symmetric"),
        ("int4_zero_points", {"weights": {"type": "codebook"}}, "type 'codebook'"),
        ("int4_zero_points", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("int4_zero_points", {"transform_config": {"a": 1}}, "transform_config"),
        ("int4_zero_points", {"config_groups": {}}, "no target"),
        ("fp8_blocks", {"weights": {"type": "int"}}, "float8_e4m3fn.*need int8"),
    ],
)
def test_settings_that_disagree_with_the_tensors(name, changes, message, copy):
    change_settings(folder := copy(name), **changes)
    with pytest.raises(ValueError, match=rf"{name}: config\.json: .*{message}"):
        io.load_pretrained(folder)


def test_a_scheme_with_no_tensors_and_tensors_with_no_scheme(copy, tmp_path):
    shutil.copy(SAMPLES / "awq" / "config.json", folder := copy("qwen2"))
    with pytest.raises(ValueError, match="no tensor is quantized in that way"):
        io.load_pretrained(folder)
    for name in ("awq", "fp8_blocks"):
        ((folder := copy(name)) / "config.json").unlink()
        with pytest.raises(ValueError, match="no scheme is described"):
            io.load_pretrained(folder)


@pytest.mark.parametrize(
    "fmt",
    [
        "int4",
        jq.Format("int3", offset="int", rotate=True),
        jq.Format("nf4", double_quant=True),
        "nvfp4",
        jq.Format("int8", group_size="tensor", offset="int"),
    ],
)
def test_quantizing_while_reading(fmt, tmp_path, normal, monkeypatch):
    monkeypatch.setattr(streaming, "_PIECE_WEIGHTS", 300)
    tensors = {"w": normal(9, 70).astype(jnp.bfloat16), "stack": normal(2, 3, 70), "b": normal(4)}
    write(tmp_path, tensors)
    want = jax.device_put(tensors) | {"w": jq.quantize(tensors["w"], fmt, axis=1)}
    got = io.load_pretrained(tmp_path, format=fmt)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_identical(*jq.dequantize((got, want)))  # Their padding may differ.
    want["stack"] = jq.quantize(tensors["stack"], fmt, axis=2)
    assert_identical(
        io.load_pretrained(tmp_path, format=lambda name, w: fmt)["stack"], want["stack"]
    )


def test_a_nan_is_found_when_quantizing_in_two_passes(tmp_path, normal):
    w = normal(4, 128)
    w[2, 70] = np.nan
    write(tmp_path, {"w": w})
    with pytest.raises(ValueError, match="at 'w': it holds NaN or infinity"):
        io.load_pretrained(tmp_path, format=lambda *_: jq.Format("int8", group_size="tensor"))


def test_the_search_and_options_that_do_nothing(tmp_path, normal):
    write(tmp_path, {"w": (w := normal(16, 128))})
    plain, searched = (
        np.square(decode(io.load_pretrained(tmp_path, format="int4", method=method)["w"]) - w).sum()
        for method in ("absmax", "search")
    )
    assert searched < 0.97 * plain
    with pytest.warns(UserWarning, match="`format` does nothing"):
        io.load_pretrained(tmp_path, format=lambda name, w: None)
    with pytest.warns(UserWarning, match="method='search' does nothing"):
        io.load_pretrained(tmp_path, method="search")


def test_shardings():
    mesh, folder = jax.make_mesh((2,), ("model",)), SAMPLES / "gptq_act_order"
    rows = NamedSharding(mesh, P("model"))
    whole = io.load_pretrained(folder)
    for shardings in (rows, dict.fromkeys(whole, rows), lambda name, w: rows):
        weights = io.load_pretrained(folder, shardings=shardings)
        assert weights[f"{K}.weight"].codes.addressable_shards[0].data.shape[0] == 16
        assert weights["model.norm.weight"].sharding == rows
        assert_identical(weights, whole)
    for shardings, message in [({"absent": rows}, "no tensor 'absent'"), ({}, "is missing")]:
        with pytest.raises(ValueError, match=f"`shardings` does not fit.*{message}"):
            io.load_pretrained(folder, shardings=shardings)


@pytest.mark.parametrize("name", ["int4_zero_points", "nvfp4"])
def test_we_write_the_tensors_that_compressed_tensors_wrote(name, tmp_path):
    def renamed(pairs):
        """vLLM joins no layers of these names, so each keeps its own global scale."""
        return {key.replace("_proj", "_layer"): value for key, value in pairs}

    def stored(folder):
        tensors = renamed(
            safetensors.deserialize((folder / "model.safetensors").read_bytes())
        ).items()
        return {k: (t["dtype"], t["shape"], "global" in k or bytes(t["data"])) for k, t in tensors}

    weights = renamed(io.load_pretrained(SAMPLES / name).items())
    io.save_pretrained(tmp_path / "ours", weights, config={})
    assert stored(tmp_path / "ours") == stored(SAMPLES / name)


def test_mixed_formats_in_shards_come_back(tmp_path, normal, monkeypatch, small_pieces):
    monkeypatch.setattr(pretrained_writer, "SHARD_BYTES", 1000)
    formats = (
        "int3",
        "int8",
        "fp8_e4m3",
        "mxfp4",
        jq.Format("int5", group_size="tensor", offset="int"),
    )
    weights = {f"{i}.weight": jq.quantize(normal(9, 128), f, axis=1) for i, f in enumerate(formats)}
    io.save_pretrained(tmp_path / "ours", weights | {"b": normal(3)}, config={"größe": 1})
    assert (tmp_path / "ours" / "model.safetensors.index.json").exists()
    assert json.loads((tmp_path / "ours" / "config.json").read_bytes())["größe"] == 1
    loaded = io.load_pretrained(tmp_path / "ours")
    for name, q in weights.items():
        assert loaded[name].format == q.format
        np.testing.assert_array_equal(levels_of(loaded[name]), levels_of(q))
        np.testing.assert_array_equal(decode(loaded[name]), decode(q))


@pytest.mark.parametrize(
    ("fmt", "nearest"),
    [
        (jq.Format("nf4", group_size=32, double_quant=True), jq.Format("int4", group_size=32)),
        (jq.Format("int4", group_size=64), jq.Format("int4", group_size=32)),
        (jq.Format("int8", rotate=True), jq.Format("int8", group_size=32)),
        (
            jq.Format("int5", group_size=16, offset="float"),
            jq.Format("int5", group_size=16, offset="int"),
        ),
        (jq.Format("fp8_e5m2"), jq.Format("fp8_e4m3")),
        (jq.Format("mxfp4", group_size=16), jq.Format("mxfp4")),
    ],
)
def test_a_format_that_cannot_be_written_is_refused_with_one_that_can(
    fmt, nearest, tmp_path, normal
):
    def save(fmt):
        weights = {"a.weight": jq.quantize(normal(4, 96), fmt, axis=1)}
        io.save_pretrained(tmp_path / "ours", weights, config={})

    with pytest.raises(ValueError, match=r"at 'a\.weight'") as error:
        save(fmt)
    assert f"that it can is {nearest}" in str(error.value)
    assert not list(tmp_path.iterdir())
    save(nearest)


def test_what_transformers_cannot_keep_quantized(tmp_path):
    weights, name = (
        io.load_pretrained(SAMPLES / "qwen3", format="int8"),
        "model.embed_tokens.weight",
    )
    with pytest.raises(ValueError, match="transposed layers"):
        io.save_pretrained(
            tmp_path, {"a.weight": weights[f"{K}.weight"]}, config={"model_type": "gpt2"}
        )
    with pytest.warns(UserWarning, match=f"{name}' and 0 more are written as the floats"):
        io.save_pretrained(tmp_path, weights, config={})
    np.testing.assert_allclose(io.load_pretrained(tmp_path)[name], decode(weights[name]), 1e-6)


def test_int8_groups_are_cut_to_divide_every_row_and_keep_their_values(tmp_path, normal):
    weights = {f"{n}.weight": jq.quantize(normal(4, n), "int8", axis=1) for n in (32, 96, 128)}
    io.save_pretrained(tmp_path, weights, config={})
    for name, q in io.load_pretrained(tmp_path).items():
        assert q.format == jq.Format("int8", group_size=32)
        np.testing.assert_array_equal(decode(q), decode(weights[name]))


@pytest.mark.parametrize(
    ("kind", "formats", "message"),
    [
        ("qwen3_moe", {"experts.0.up": "nvfp4"}, "cannot decode experts"),
        ("qwen3_moe", {"experts.0.up": "int4", "experts.1.up": "int8"}, "all in one format"),
        ("qwen3_moe", {"experts.0.up": None, "q": "int8"}, "every expert to be quantized"),
        ("llama4", {"q": "int8"}, "only in floats"),
        ("t5", {"q": "int8", "k": "int4"}, "only in one format"),
        ("molmo2", {"q": "int8"}, "only in floats"),
        ("new", {"q": "nvfp4"}, "untested.*integers with no offset"),
    ],
)
def test_what_transformers_would_misread_is_refused(kind, formats, message, tmp_path, normal):
    w = normal(4, 128)
    weights = {f"{n}.weight": jq.quantize(w, f, axis=1) if f else w for n, f in formats.items()}
    with pytest.raises(ValueError, match=message):
        io.save_pretrained(tmp_path, weights, config={"model_type": kind})


def test_layers_whose_names_end_alike_keep_their_own_formats(tmp_path, normal):
    formats = {"up": "int4", "a.up": "int8", "b.a.up": "int3", "c.a.up": "int4"}
    weights = {f"{n}.weight": jq.quantize(normal(4, 128), f, axis=1) for n, f in formats.items()}
    io.save_pretrained(tmp_path, weights, config={})
    for name, q in io.load_pretrained(tmp_path).items():
        np.testing.assert_array_equal(decode(q), decode(weights[name]))


def test_a_failure_leaves_the_old_folder_whole(tmp_path, normal):
    folder, weights = tmp_path / "ours", {"a.weight": jnp.ones((2, 2))}
    io.save_pretrained(folder, {"old": jnp.zeros(1)}, config={})
    io.save_pretrained(folder, weights, config={})
    for bad, message in [
        ({"b.weight": jq.quantize(normal(64, 64), "int4", axis=0)}, "groups run along axis 0"),
        (io.load_pretrained(SAMPLES / "gptq_act_order"), "act-order"),
        ({"layers": [jnp.ones(2)]}, "flat dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            io.save_pretrained(folder, weights | bad, config={})
        assert_identical(io.load_pretrained(folder), weights)
        assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_files_that_we_did_not_write_are_kept(name, tmp_path):
    io.save_pretrained(tmp_path, {"a": jnp.ones(2)}, config={})
    (tmp_path / name).write_text("{} ")
    for folder in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match=name):
            io.save_pretrained(folder, {}, config={})
    assert (tmp_path / name).read_text() == "{} "
