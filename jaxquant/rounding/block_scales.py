"""Rounds scales and offsets to the small integers of a format with `scale_bits`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxquant.formats.block_scales import count_range, floats_in_block, pack_codes, zero_code
from jaxquant.formats.format import Format, element_of
from jaxquant.formats.levels import divide
from jaxquant.formats.packing import merge_groups, split_groups
from jaxquant.formats.qarray import QArray
from jaxquant.formats.scales import nan_unless
from jaxquant.rounding.fit import slack
from jaxquant.rounding.scales import round_scales
from jaxquant.rounding.search import STEP_PAIRS, Grid, Objective, best_of

_STEPS = np.int32([-1, 1, -2, 2])


class _Multiples(NamedTuple):
    counts: jax.Array  # int32 `[..., groups]`
    units: jax.Array  # Of the format's `scale_dtype`, `[..., blocks]`.

    def values(self, fmt: Format) -> jax.Array:
        counts = split_groups(self.counts.astype(jnp.float32), fmt.scale_block)
        values = counts * self.units.astype(jnp.float32)[..., None]
        return merge_groups(values, self.counts.shape[-1])


def store_in_blocks(q: QArray, error: Objective | None) -> QArray:
    """`q` has float32 scales and offsets. Given their `error`, it tries the neighbouring codes."""
    fmt = q.format
    if q.offsets is None:
        parts = [_as_multiples(q.scales, fmt, slack(fmt))]
    else:
        # One float gives all the offsets of a block their sign, so none can be above zero.
        depths = _as_multiples(jnp.maximum(-q.offsets, 0), fmt, slack=0.0)
        offsets = depths._replace(units=-depths.units)
        scales = q.scales + (q.offsets - offsets.values(fmt)) / element_of(fmt).top
        parts = [_as_multiples(jnp.maximum(scales, 0), fmt, slack(fmt)), offsets]
    if error is not None:
        parts = _best_neighbours(parts, error, fmt)
    scale_codes, *offset_codes = (pack_codes(own.counts + zero_code(fmt), fmt) for own in parts)
    floats = jnp.stack([own.units for own in parts], axis=-1)
    return dataclasses.replace(
        q,
        scales=scale_codes,
        offsets=next(iter(offset_codes), None),
        block_scales=lax.collapse(floats, floats.ndim - 2),
        centre=None,
    )


def block_units(q: QArray, groups: int) -> tuple[jax.Array, jax.Array | None]:
    """For each group, the float32 that its scale is a multiple of, and likewise its offset."""
    assert q.block_scales is not None
    floats = split_groups(q.block_scales.astype(jnp.float32), floats_in_block(q.format))
    units = jnp.repeat(floats, q.format.scale_block, axis=-2)[..., :groups, :]
    return units[..., 0], units[..., 1] if q.format.offset else None


def with_grid(q: QArray, scales: jax.Array, offsets: jax.Array | None) -> QArray:
    """Stores scales and offsets that are multiples of its `block_units` already."""

    def codes(values: jax.Array, units: jax.Array) -> jax.Array:
        counts = jnp.round(jnp.nan_to_num(divide(values, units))).astype(jnp.int32)
        return pack_codes(counts + zero_code(q.format), q.format)

    packed = jax.tree.map(codes, (scales, offsets), block_units(q, scales.shape[-1]))
    return dataclasses.replace(q, scales=packed[0], offsets=packed[1])


def _as_multiples(wanted: jax.Array, fmt: Format, slack: float) -> _Multiples:
    """Rounds to nearest, or away from zero where `|nearest| < |wanted| * (1 - slack)`."""
    blocks, (least, most) = split_groups(wanted, fmt.scale_block), count_range(fmt)
    low, high = blocks.min(-1), blocks.max(-1)
    exact = high / most
    if least:  # The codes reach further below zero, so the largest magnitude is sent there.
        upright, flipped = jnp.maximum(low / least, exact), jnp.maximum(high / -least, -low / most)
        exact = jnp.where(upright <= flipped, upright, -flipped)
    fits = jnp.isfinite(blocks).all(-1) & (abs(exact) <= float(jnp.finfo(fmt.scale_dtype).max))
    units = round_scales(nan_unless(fits, exact), fmt.scale_dtype, slack=0.0)
    ratio = jnp.nan_to_num(divide(blocks, units.astype(jnp.float32)[..., None]))
    counts = jnp.round(ratio)
    counts += jnp.where(abs(counts) < abs(ratio) * (1 - slack), jnp.sign(ratio), 0)
    counts = jnp.clip(counts, least, most).astype(jnp.int32)
    return _Multiples(merge_groups(counts, wanted.shape[-1]), units)


def _best_neighbours(parts: list[_Multiples], error: Objective, fmt: Format) -> list[_Multiples]:
    def with_counts(counts: list[jax.Array]) -> list[_Multiples]:
        return [own._replace(counts=new) for own, new in zip(parts, counts, strict=True)]

    def moved(steps: jax.Array) -> list[jax.Array]:
        return [jnp.clip(own.counts + steps[i], *count_range(fmt)) for i, own in enumerate(parts)]

    def error_of(counts: list[jax.Array]) -> jax.Array:
        scales, *offsets = (own.values(fmt) for own in with_counts(counts))
        return error(Grid(scales, next(iter(offsets), None), low=scales))  # It reads no `low` here.

    trials = STEP_PAIRS if fmt.offset else _STEPS[:, None]
    return with_counts(best_of([own.counts for own in parts], moved, trials, error_of))
