"""From a float array to a `QArray`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxquant.formats.basis import stored_values
from jaxquant.formats.format import Format, as_format, element_of, float_dtype
from jaxquant.formats.mesh import (
    explicit_mesh,
    in_device_memory,
    known_sharding,
    with_result_sharding,
)
from jaxquant.formats.qarray import Layout, QArray, checked_layout
from jaxquant.formats.rotation import with_fixed_signs
from jaxquant.formats.sharding import (
    fitted_shardings,
    fitted_specs,
    keep_sharding,
    warn_if_replicated,
)
from jaxquant.formats.trees import PyTree, Shape, types_of
from jaxquant.rounding.encode import Method, encode
from jaxquant.rounding.scales import check_scales_fit

UNCALIBRATED_METHODS = ("absmax", "search")


def quantize(
    w: ArrayLike,
    format: Format | str,
    *,
    axis: int | Sequence[int] | None = None,
    batch_dims: int | None = None,
    method: Literal["absmax", "search"] = "absmax",
) -> QArray:
    """Quantizes one array. A NaN or infinity makes its whole group decode as NaN.

    The result is sharded as `w` is, in the way that `shardings` maps it. It raises if the format's
    `scale_dtype` cannot hold the scales. Under `jit`, a group whose scale overflows decodes as NaN.

    Args:
      w: a float32, bfloat16 or float16 array of any shape.
      format: a `Format`, or a name such as `"int4"`.
      axis: the axis or axes that groups run along. Products are fastest when they contract it.
        By default, the axis that `x @ w` contracts.
      batch_dims: how many leading axes only stack matrices, which then share no scales.
        By default, those before both `axis` and the last two.
      method: `"absmax"` spans each group's range. `"search"` tries some twenty scales and offsets
        for each group, and keeps the one with the least error.

    Example:
      >>> q = jq.quantize(jnp.ones((256, 8)), "int4")
      >>> q.shape, q.axis, q.bits_per_weight
      ((256, 8), 0, 4.5)
    """
    check_method(method, UNCALIBRATED_METHODS)
    q = with_fixed_signs(quantize_unplaced(w, format, axis, batch_dims, method))
    check_scales_fit("w", w, q)
    return keep_sharding("w", q, w)


def zeros_like(
    a: ArrayLike | jax.ShapeDtypeStruct,
    format: Format | str,
    *,
    axis: int | Sequence[int] | None = None,
    batch_dims: int | None = None,
) -> QArray:
    """Returns what `quantize` makes of zeros like `a`, without ever holding them as floats.

    Args:
      a: an array, or its type from `jax.eval_shape`. The result is sharded as it is.
      format: as in `quantize`.
      axis: as in `quantize`.
      batch_dims: as in `quantize`.

    Example:
      >>> keys = jax.ShapeDtypeStruct((2, 4096, 64), jnp.float32)
      >>> jq.zeros_like(keys, "int8", axis=-1).bits_per_weight
      8.5
    """
    if isinstance(a, QArray) or not hasattr(a, "shape"):
        raise TypeError(f"a must be a float array or a ShapeDtypeStruct, not {type(a).__name__}.")
    dtype = float_dtype("a.dtype", jax.dtypes.canonicalize_dtype(jnp.result_type(a)))
    layout = checked_layout(a.shape, axis, batch_dims)
    zeros = functools.partial(_zeros, a.shape, dtype, as_format(format), layout)
    sharding = known_sharding(a)
    if sharding is None:
        return zeros()
    types = jax.eval_shape(zeros)
    warn_if_replicated("a", types, sharding.spec, sharding.mesh.shape, stacklevel=2)
    return jax.jit(zeros, out_shardings=fitted_shardings(types, sharding))()


@functools.partial(jax.jit, static_argnums=range(4))
def _zeros(shape: Shape, dtype: np.dtype, fmt: Format, layout: Layout) -> QArray:
    def of_shape(shape: Sequence[int]) -> QArray:
        return with_fixed_signs(_quantize(jnp.zeros(shape, dtype), fmt, layout, "absmax"))

    def repeated(leaf: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
        is_whole_row = leaf.shape[-1] == whole.shape[-1]  # The count of block scales may differ.
        return jnp.broadcast_to(leaf if is_whole_row else leaf[..., :1], whole.shape)

    channel = of_shape([shape[i] if i in layout.grouped else 1 for i in range(-len(shape), 0)])
    return jax.tree.map(repeated, channel, jax.eval_shape(lambda: of_shape(shape)))


def quantize_unplaced(
    w: ArrayLike,
    format: Format | str,
    axis: int | Sequence[int] | None,
    batch_dims: int | None,
    method: Method,
) -> QArray:
    """`quantize`, without checking the scales' range or moving the result to where `w` is."""
    if isinstance(w, QArray):
        raise TypeError(
            f"w is already quantized: {w}. To change its format, `dequantize` it first."
        )
    if not isinstance(w, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(
            f"w must be an array, not {type(w).__name__}. For a tree, use `quantize_params`."
        )
    fmt = as_format(format)
    float_dtype("w.dtype", jax.dtypes.canonicalize_dtype(jnp.result_type(w)))
    w = jnp.asarray(w)
    layout = checked_layout(w.shape, axis, batch_dims)
    return _quantize(in_device_memory(w), fmt, layout, method)


def quantize_for_kernel(w: ArrayLike, fmt: Format) -> QArray:
    """Sample weights in a format as a kernel gets it, which is never rotated."""
    is_trellis = bool(element_of(fmt).trellis)
    return stored_values(quantize(w, dataclasses.replace(fmt, rotate=is_trellis), axis=-1))


def quantize_rows(values: jax.Array, like: QArray, axis: int) -> QArray:
    """Quantizes `values` along `axis`, in the format of `like`."""
    values = without_gradient("A write to quantized state", values)
    return with_fixed_signs(quantize_unplaced(values, like.format, axis, None, "absmax"))


def check_method(method: object, allowed: Sequence[str]) -> None:
    if isinstance(method, str) and method in allowed:
        return
    advice = " 'gptq' needs a model's inputs, so use `quantize_params`." * (method == "gptq")
    raise ValueError(f"method={method!r} is not allowed; use one of {list(allowed)}.{advice}")


@functools.partial(jax.jit, static_argnames=("fmt", "layout", "method"))
def _quantize(w: jax.Array, fmt: Format, layout: Layout, method: Method) -> QArray:
    """The leaves are sharded over explicit mesh axes as `w` is."""

    def run(w: jax.Array) -> QArray:
        return encode(without_gradient("`quantize`", w), fmt, layout, method)

    mesh = explicit_mesh(w)
    if mesh is None:
        return run(w)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        types = jax.eval_shape(run, types_of(w))
    specs = fitted_specs(types, jax.typeof(w).sharding.spec, mesh.shape)
    return with_result_sharding(run, specs, w)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_gradient(operation: str, tree: PyTree) -> PyTree:
    """The identity, which raises if it is differentiated, rather than give a wrong gradient."""
    return tree


@without_gradient.defjvp
def _refuse(operation: str, primals: PyTree, tangents: PyTree) -> NoReturn:
    raise TypeError(
        f"{operation} cannot be differentiated, since integer codes carry no gradient. Use "
        "`fake_quantize` on floats for a straight-through gradient, or `jax.lax.stop_gradient` on "
        "the input."
    )
