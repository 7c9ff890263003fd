"""Spends a budget of bytes on the weights where it lowers the distance most."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.calibration.followed import Leaf
from jaxquant.calibration.sensitivity import Sensitivity
from jaxquant.formats.fit import fit, ranges
from jaxquant.formats.format import Format, group_length
from jaxquant.formats.levels import nearest_weights
from jaxquant.formats.packing import merge_groups, split_groups
from jaxquant.formats.quantize import quantize
from jaxquant.formats.rotation import choose_input_scales, hadamard, rotated_moments

# Every back end has kernels for these. Their groups are short enough for int8 compute.
FORMATS = tuple(
    Format(element, group_size=size, double_quant=256, rotate=rotate)
    for element, size in (("nf4", 128), ("nf4", 64), ("nf4", 32), ("int8", 64))
    for rotate in (False, True)
)
_SAMPLED_CHANNELS = 128
_PEAK = 7.0  # The largest of some 64 normal values has about this square.


class Option(NamedTuple):
    format: Format | None  # None leaves the weight in float.
    nbytes: int
    distance: float = 0.0


def sizes_of(leaf: Leaf) -> list[Option]:
    shape, dtype = leaf.values.shape, leaf.values.dtype
    sizes = [Option(fmt, _nbytes(shape, dtype, leaf.use, fmt)) for fmt in FORMATS]
    return [*sizes, Option(None, leaf.values.nbytes)]


@functools.lru_cache(1024)
def _nbytes(shape: tuple[int, ...], dtype: np.dtype, use: tuple, fmt: Format) -> int:
    run = functools.partial(quantize, format=fmt, axis=use[0], batch_dims=use[1])
    return jax.eval_shape(run, jax.ShapeDtypeStruct(shape, dtype)).nbytes


def options_of(leaf: Leaf, matrices: Sequence[Sensitivity]) -> list[Option]:
    """`sizes_of(leaf)`, with the distance that each is expected to make."""
    total = sum(_distances(leaf, position, found) for position, found in enumerate(matrices))
    pairs = zip(sizes_of(leaf), [*np.nan_to_num(total), 0.0], strict=True)
    return [option._replace(distance=distance) for option, distance in pairs]


def _distances(leaf: Leaf, position: int, found: Sensitivity) -> np.ndarray:
    matrix = np.asarray(leaf.matrix(position))
    depth = math.prod(matrix.shape[axis] for axis in leaf.axes)
    rows = np.moveaxis(matrix, leaf.axes, range(-len(leaf.axes), 0)).reshape(-1, depth)
    sample = rows[np.linspace(0, len(rows) - 1, _SAMPLED_CHANNELS).astype(int)]
    moments = found.inputs.moments()
    in_products, in_values = _errors(sample, moments.regularized() if moments else None)
    return (
        np.asarray(in_products, float) * found.through_products
        + np.asarray(in_values, float) * found.through_values
    )


@jax.jit
def _errors(rows: jax.Array, moments: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """For each format, the mean square error of a weight: as products feel it, and as it is."""
    rows, depth = rows.astype(jnp.float32), rows.shape[1]
    energy = jnp.ones(depth, jnp.float32) if moments is None else jnp.diagonal(moments)
    scales = choose_input_scales(energy)
    stored = {False: rows, True: hadamard(rows / scales[None])}
    inputs = dict.fromkeys((False, True), (energy, energy))
    if moments is not None:
        inputs = {False: _energies(moments), True: _energies(rotated_moments(moments, scales))}

    in_products, in_values = [], []
    for fmt in FORMATS:
        w, (energy, unexplained) = stored[fmt.rotate], inputs[fmt.rotate]
        length = group_length(fmt, depth)
        error = jnp.square(_rounding_error(w, fmt, length)).mean(0)
        from_inputs = jnp.square(w).mean(0) * _int8_noise(energy, length)
        in_products.append((error * unexplained + from_inputs).mean())
        in_values.append(error.mean() * (jnp.square(scales).mean() if fmt.rotate else 1))
    return jnp.stack(in_products), jnp.stack(in_values)


def _energies(moments: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each input's mean square, and the part of it that GPTQ's later inputs cannot make up for."""
    energy = jnp.diagonal(moments)
    order = jnp.argsort(energy)
    factor = lax.linalg.cholesky(moments[order][:, order])
    return energy, jnp.square(jnp.diagonal(factor))[jnp.argsort(order)]


def _rounding_error(rows: jax.Array, fmt: Format, length: int) -> jax.Array:
    groups = split_groups(rows, length, "edge")
    scales, _ = fit(*ranges(groups, (2,)), fmt)
    return merge_groups(nearest_weights(groups, scales, None, fmt) - groups, rows.shape[1])


def _int8_noise(energy: jax.Array, length: int) -> jax.Array:
    """The mean square error of each input, when int8 compute rounds it with its group."""
    groups = split_groups(energy, length)
    peak = jnp.minimum(groups.sum(-1), _PEAK * groups.max(-1))
    return jnp.repeat(peak / 127**2 / 12, length)[: len(energy)]


def allocate(options: Mapping[int, Sequence[Option]], budget: int) -> dict[int, Option]:
    """Starts each leaf at its smallest, and keeps making the change that gains most for a byte."""
    chosen = {i: min(own, key=lambda o: (o.nbytes, o.distance)) for i, own in options.items()}
    spare = budget - sum(option.nbytes for option in chosen.values())
    while True:
        changes = [
            ((now.distance - other.distance) / max(1, other.nbytes - now.nbytes), i, other)
            for i, now in chosen.items()
            for other in options[i]
            if other.distance < now.distance and other.nbytes - now.nbytes <= spare
        ]
        if not changes:
            return chosen
        _, i, best = max(changes, key=lambda change: change[0])
        spare -= best.nbytes - chosen[i].nbytes
        chosen[i] = best
