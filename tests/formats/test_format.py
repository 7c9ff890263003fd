import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Format


def test_defaults():
    assert Format("int4") == Format(
        "int4", group_size=64, offset=None, scale_dtype="float32", double_quant=False
    )
    assert Format("nf4").group_size == 64
    assert Format("int8").group_size == 64
    assert Format("fp8_e5m2").group_size == "channel"
    assert Format("mxfp8") == Format("mxfp8", group_size=32, scale_dtype="float8_e8m0fnu")
    assert Format("nvfp4") == Format("nvfp4", group_size=16, scale_dtype="float8_e4m3fn")


@pytest.mark.parametrize("make", [list, np.array, jnp.array])
def test_a_table_may_be_any_sequence(make):
    assert Format(make([*range(-8, 8)])).element == (*range(-8, 8),)


@pytest.mark.parametrize(
    ("group_size", "double_quant", "block"), [(32, True, 32), ("channel", True, 256), (64, 10, 10)]
)
def test_second_level_block_size(group_size, double_quant, block):
    assert Format("nf4", group_size=group_size, double_quant=double_quant).double_quant == block


def test_is_frozen_and_hashable():
    fmt = Format("int4", group_size=np.int64(32), scale_dtype=jnp.bfloat16)
    assert len({fmt, Format("int4", group_size=32, scale_dtype="bfloat16")}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        fmt.group_size = 16


@pytest.mark.parametrize(
    "fmt",
    [
        Format("int8", group_size=32, offset="int", scale_dtype="float16", double_quant=9),
        Format("mxfp4", scale_dtype="float32"),
        Format(np.linspace(-1, 1, 16), scale_dtype="float8_e8m0fnu"),
    ],
)
def test_repr_rebuilds_it(fmt):
    assert eval(repr(fmt)) == fmt


@pytest.mark.parametrize(
    ("element", "options", "message"),
    [
        ("int9", {}, "element='int9'.*int4.*int8.*nf4"),
        (["int4"], {}, "element="),
        (tuple(range(15)), {}, "or 16 numbers"),
        (["a"] * 16, {}, "or 16 numbers"),
        ((1.0,) * 16, {}, "not all equal"),
        ((np.nan, *range(15)), {}, "finite"),
        ((1e30, *range(15)), {}, "largest magnitude"),
        ("fp8_e4m3", {"offset": "int"}, "needs an integer element"),
        ("mxfp4", {"double_quant": True}, "double_quant=True needs a scale_dtype of float32"),
        ("int4", {"offset": "float", "scale_dtype": "float8_e4m3fn"}, "offset='float' needs a"),
        ("int4", {"group_size": 0}, "group_size=0.*positive"),
        ("int4", {"group_size": 64.0}, "group_size=64.0"),
        ("int4", {"group_size": True}, "group_size=True"),
        ("int4", {"group_size": "row"}, "group_size='row'.*'channel'"),
        ("int4", {"offset": True}, "offset=True.*'int'"),
        ("nf4", {"offset": "int"}, "offset='int' needs an integer element"),
        ("int4", {"scale_dtype": jnp.int8}, "scale_dtype=int8.*float32"),
        ("int4", {"scale_dtype": "half-ish"}, "scale_dtype=half-ish"),
        ("int4", {"double_quant": -4}, "double_quant=-4.*block size"),
        ("int4", {"double_quant": True, "group_size": "tensor"}, "nothing to compress"),
    ],
)
def test_bad_options_are_named(element, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Format(element, **options)
