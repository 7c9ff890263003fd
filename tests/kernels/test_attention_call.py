"""The checks of the native attention. Its results are tested in transform/test_attention.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.kernels import attention
from jaxquant.kernels.attention import Kind, PackedCache, Relation, Sizes, Step, Strided
from jaxquant.native.library import Unit

pytestmark = pytest.mark.usefixtures("native")

QUERIES = Strided(np.ones((2, 3, 32), np.float32), (96, 32, 0, 1))
CACHE = Strided(np.ones((2, 5, 32), np.float32), (160, 0, 32, 1))
ROWS, KEYS = (Strided(np.int32(range(n)), s) for n, s in ((3, (0, 1, 0, 0)), (5, (0, 0, 1, 0))))
CAUSAL = Step(Kind.COMPARE, ROWS, -np.inf, False, KEYS, Relation.EQUAL | Relation.GREATER)


def packed(**changes):
    q = jq.quantize(np.ones((2, 2, 5, 32), np.float32), "int8", axis=-1)
    return PackedCache(q, (1, 0, 0, 0), 1, 2, jnp.int32(1))._replace(**changes)


def call(**changes):
    """A valid call, in which every value is 1, with some of its parts replaced."""
    parts = {
        "sizes": Sizes((2,), (3,), 5, 32, 32),
        "queries": QUERIES,
        "caches": [CACHE, CACHE],
        "scale": 1.0,
        "steps": [CAUSAL],
        "result_strides": QUERIES.strides,
        "unit": Unit.NONE,
    }
    return np.asarray(attention.attend(**parts | changes))


@pytest.mark.parametrize("layer", [-(2**31), 1, 2**31 - 1])
def test_the_native_call_takes_any_layer(layer):
    np.testing.assert_allclose(call(caches=[CACHE, packed(layer=jnp.int32(layer))]), 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"sizes": Sizes((2,), (3,), 6, 32, 32)}, "out of its range"),
        (lambda: {"sizes": Sizes((2,), (3,), 5, 33, 32)}, "out of its range"),
        (lambda: {"queries": QUERIES._replace(strides=(97, 32, 0, 1))}, "out of its range"),
        (lambda: {"queries": QUERIES._replace(strides=(96, -1, 0, 1))}, "out of its range"),
        (lambda: {"queries": QUERIES._replace(strides=(2**62, 32, 0, 1))}, "out of its range"),
        (lambda: {"queries": QUERIES._replace(array=np.ones((2, 3, 32), np.int8))}, "float32"),
        (lambda: {"result_strides": (96, 33, 0, 1)}, "out of its range"),
        (lambda: {"result_strides": (96, 1, 0, 3)}, "depth last"),
        (lambda: {"caches": [CACHE, packed(layer_matrices=5)]}, "out of its range"),
        (lambda: {"caches": [CACHE, packed(strides=(2, 0, 0, 0))]}, "out of its range"),
        (lambda: {"caches": [CACHE, packed(interleaved=3)]}, "divide the stack"),
        (lambda: {"steps": [CAUSAL] * 33}, "out of its range"),
        (lambda: {"steps": [CAUSAL._replace(of_keys=ROWS)]}, "side by side"),
        (lambda: {"steps": [CAUSAL._replace(kind=Kind.MASK)]}, "must be boolean"),
        (lambda: {"steps": [CAUSAL._replace(of_keys=None)]}, "missing"),
        (lambda: {"scale": np.ones(2)}, "a scalar"),
    ],
)
def test_the_native_call_checks_its_buffers(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call(**changes())
