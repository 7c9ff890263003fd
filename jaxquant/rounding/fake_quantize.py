"""`fake_quantize`, for quantization-aware training."""

import json
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import FLOAT_DTYPES, Format, element_of
from jaxquant.formats.mesh import placed_like
from jaxquant.formats.qarray import QArray, grouped_axes, is_qarray, stack_ndim
from jaxquant.formats.trees import Path, flatten, path_name, with_unchanged_variables
from jaxquant.rounding.quantize import UNCALIBRATED_METHODS, check_method, quantize_unplaced

# Starts the name by which `low_precision` recognises a fake-quantized weight.
_MARK = "jaxquant.fake_quantize"


def fake_quantize(
    w: Any,
    format: Format | str | None = None,
    *,
    axis: int | Sequence[int] | None = None,
    batch_dims: int | None = None,
    method: Literal["absmax", "search"] = "absmax",
    like: Any = None,
) -> Any:
    """Returns `dequantize(quantize(w, ...))`, with the gradient of the identity.

    Args:
      w: an array; or with `like`, a whole tree.
      format, axis, batch_dims, method: as in `quantize`.
      like: a tree like `w`, as `quantize_params` returns it. Each leaf for which it has a `QArray`
        takes that one's format and axes, and the others are returned as they are. Its values are
        not read, so it may come from `jax.eval_shape`. A Flax NNX module shares its other
        variables with the result, so its dropout keys and batch statistics advance.

    Example:
      >>> w = jnp.array([-8.0, 0.9, 3.2])
      >>> jq.fake_quantize(w, "int4").tolist()
      [-8.0, 1.0, 3.0]
      >>> jax.grad(lambda w: jq.fake_quantize(w, "int4").sum())(w).tolist()
      [1.0, 1.0, 1.0]
    """
    check_method(method, UNCALIBRATED_METHODS)
    if like is None:
        if format is None:
            raise TypeError("fake_quantize needs a format for one array, or like= for a tree.")
        return _straight_through(w, format, axis, batch_dims, method)
    if any(option is not None for option in (format, axis, batch_dims)):
        raise TypeError("like= gives each leaf its format, axis and batch_dims; leave those out.")

    leaves = jax.tree.leaves_with_path(w, is_leaf=is_qarray)
    targets = {p: q for p, q in jax.tree.leaves_with_path(like, is_leaf=is_qarray) if is_qarray(q)}
    if not targets:
        raise ValueError("like holds no QArray; pass what `quantize_params` returned.")
    if missing := targets.keys() - dict(leaves).keys():
        raise ValueError(f"like has QArrays at {sorted(map(path_name, missing))}, which w lacks.")

    def like_leaf(path: Path, leaf: Any, q: QArray) -> jax.Array:
        if is_qarray(leaf) or jnp.shape(leaf) != q.shape:
            found = leaf if is_qarray(leaf) else f"shape {jnp.shape(leaf)}"
            raise ValueError(
                f"At {path_name(path)!r}, w has {found}, not floats of shape {q.shape}."
            )
        return _straight_through(leaf, q.format, grouped_axes(q) or None, stack_ndim(q), method)

    distinct, unflatten = flatten(w, is_qarray)
    result = unflatten([like_leaf(p, a, targets[p]) if p in targets else a for p, a in distinct])
    return with_unchanged_variables(w, result)


def _straight_through(w: ArrayLike, *options: Any) -> jax.Array:
    @jax.custom_jvp
    def round_trip(w: ArrayLike) -> jax.Array:
        q = quantize_unplaced(w, *options)
        return checkpoint_name(placed_like(dequantize(q), w), _mark(q.format, options[-1]))

    round_trip.defjvp(lambda primals, tangents: (round_trip(*primals), tangents[0]))
    return round_trip(w)


def _mark(fmt: Format, method: str) -> str:
    """Encodes a format for `low_precision`: one that holds the result exactly, or else int8."""
    is_exact = method == "absmax" and fmt.scale_dtype in FLOAT_DTYPES and not fmt.offset
    is_exact = is_exact and not element_of(fmt).trellis
    return _MARK + json.dumps([fmt.element if is_exact else "int8", fmt.group_size, fmt.rotate])


def marked_format(jaxpr: Jaxpr) -> Format | None:
    """The format that `_mark` encoded, if the jaxpr is of a call of `fake_quantize`."""
    last = jaxpr.eqns[-1] if jaxpr.eqns else None
    if last is None or last.primitive.name != "name" or not last.params["name"].startswith(_MARK):
        return None
    element, group_size, rotate = json.loads(last.params["name"].removeprefix(_MARK))
    return Format(element, group_size=group_size, scale_dtype=jnp.float32, rotate=rotate)
