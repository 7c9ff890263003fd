"""What `save` and `load` refuse, and that the old file survives."""

import dataclasses
import enum
import errno
import functools
import json
import os
import pickle
import re
import resource
import signal
import subprocess
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant import io
from tests.io.trees import Adapter, assert_identical

FILE = r"model\.safetensors.*"


@pytest.fixture
def tree(path, normal):
    tree = {
        "bias": jnp.ones(300),
        "layer": {"w": jq.quantize(normal(128, 16), "int4")},
        "lora": Adapter(jnp.ones(3), None, 16.0),
    }
    io.save(path, tree)
    return tree


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        contents = json.loads(file.metadata()["jaxquant"])
    tensors = safetensors.numpy.load_file(path)
    bias, layer, _ = contents["tree"]["children"]
    weight = layer["children"][0]
    parts = {"file": contents, "tensors": tensors, "bias": bias, "layer": layer, "w": weight}
    target, key, value = change
    part = (parts | {"format": weight["format"]})[target]
    part.pop(key) if value is None else part.update({key: value})
    del contents["checksums"]  # A file need not have them, and is checked all the same.
    safetensors.numpy.save_file(tensors, path, {"jaxquant": json.dumps(contents)})


@pytest.mark.parametrize("keep", [0, 4, 100, -1000, -1])
def test_a_truncated_file(keep, tree, path):
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match=FILE + "cut short"):
        io.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"w": [1.0] * 9}), "not a safetensors file"),
        (b"version 1\noid sha256:00\nsize 5\n", "not a safetensors file"),
        (safetensors.numpy.save({"w": np.ones(2)}), "did not write.*load_pretrained"),
        (safetensors.numpy.save({}, {"jaxquant": "{"}), "metadata is damaged"),
    ],
    ids=["pickle", "text", "safetensors", "json"],
)
def test_a_foreign_file(content, message, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=FILE + message):
        io.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("file", "version", 6), "format version 6.*Upgrade"),
        (("file", "version", "1"), "not a format version"),
        (("bias", "type", "shared"), "at 'bias': 'path' is missing"),
        (("file", "tree", None), "'tree' is missing"),
        (("layer", "keys", []), "'layer'.*key"),
        (("bias", "shape", [2**40]), r"'bias'.*says float32\[1099511627776\].*float32\[300\]"),
        (("bias", "dtype", "int32"), "'bias'.*says int32"),
        (("bias", "dtype", "object"), "'bias'.*object"),
        (("bias", "type", "pickle"), "'bias'.*'pickle' is unknown"),
        (("w", "shape", [128, 17]), r"'layer/w'.*says \[128, 17\]"),
        (("w", "shape", [2**40, 16]), r"'layer/w'.*codes hold \[128, 16\]"),
        (("w", "axis", [2]), r"'layer/w'.*axis=\[2\]"),
        (("w", "axis", [1]), "'layer/w'"),
        (("w", "batch_dims", 2), "'layer/w'.*batch_dims=2"),
        (("w", "dtype", "int8"), "'layer/w'.*dtype=int8"),
        (("w", "format", None), "'layer/w'.*'format' is missing"),
        (("format", "element", "int8"), "'layer/w'.*codes has dtype uint16"),
        (("format", "element", "int9"), "'layer/w'.*'int9'"),
        (("format", "group_size", 32), "'layer/w'.*scales has shape"),
        (("format", "offset", "int"), "'layer/w'.*offsets"),
        (("tensors", "layer/w/scales", None), "'layer/w'.*'layer/w/scales' is missing"),
        (("tensors", "layer/w/scales", np.ones((16, 2), "i4")), "'layer/w'.*dtype int32"),
        (("tensors", "layer/w/codes", np.array(1, "u2")), "'layer/w'.*codes has shape"),
        (("tensors", "extra", np.ones(1)), "no leaf for the tensor 'extra'"),
    ],
)
def test_metadata_that_disagrees(change, message, tree, path, nothing_is_read):
    rewrite(path, change)
    with pytest.raises(ValueError, match=FILE + message):
        io.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"new": np.ones(2, "f4")}, r"'new': the file has nothing, but `like` has float32\[2\]"),
        ({"layer": {}}, "'layer/w': the file has QArray.*`like` has nothing"),
        ({"layer": {"w": None}}, "'layer/w': the file has QArray.*`like` has None"),
        ({"layer": {"w": np.ones((16, 128), "f4")}}, r"'layer/w'.*float32\[16, 128\]"),
        ({"layer": np.ones(2)}, "'layer': the file has a container"),
        ({"bias": np.ones(300, "f2")}, r"'bias'.*float32\[300\].*float16\[300\]"),
        ({"bias": 1.0}, r"'bias'.*`like` has 1\.0"),
        ({"bias": jax.nn.relu}, "'bias'.*`like` has a function"),
        ({"lora": Adapter(np.ones(3, "f4"), np.ones(3), 16.0)}, "'lora/b': the file has None"),
        ({"lora": Adapter(np.ones(3, "f4"), None, 8.0)}, r"'lora'.*alpha=16\.0.*alpha=8\.0"),
    ],
)
def test_a_tree_that_is_not_like(change, message, tree, path, nothing_is_read):
    with pytest.raises(ValueError, match=FILE + message):
        io.load(path, like=tree | change)


def test_another_format_in_like_or_shardings(tree, path, nothing_is_read):
    other = jax.eval_shape(lambda: tree | {"layer": {"w": jq.quantize(jnp.ones((128, 16)), "nf4")}})
    with pytest.raises(ValueError, match=FILE + "'layer/w'.*int4.*nf4"):
        io.load(path, like=other)
    shardings = jq.shardings(other, tree["bias"].sharding)
    with pytest.raises(ValueError, match=FILE + "'layer/w'.*another format"):
        io.load(path, like=tree, shardings=shardings)


def test_shardings_that_do_not_fit(tree, path, nothing_is_read):
    split = NamedSharding(jax.make_mesh((2,), ("x",)), P("x"))
    for shardings, message in (
        (split, "'lora/a'"),
        ({"bias": split}, "'layer/w'"),
        ({"bias": P("x")}, "'bias'.*set_mesh"),
        ({"bias": "x"}, "'bias'.*str is no Sharding"),
    ):
        with pytest.raises(ValueError, match=FILE + "`shardings` does not fit.*" + message):
            io.load(path, shardings=shardings)


def test_like_may_not_change_a_dtype_or_an_enum(path):
    phase = enum.Enum("Phase", "WARMUP DECAY")
    io.save(path, [phase.DECAY, jnp.bfloat16])
    same = [phase.DECAY, jnp.dtype("bfloat16")]
    assert io.load(path, like=same) == same
    for like, message in (
        ([phase.WARMUP, jnp.bfloat16], "has DECAY, but `like` has WARMUP"),
        ([phase.DECAY, np.float32], "has bfloat16, but `like` has float32"),
    ):
        with pytest.raises(ValueError, match=message):
            io.load(path, like=like)


def test_a_bad_path_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        io.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="absent/model'"):
        io.save(tmp_path / "absent" / "model", 1)
    for call in (io.load, lambda folder: io.save(folder, 1)):
        with pytest.raises(OSError, match=tmp_path.name):
            call(tmp_path)


def test_what_cannot_be_saved_leaves_the_old_file(tree, path):
    before, q, deleted = path.read_bytes(), tree["layer"]["w"], jnp.ones(2)
    deleted.delete()
    for leaf, message in (
        ({1, 2}, "a set cannot be saved"),
        (np.array(["a"]), "dtype <U1"),
        (np.array([None]), "dtype object"),
        (jax.eval_shape(lambda: q), "has no values"),
        (dataclasses.replace(q, scales=q.scales[1:]), "scales has shape"),
        (deleted, "deleted"),
        (functools.partial(jnp.add, jnp.ones(2)), "would be lost"),
        ({b"key": 1}, "the key b'key'"),
    ):
        with pytest.raises(ValueError, match=FILE + "'a/0'.*" + message):
            io.save(path, {"a": [leaf]})
    with pytest.raises(ValueError, match=FILE + "outside `jit`"):
        jax.jit(lambda a: io.save(path, a))(1.0)
    assert path.read_bytes() == before


def test_a_write_that_runs_out_of_room_leaves_only_the_old_file(tree, path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match=FILE) as raised:
            io.save(path, np.ones(1 << 20, np.float32))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_kill_during_a_write_leaves_the_old_file(tree, path):
    before = path.read_bytes()
    program = """
import resource, signal, sys, numpy
from jaxquant import io
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # So that outgrowing the limit kills the process.
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
io.save(sys.argv[1], numpy.ones(1 << 20))
"""
    with subprocess.Popen([sys.executable, "-c", program, path], close_fds=False) as process:
        assert process.wait() == -signal.SIGXFSZ
    assert path.read_bytes() == before


def test_saving_keeps_modes_and_links(path):
    (plain := path.with_name("plain")).touch()
    io.save(path, 1)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    os.symlink(path, link := path.with_name("latest"))
    io.save(link, 2)
    assert (io.load(path), path.stat().st_mode & 0o777, link.is_symlink()) == (2, 0o640, True)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_any_flipped_byte_is_refused_or_harmless(is_sharded, path, normal, small_pieces):
    tree = {
        "w": jq.quantize(normal(64, 8), jq.Format("nf4", double_quant=True)),
        "key": jax.random.key(1),
        "weak": jnp.asarray(2.0),
        "wide": np.arange(3),
        "step": 1234,
    }
    shardings = None
    if is_sharded:
        mesh = jax.make_mesh((2,), ("x",))
        shardings = dict.fromkeys(tree) | {"w": NamedSharding(mesh, P(None, "x"))}
    io.save(path, tree)
    whole, want = path.read_bytes(), io.load(path, shardings=shardings)
    values_start = 8 + int.from_bytes(whole[:8], "little")
    for place in [whole.index(b"1234"), *range(0, len(whole), 3)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            got = io.load(path, shardings=shardings)
        except ValueError as error:
            assert place < values_start or re.search(r"at '(w/\w+|key|weak|wide)'.*sum", str(error))
        else:
            assert place < values_start
            assert_identical(got, want)


def test_the_checksums_are_those_of_the_manual(tree, path):
    with safetensors.safe_open(path, "numpy") as file:
        text = file.metadata()["jaxquant"]
    tensors = safetensors.numpy.load_file(path)
    tree_text = text[text.index('"tree":') + len('"tree":') : text.index(',"checksums"')]
    assert json.loads(text)["checksums"] == {
        "tree": zlib.crc32(tree_text.encode()),
        "tensors": {name: zlib.crc32(tensor.tobytes()) for name, tensor in tensors.items()},
    }


def test_nesting_has_a_stated_limit(path):
    def nested(depth):
        return functools.reduce(lambda inner, _: [inner], range(depth), 1)

    io.save(path, nested(100))
    assert io.load(path) == nested(100)
    message = FILE + f"nested too deeply.*{sys.getrecursionlimit()} levels"
    with pytest.raises(ValueError, match=message):
        io.save(path, nested(5000))
    for depth in (1500, 5000, 100_000):
        tree = '{"type":"list","children":[' * depth + "]}" * depth
        safetensors.numpy.save_file({}, path, {"jaxquant": f'{{"version":1,"tree":{tree}}}'})
        with pytest.raises(ValueError, match=message):
            io.load(path)
