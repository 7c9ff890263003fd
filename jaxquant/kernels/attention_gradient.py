"""Calls the native kernel for the gradient of causal attention."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxquant.native import library
from jaxquant.native.library import Unit


def gradients(
    operands: tuple[jax.Array, jax.Array, jax.Array],
    texts: jax.Array,
    g: jax.Array,
    expected: jax.Array,
    *,
    scale: float,
    window: int,
    may_round: bool,
) -> Sequence[jax.Array]:
    """Those of the `operands`. All floats are float32.

    Args:
      operands: the queries `[heads, length, queries of each head, depth]`, and the keys and the
        values `[heads, length, depth]`.
      texts: int32 `[heads, length]`. A token sees the last `window` tokens that share its number.
      g: the gradient of the results, which are shaped as the queries.
      expected: `(g * results).sum(-1)`.
      scale: multiplies the scores.
      may_round: whether the products may be in bfloat16.
    """
    results = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in operands]
    return jax.ffi.ffi_call(library.ATTENTION_GRADIENT_TARGET, results)(
        *operands,
        texts,
        g,
        expected,
        instructions=np.int64(library.INSTRUCTIONS.index(library.instructions())),
        unit=np.int64(library.bfloat16_unit() if may_round else Unit.NONE),
        window=np.int64(window),
        scale=np.float32(scale),
    )
