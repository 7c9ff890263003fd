"""mixed.gguf is llama-quantize's, from data/make_gguf.py. The gguf package is the reference."""

import struct
import sys

import chex
import gguf
import jax.numpy as jnp
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import jaxquant as jq
from harness.reference import assert_close
from jaxquant import io
from jaxquant.io.gguf import blocks, header
from tests.io.trees import DATA, assert_identical

MIXED = DATA / "mixed.gguf"
LOSSLESS = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS"
LOSSLESS += "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def mixed(small_pieces):
    """For each type: what was loaded, and what the gguf package makes of it."""
    with pytest.warns(UserWarning, match=r"mixed\.gguf.*IQ3_S \(blk\.12\.") as warnings:
        weights = io.load_gguf(str(MIXED))
    assert [w.filename for w in warnings] == [__file__]
    return {
        t.tensor_type.name: (weights[t.name], gguf.quants.dequantize(t.data, t.tensor_type))
        for t in gguf.GGUFReader(MIXED).tensors
    }


@pytest.mark.parametrize("kind", LOSSLESS)
def test_block_types_stay_quantized_without_loss(kind, mixed, normal):
    (q, want), x = mixed[kind], normal(2, 512)
    assert (type(q), q.axis, q.dtype) == (jq.QArray, 1, np.float32)
    assert q.bits_per_weight == 8 * np.divide(*gguf.GGML_QUANT_SIZES[Type[kind]][::-1])
    np.testing.assert_array_equal(jq.dequantize(q), want)
    assert_close(x @ q.T, x @ want.T)


@pytest.mark.parametrize("kind", LOSSLESS)
def test_blocks_are_written_as_llama_cpp_wrote_them(kind, mixed):
    (theirs,) = (t.data for t in gguf.GGUFReader(MIXED).tensors if t.tensor_type.name == kind)
    np.testing.assert_array_equal(blocks.to_blocks(mixed[kind][0]), theirs)


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K"])
def test_the_changelogs_template_restores_an_older_checkpoint(kind, mixed):
    """The file holds what release 33d155b loaded these tensors as."""
    w, want = mixed[kind]
    fmt = jq.Format(w.format.element, group_size=w.format.group_size, offset=w.format.offset)
    template = jq.quantize(jq.dequantize(w), fmt, axis=-1)
    saved = io.load(DATA / "k_types_with_float_scales.safetensors")[kind]
    chex.assert_trees_all_equal_shapes_and_dtypes(template, saved)
    np.testing.assert_array_equal(jq.dequantize(saved), want)


def test_other_types_become_floats(mixed):
    for kind in "IQ3_S", "F32":
        assert_identical(mixed[kind][0], jnp.asarray(mixed[kind][1]))


def test_the_weights_can_be_saved(mixed, path):
    weights = {kind: pair[0] for kind, pair in mixed.items()}
    io.save(path, weights)
    assert_identical(io.load(path), weights)


@pytest.mark.parametrize("shape", [(64,), (3, 7, 64)])
def test_vectors_and_stacks_of_experts(shape, path, normal, small_pieces):
    data = gguf.quants.quantize(normal(*shape), Type.Q4_1)
    write(path, {"größe/w": (data, Type.Q4_1)})
    q = io.load_gguf(path)["größe/w"]
    np.testing.assert_array_equal(jq.dequantize(q), gguf.quants.dequantize(data, Type.Q4_1))


def test_mxfp4_stays_packed(path, normal):
    data = gguf.quants.quantize(normal(3, 5, 64), Type.MXFP4)
    write(path, {"w": (data, Type.MXFP4)})
    q = io.load_gguf(path)["w"]
    assert (q.format, q.bits_per_weight) == (jq.Format("mxfp4"), 4.25)
    np.testing.assert_array_equal(jq.dequantize(q), gguf.quants.dequantize(data, Type.MXFP4))


@pytest.mark.skipif("NVFP4" not in Type.__members__, reason="this gguf package is too old")
def test_nvfp4_is_multiplied_by_the_scale_of_each_matrix(path):
    data = np.full((2, 3, 36), 0x72, np.uint8)  # Codes of 1 and 6,
    data[..., :4] = 0x38  # in blocks whose scales are 1.
    write(path, {"w.weight": (data, Type.NVFP4), "w.scale": (np.float32([0.5, 2]), None)})
    with pytest.warns(UserWarning, match="NVFP4"):
        (w,) = io.load_gguf(path).values()
    assert [np.unique(expert).tolist() for expert in w] == [[0.5, 3], [2, 12]]


def test_the_metadata_is_what_the_gguf_package_reads():
    fields = gguf.GGUFReader(MIXED).fields.items()
    metadata = io.gguf_metadata(MIXED)
    assert metadata == {key: field.contents() for key, field in fields if key[:5] != "GGUF."}
    assert metadata["tokenizer.ggml.tokens"] == ["a", "é", "river"]


def test_lists_within_lists(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("größe", [[1, 2], [3]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert io.gguf_metadata(path)["größe"] == [[1, 2], [3]]


def test_plain_types_keep_their_dtype_with_no_warning(path, normal):
    want = {t: normal(2, 3).astype(t) for t in ("float16", "bfloat16", "int32", "float64")}
    tensors = {name: (a, None) for name, a in want.items()}
    write(path, tensors | {"bfloat16": (want["bfloat16"].view(np.uint8), Type.BF16)})
    assert_identical(io.load_gguf(path), want)


def test_a_split_model_is_read_whole(path, normal):
    want = {name: normal(4) for name in "abc"}
    write(path, {name: (a, None) for name, a in want.items()}, split_max_tensors=2)
    first, second = sorted(path.parent.iterdir())
    assert_identical(io.load_gguf(first), want)
    assert io.gguf_metadata(second)["general.architecture"] == "llama"
    kept = second.read_bytes()
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match="it holds part 1 of the model, not 2"):
        io.load_gguf(first)
    second.write_bytes(kept)
    second.rename(path)
    with pytest.raises(FileNotFoundError, match=second.name):
        io.load_gguf(first)
    with pytest.raises(ValueError, match=r"model\.gguf: it is one of 2 parts"):
        io.load_gguf(path)


@pytest.mark.parametrize("keep", [0, 3, 20, 100, 400, 800, 5000, -100])
def test_a_truncated_file(keep, path, nothing_is_read):
    path.write_bytes(MIXED.read_bytes()[:keep])
    with pytest.raises(ValueError, match=r"model\.gguf: it is cut short"):
        io.load_gguf(path)


@pytest.mark.parametrize(
    ("after", "skip", "value"),
    [
        (b"", 0, b"PK\3\4"),
        (b"GGUF", 0, struct.pack("<I", 99)),
        (b"tokenizer.ggml.scores", 8, struct.pack("<Q", 2**40)),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**40)),
        (b"blk.0.ffn_up.weight", 12, struct.pack("<Q", 2**40)),
        (b"blk.0.ffn_up.weight", 20, struct.pack("<I", 999)),
    ],
    ids=["magic", "version", "numbers", "strings", "shape", "type"],
)
def test_a_damaged_header(after, skip, value, path, nothing_is_read):
    data = bytearray(MIXED.read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(value)] = value
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"model\.gguf: .*no GGUF file"):
        io.load_gguf(path)


def test_what_cannot_be_decoded_is_refused(path):
    write(path, {"w": (np.zeros((1, 292), np.uint8), Type.Q8_K)})
    with pytest.raises(ValueError, match=r"model\.gguf: at 'w'.*cannot decode Q8_K"):
        io.load_gguf(path)
    write(path, {"w": (np.ones(4, np.float32), None)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="big-endian"):
        io.load_gguf(path)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="pip install gguf"):
        io.load_gguf(MIXED)


def test_the_private_method_that_we_override_is_still_what_reads_lists(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    writer.add_array("words", ["a", "bc"])
    writer.add_uint32("after", 7)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    theirs, ours = gguf.GGUFReader(path), header.Header(path)
    assert (len(theirs.get_field("words").data), len(ours.get_field("words").data)) == (2, 0)
    assert ours.get_field("after").contents() == 7
