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
    assert Format("int8").group_size == "channel"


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


def test_repr_rebuilds_it():
    fmt = Format("int8", group_size=32, offset="int", scale_dtype="float16", double_quant=9)
    assert eval(repr(fmt)) == fmt


@pytest.mark.parametrize(
    ("element", "options", "message"),
    [
        ("int9", {}, "element='int9'.*int4.*int8.*nf4"),
        (["int4"], {}, "element="),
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
