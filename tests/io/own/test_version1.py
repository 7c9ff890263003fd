"""Files of format version 1. If one of these fails, change the code: users have such files."""

import json
import types

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import jaxquant as jq
from harness import reference
from jaxquant import io
from jaxquant.formats.elements import ELEMENTS
from tests.io.trees import DATA, assert_identical, every_kind_of_leaf

FOLDER = DATA / "version1"
NAMES = [name for name, element in ELEMENTS.items() if not element.trellis]
NAMES += ["table", "options", "axes"]


def read_as_documented(path):
    """Decodes a list of cases with safetensors and NumPy alone, following docs/file_format.md."""
    with safetensors.safe_open(path, "numpy") as file:
        contents = json.loads(file.metadata()["jaxquant"])
        assert contents["version"] == 1
        for case in contents["tree"]["children"]:
            record = case["children"][case["keys"].index("weight")]
            fmt = types.SimpleNamespace(**record["format"], rotate=False, scale_bits=0)
            fmt.element = tuple(fmt.element) if isinstance(fmt.element, list) else fmt.element
            fmt.scale_dtype = jnp.dtype(fmt.scale_dtype)
            parts = {"block_scales": None} | {
                part: file.get_tensor(name) for part, name in record["tensors"].items()
            }
            q = types.SimpleNamespace(
                format=fmt, shape=record["shape"], axis=record["axis"], **parts
            )
            yield reference.decode(q)


@pytest.mark.parametrize("name", NAMES)
def test_a_committed_file_keeps_its_values(name):
    cases = io.load(FOLDER / f"{name}.safetensors")
    assert name not in ELEMENTS or cases[0]["weight"].format.element == name
    for case in cases:
        q = case["weight"]
        tolerance = 1e-6 if q.dtype == np.float32 else 2**-8
        reference.assert_close(jq.dequantize(q), case["expected"], tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_what_is_saved_now_can_be_read_from_the_specification(name, path):
    cases = io.load(FOLDER / f"{name}.safetensors")
    io.save(path, cases)
    for got, case in zip(read_as_documented(path), cases, strict=True):
        reference.assert_close(got, case["expected"], 1e-6)


def test_the_committed_tree_keeps_its_leaves_and_containers():
    want = every_kind_of_leaf()
    assert_identical(io.load(FOLDER / "tree.safetensors", like=want), want)
    plain = io.load(FOLDER / "tree.safetensors")
    want["custom"] = {"a": jnp.ones(2), "b": None}, {"step": 3, "mean": ()}, None
    assert_identical(plain, want)
    assert plain["weak"].weak_type
