"""Estimates the distance that each format would make in one matrix, from its measurements."""

import enum
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.calibration.devices import Devices
from jaxquant.calibration.grams import counted_rows
from jaxquant.formats.format import Format, element_of, group_length, has_byte_scales
from jaxquant.formats.levels import divide, nearest_weights
from jaxquant.formats.packing import merge_groups, resize, split_groups
from jaxquant.formats.qarray import Layout, QArray
from jaxquant.formats.rotation import choose_input_scales, hadamard, rotated_moments
from jaxquant.formats.scales import decode_scales
from jaxquant.rounding.calibrated import scales_for_gptq
from jaxquant.rounding.fit import fit, in_groups, ranges, zero_points
from jaxquant.rounding.gptq import Factor, ordered_cholesky
from jaxquant.rounding.scales import store_scales
from jaxquant.rounding.trellis import expected_squared_errors

_SAMPLED_CHANNELS = 64
_PEAK_SQUARE = 7.0  # About the largest square among 64 standard normal values.


class InputRounding(enum.Enum):
    """What the program that runs the model does to the inputs of a quantized product."""

    NONE = enum.auto()
    INT8_COMPUTE = enum.auto()  # Ours, in which a second byte keeps outliers from swamping a group.
    INT8_BLOCKS = enum.auto()  # llama.cpp's: one byte each, and one scale for a block of weights.


class Costs(NamedTuple):
    """A format is expected to make the distance `sensitivity * errors[format]`."""

    sensitivity: float  # The distance that an error as large as the weights would make.
    errors: np.ndarray  # For each format of the menu, its mean square over that of the weights.


class InputEnergies(NamedTuple):
    """Each pair has the inputs' mean squares, and the part of each that GPTQ cannot make up for."""

    scales: jax.Array  # Those of a rotation.
    plain: tuple[jax.Array, jax.Array]
    rotated: tuple[jax.Array, jax.Array]
    # By `block_length`, the mean square error of each input, over the mean square of all. It is
    # None under int8 compute, for which the energies give it.
    noise: dict[int, jax.Array] | None = None


@jax.jit
def input_energies(moments: jax.Array, columns: jax.Array) -> InputEnergies:
    """From the diagonal blocks of the inputs' second moments, and the weights' `column_sizes`."""
    depth = len(columns)

    def energies(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        left = unexplained(jax.vmap(ordered_cholesky)(blocks))
        return jnp.diagonal(blocks, 0, 1, 2).ravel()[:depth], left.ravel()[:depth]

    diagonal = jnp.diagonal(moments, 0, 1, 2)
    scales = scales_for_gptq(diagonal.ravel(), resize(columns, diagonal.size, "edge"))
    rotated = jax.vmap(rotated_moments)(moments, scales.reshape(diagonal.shape))
    return InputEnergies(scales[:depth], energies(moments), energies(rotated))


def even_energies(depth: int) -> InputEnergies:
    ones = jnp.ones(depth, jnp.float32)
    return InputEnergies(choose_input_scales(ones), (ones, ones), (ones, ones))


def block_length(fmt: Format, depth: int) -> int:
    """How many inputs share a scale when they are rounded."""
    return group_length(fmt, depth) * (fmt.scale_block or 1)


def measured_noise(
    batches: Iterable[tuple[jax.Array, np.ndarray]], lengths: tuple[int, ...]
) -> dict[int, jax.Array]:
    """`InputEnergies.noise` in int8 blocks, from inputs and the `|g|**2` of their rows.

    The inputs' mean squares cannot give it, since a few rows have most of their outliers.
    """
    sums = [_rounding_sums(x, effects, lengths) for x, effects in batches]
    return _relative(functools.reduce(functools.partial(jax.tree.map, jnp.add), sums))


@functools.partial(jax.jit, static_argnums=2)
def _rounding_sums(
    x: jax.Array, effects: jax.Array, lengths: tuple[int, ...]
) -> tuple[dict[int, jax.Array], jax.Array]:
    rows = counted_rows(x, effects) * jnp.sqrt(effects).reshape(-1, 1)

    def squared_errors(length: int) -> jax.Array:
        blocks = split_groups(rows, length)
        step = jnp.abs(blocks).max(-1, keepdims=True) / 127
        errors = jnp.round(divide(blocks, step)) * step - blocks
        return merge_groups(jnp.square(errors).sum(0), rows.shape[1])

    return {length: squared_errors(length) for length in lengths}, jnp.square(rows).sum(0).mean()


@jax.jit
def _relative(sums: tuple[dict[int, jax.Array], jax.Array]) -> dict[int, jax.Array]:
    errors, energy = sums
    return {length: divide(own, energy) for length, own in errors.items()}


def unexplained(factors: Factor) -> jax.Array:
    """For each block, `D` of its LDL decomposition in GPTQ's order of rounding.

    `D[i]` is the part of entry `i` of the diagonal that those after it cannot compensate for.
    """
    left = jnp.square(jnp.diagonal(factors.upper, 0, 1, 2))
    return jnp.take_along_axis(left, jnp.argsort(factors.order), axis=1)


def costs_of(
    rows: jax.Array,
    menu: tuple[Format, ...],
    inputs: InputEnergies,
    effects: tuple[np.ndarray, np.ndarray],
    devices: Devices,
) -> Costs:
    """`effects` has, for each channel, the distance that errors of variance 1 would make.

    The first is for errors of its weights, and the second for those of its inputs.
    """
    sizes = np.nan_to_num(devices.on_host(_mean_squares(rows)).astype(float), posinf=0)
    of_weights, of_inputs = (own * sizes for own in effects)
    # Channels are sampled by their share of the distance, so one with no effect does not count.
    shares = np.cumsum(of_weights if of_weights.any() else sizes > 0, dtype=float)
    marks = (np.arange(_SAMPLED_CHANNELS) + 0.5) / _SAMPLED_CHANNELS * shares[-1]
    sample = _take(rows, np.searchsorted(shares, marks).astype(np.int32))
    from_weights, from_inputs = np.nan_to_num(devices.on_host(_errors(sample, inputs, menu)))
    sensitivity = float(of_weights.sum())
    ratio = of_inputs.sum() / sensitivity if sensitivity else 1.0
    return Costs(sensitivity, from_weights + ratio * from_inputs.astype(float))


@jax.jit
def _mean_squares(rows: jax.Array) -> jax.Array:
    return jnp.square(rows.astype(jnp.float32)).mean(1)


@jax.jit
def _take(rows: jax.Array, channels: jax.Array) -> jax.Array:
    return rows[channels].astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="menu")
def _errors(rows: jax.Array, inputs: InputEnergies, menu: tuple[Format, ...]) -> jax.Array:
    """For each format, the mean square error that a weight adds to a product, over its own.

    The first row holds what comes from rounding the weights, and the second from the inputs.
    """
    sizes = jnp.square(rows).mean(1, keepdims=True)
    stored = {False: rows, True: hadamard(rows / inputs.scales[None])}
    from_weights, from_inputs = [], []
    for fmt in menu:
        w, (energy, left) = stored[fmt.rotate], inputs.rotated if fmt.rotate else inputs.plain
        length = block_length(fmt, rows.shape[1])
        noise = _int8_noise(energy, length) if inputs.noise is None else inputs.noise[length]
        from_weights.append((_squared_errors(w, fmt) / sizes * left[None]).mean())
        from_inputs.append((jnp.square(w) / sizes * noise[None]).mean())
    return jnp.array([from_weights, from_inputs])


def _squared_errors(rows: jax.Array, fmt: Format) -> jax.Array:
    if element_of(fmt).trellis:
        return expected_squared_errors(rows, fmt)
    layout = Layout.of(rows.shape, [1], batch_dims=0)
    groups, over = in_groups(rows, fmt, layout)
    low, high = ranges(groups, over)
    scales, offsets = fit(low, high, fmt)
    # Only these scales are coarse enough to count.
    if has_byte_scales(fmt) and not fmt.double_quant:
        q = QArray(rows, scales[..., 0], None, None, None, fmt, rows.dtype, layout)
        scales = decode_scales(store_scales(q))[..., None]
    offsets = zero_points(low, scales, fmt) if fmt.offset == "int" else offsets
    offsets = None if offsets is None else offsets.astype(jnp.float32)
    errors = nearest_weights(groups, scales, offsets, fmt) - groups
    return merge_groups(jnp.square(errors), rows.shape[1])


def _int8_noise(energy: jax.Array, length: int) -> jax.Array:
    """The mean square error of each input, when int8 compute rounds it with its group.

    Uniform rounding has the variance `step**2 / 12`, and the step is the group's peak over 127.
    """
    groups = split_groups(energy, length)
    peak = jnp.minimum(groups.sum(-1), _PEAK_SQUARE * groups.max(-1))
    return jnp.repeat(peak / 127**2 / 12, length)[: len(energy)]
