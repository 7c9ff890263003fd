"""Trees to save, and an exact comparison."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

DATA = Path(__file__).with_name("data")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    a: Any
    b: Any
    alpha: float = dataclasses.field(metadata={"static": True})


class State(NamedTuple):
    step: Any
    mean: Any


def every_kind_of_leaf():
    """What version1/tree.safetensors holds, so it must not change."""
    dtypes = "bool", "int4", "uint8", "int32", "float8_e4m3fn", "bfloat16", "float32", "complex64"
    return {
        "arrays": {name: jnp.asarray(np.array([[0, 1, 7]]).astype(name)) for name in dtypes},
        "wide": np.array([2**40, -1]),
        "weak": jnp.asarray(0.5),
        "key": jax.random.wrap_key_data(np.array([[1, 2], [3, 4]], np.uint32), impl="threefry2x32"),
        "scalars": [True, 2**70, -0.1, float("inf"), 1 - 2j, "größe", None],
        "custom": (Adapter(jnp.ones(2), None, alpha=16.0), State(3, ()), jax.nn.relu),
        "keys": [{1: jnp.ones(1), 2: {}}, {("a", 0): jnp.zeros(1)}],
        "a/b": jnp.arange(2),
        "a": {"b": jnp.arange(3)},
    }


def assert_identical(got, want):
    """The same containers, static fields, dtypes and bits."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if not hasattr(b, "shape"):
            assert (type(a), repr(a)) == (type(b), repr(b))
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
