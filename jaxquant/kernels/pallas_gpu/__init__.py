"""The back end for NVIDIA GPUs from Ampere on, in Pallas's Mosaic GPU."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant import compat
from jaxquant.formats.packing import ceil_div, resize, round_up
from jaxquant.formats.qarray import QArray, group_length_or_zero
from jaxquant.formats.trees import Shaped
from jaxquant.kernels import tuned_choices
from jaxquant.kernels.activations import bytes_per_value, multiply_bytes
from jaxquant.kernels.device import Device
from jaxquant.kernels.interface import Matrices, Operands, Product, group_refusal
from jaxquant.kernels.miniature import (
    Miniature,
    channels_in_a_scale_block,
    depth_unit,
    shortened,
    shortened_channels,
    shortened_depth,
)
from jaxquant.kernels.pallas_gpu.kernel import ROW_TILES_TOGETHER
from jaxquant.kernels.pallas_gpu.launch import launch
from jaxquant.kernels.pallas_gpu.plan import (
    Plan,
    Scaling,
    Tile,
    has_bit_planes,
    make_plan,
    usual_tile,
)
from jaxquant.kernels.pallas_gpu.weights import UnalignedWeights, weight_reader
from jaxquant.kernels.routing import NO_GROUP_SIZES, run_as_plain

_INDEX_LIMIT = 2**31 - 2**20  # Indices are 32-bit, and a tile may pass the edge.
_TF32_PRECISIONS = (None, "default", "fastest", "bfloat16", "high", "tensorfloat32", "bfloat16_3x")


def refusal(x: Shaped, w: Matrices, product: Product, device: Device) -> str | None:
    if device.generation < 80:
        return f"it needs sm_80 (Ampere) or later, not sm_{device.generation}"
    if device.interpreted and not compat.INTERPRETS_GPU_KERNELS:
        return f"its interpreter needs JAX 0.12 or later, not {jax.__version__}"
    if product.ragged:
        return NO_GROUP_SIZES
    if isinstance(w, QArray):
        is_rounded = x.dtype == jnp.float32 and not product.compute
        if is_rounded and device.precision not in _TF32_PRECISIONS:
            return (
                f"it multiplies float32 as TF32, and the default precision is {device.precision!r}"
            )
        indexed = w.codes.size if has_bit_planes(w) else _scale_count(w)
    else:
        if x.dtype != w.dtype or x.dtype == jnp.float32:
            return f"operands must be both float16, bfloat16 or int8, not {x.dtype} and {w.dtype}"
        indexed = w.size if weight_reader(w) is UnalignedWeights else 0
    outputs = w.size // w.shape[-2 if product.transposed else -1]
    if max(indexed, outputs, *x.shape, *w.shape) > _INDEX_LIMIT:
        return "it is too large for the kernel's 32-bit indices"
    return group_refusal(w) if isinstance(w, QArray) else None


def _scale_count(q: QArray) -> int:
    return q.scales.size * 8 // (q.format.scale_bits or 8)


def describe(x: Shaped, w: Matrices, product: Product, device: Device) -> str:
    plan = _plan(x, w, product, device)
    parts = [f"{plan.instruction} on {plan.rows} x {plan.outer} x {plan.inner} tiles"]
    parts += [f"split {plan.splits} ways"] * (plan.splits > 1)
    parts += [f"scaling the {plan.scaling.name.lower()}"] * (plan.scaling is not Scaling.NOTHING)
    return ", ".join(parts)


def other_tiles(x: Shaped, w: Matrices, product: Product, device: Device) -> dict[str, Tile]:
    """By name, the tiles that `jaxquant tune` tries beside the usual one."""
    usual, splits = usual_tile(x, w, product, device), make_plan(x, w, product, device).splits
    changes = {
        "no split": {"splits": 1},
        "half the splits": {"splits": max(1, splits // 2)},
        "twice the splits": {"splits": 2 * splits},
        "one panel": {"panels": 1},
        "two panels": {"panels": 2},
        "one warpgroup": {"warpgroups": 1},
    }
    by_plan = {make_plan(x, w, product, device): ("", usual)}
    for name, change in changes.items():
        tile = dataclasses.replace(usual, **change)
        by_plan.setdefault(make_plan(x, w, product, device, tile), (name, tile))
    return {name: tile for name, tile in by_plan.values() if name}


def miniature(x: Shaped, q: QArray, product: Product, device: Device) -> Miniature:
    tile, count = _tile(x, q, product, device), bytes_per_value(product)
    plan = make_plan(x, q, product, device, tile)
    rows, (channels, depth) = count * x.shape[-2], q.shape[-2:]
    if product.transposed:
        depth = shortened_depth(q, plan.outer, tiles=2)
        in_block = channels_in_a_scale_block(q, depth)
        channels, steps = _shortened_inner(plan, channels, plan.inner, in_block)
    else:
        unit = depth_unit(q, plan.inner)
        depth, steps = _shortened_inner(plan, depth, unit, group_length_or_zero(q))
        channels = shortened_channels(q, depth, plan.outer, tiles=2)
    band = ROW_TILES_TOGETHER * plan.rows
    rows = shortened(rows, plan.rows, more_than=band if rows > band else plan.rows)
    tile = dataclasses.replace(tile, steps_per_split=steps)
    return Miniature(rows // count, channels, depth, tile, plan.dtype)


def _shortened_inner(plan: Plan, size: int, unit: int, more_than: int) -> tuple[int, int]:
    """The shortest inner axis that can be split as the real one is, and the steps of a split."""
    real = _schedule(plan.steps, plan.steps_per_split, plan.stages)
    return next(
        (length, steps_per_split)
        for length in range(shortened(size, unit, more_than), size + 1, unit)
        for steps_per_split in range(1, plan.steps_per_split + 1)
        if _schedule(ceil_div(length, plan.inner), steps_per_split, plan.stages) == real
    )


def _schedule(steps: int, steps_per_split: int, stages: int) -> tuple[int, ...]:
    """A summary of a schedule. Two with the same summary take the same paths in the kernel."""
    # A barrier has two phases, so a stage's third use is the first to repeat one.
    enough = 2 * stages + 1
    first, last = min(steps, steps_per_split), (steps - 1) % steps_per_split + 1
    return steps > steps_per_split, last < first, min(first, enough), min(last, enough)


def _tile(x: Shaped, w: Matrices, product: Product, device: Device) -> Tile:
    """The tile that `jaxquant tune` found fastest, or else the usual one."""
    tuned = tuned_choices.find(x, w, product, device)
    tile = other_tiles(x, w, product, device).get(tuned.tile) if tuned and tuned.tile else None
    return tile or usual_tile(x, w, product, device)


def _plan(
    x: Shaped, w: Matrices, product: Product, device: Device, tile: Tile | None = None
) -> Plan:
    return make_plan(x, w, product, device, tile or _tile(x, w, product, device))


def takes_rotation(operands: Operands, product: Product) -> bool:
    return False


def run(
    operands: Operands, product: Product, device: Device, tile: Tile | None = None
) -> jax.Array:
    """`tile` replaces the table's, for tuning or a trial."""

    def multiply(x: jax.Array, w: Matrices, bias: jax.Array | None, product: Product) -> jax.Array:
        if w.dtype == jnp.int8:
            w, product = _as_int8_rows(w, product)
        plan = _plan(x, w, product, device, tile)
        return multiply_bytes(lambda x, w, bias, _: launch(x, w, bias, plan), x, w, bias, product)

    return run_as_plain(multiply, operands, product)


def _as_int8_rows(w: Any, product: Product) -> tuple[jax.Array, Product]:
    """int8 tensor cores need the inner axis last in both operands, so `brgemm` must reorder one."""
    w = w.mT if product.transposed else w
    return resize(w, round_up(w.shape[-1], 16)), dataclasses.replace(product, transposed=False)
