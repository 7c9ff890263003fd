"""Where a block's weights come from. This is all that differs between the kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant.formats.format import element_of
from jaxquant.formats.packing import CHUNK, weights_per_word
from jaxquant.formats.qarray import QArray
from jaxquant.formats.trellis import RUN, dither_planes, indices_of
from jaxquant.kernels.pallas_gpu import decode
from jaxquant.kernels.pallas_gpu.layouts import (
    PANEL_SUMS,
    QUADS,
    Index,
    Ref,
    iota,
    matrix_layout,
    swizzled,
)
from jaxquant.kernels.pallas_gpu.pipeline import Copy
from jaxquant.kernels.pallas_gpu.plan import PANEL, RUNS_PER_STEP, Plan, has_bit_planes


class Corner(NamedTuple):
    """Where a panel begins in one step."""

    matrix: Index
    outer: Index
    inner: Index


# Gives the `[PANEL, plan.slab]` weights that begin at an offset into the step.
Slabs = Callable[[int], jax.Array]


class PlainWeights:
    """Each panel is copied into shared memory as it lies, and loaded transposed if need be."""

    @staticmethod
    def operands(plan: Plan, w: Any) -> dict[str, jax.Array]:
        return {"w": w}

    @staticmethod
    def scratch(plan: Plan, w: Any) -> dict[str, Any]:
        return {"panels": _panel_buffers(plan, w.dtype, 1)}

    def __init__(self, plan: Plan, w: Any, refs: dict[str, Ref], batch: Index) -> None:
        """Runs in the kernel, where `refs` has the operands and scratch, and `w` is only a type."""
        self.plan, self.w, self.refs = plan, w, refs

    def copies(self, corner: Corner, stage: Index, panel: int) -> list[Copy]:
        start = (corner.matrix, *self.plan.as_stored(corner.outer, corner.inner))
        return [Copy(self.refs["w"], start, self.refs["panels"].at[stage, panel])]

    def fetch_codes(self, corner: Corner) -> Any:
        """Starts to load the codes that go straight into registers, if any do."""
        return None

    def fetch_groups(self, corner: Corner) -> Any:
        """Starts to load the scales and offsets, if there are any."""
        return None

    def decode_groups(self, fetched: Any) -> Any:
        return None

    def load(self, corner: Corner, stage: Index, panel: Index, groups: Any, fetched: Any) -> Slabs:
        buffer = self.refs["panels"].at[stage, panel]
        buffer = buffer.T if self.plan.product.transposed else buffer
        return self._sliced(plgpu.load(buffer, layout=matrix_layout(self.plan.dtype)))

    def _sliced(self, weights: jax.Array) -> Slabs:
        return lambda start: weights[:, start : start + self.plan.slab]


class UnalignedWeights(PlainWeights):
    """Rows that are not whole 16 bytes allow no bulk copy, so each thread reads its own values."""

    @staticmethod
    def operands(plan: Plan, w: Any) -> dict[str, jax.Array]:
        return {"w": w.reshape(-1)}

    @staticmethod
    def scratch(plan: Plan, w: Any) -> dict[str, Any]:
        return {}

    def copies(self, corner: Corner, stage: Index, panel: int) -> list[Copy]:
        return []

    def load(self, corner: Corner, stage: Index, panel: Index, groups: Any, fetched: Any) -> Slabs:
        shape, (channels, depth) = (PANEL, self.plan.inner), self.w.shape[1:]
        outer, inner = (corner[1 + axis] + iota(shape, axis, PANEL_SUMS) for axis in (0, 1))
        row, column = self.plan.as_stored(outer, inner)
        is_inside = (row < channels) & (column < depth)
        indices = jnp.where(is_inside, (corner.matrix * channels + row) * depth + column, 0)
        weights = self.plan.inline.gather(self.refs["w"], indices, PANEL_SUMS)
        return self._sliced(jnp.where(is_inside, weights, 0))


class QuantizedWeights(PlainWeights):
    """The codes are copied into shared memory, and decoded in registers."""

    @staticmethod
    def operands(plan: Plan, w: Any) -> dict[str, jax.Array]:
        return {"codes": w.codes, **decode.operands(plan, w)}

    @staticmethod
    def scratch(plan: Plan, w: Any) -> dict[str, Any]:
        buffers = (
            {}
            if has_bit_planes(w)
            else {"panels": _panel_buffers(plan, w.codes.dtype, _per_word(w))}
        )
        if plan.product.transposed:
            buffers["decoded"] = swizzled((plan.panels * plan.warpgroups, PANEL, PANEL), plan.dtype)
        return buffers

    def __init__(self, plan: Plan, w: Any, refs: dict[str, Ref], batch: Index) -> None:
        super().__init__(plan, w, refs, batch)
        self.decoder = decode.Decoder(plan, w, refs)
        self.scales = decode.ScaleReader(plan, w, refs, batch)

    def copies(self, corner: Corner, stage: Index, panel: int) -> list[Copy]:
        channel, depth = self.plan.as_stored(corner.outer, corner.inner)
        start = (corner.matrix, channel, decode.divide(depth, _per_word(self.w)))
        return [Copy(self.refs["codes"], start, self.refs["panels"].at[stage, panel])]

    def fetch_groups(self, corner: Corner) -> Any:
        return self.scales.fetch(*self.plan.as_stored(corner.outer, corner.inner))

    def decode_groups(self, fetched: Any) -> Any:
        return self.scales.decode(fetched)

    def load(self, corner: Corner, stage: Index, panel: Index, groups: Any, fetched: Any) -> Slabs:
        plan = self.plan
        codes = fetched or self.decoder.load(self.refs["panels"].at[stage, panel])
        weights = functools.partial(self.decoder.weights, codes, groups=groups)
        if not plan.product.transposed:
            return functools.partial(weights, size=plan.slab)
        # Transposing moves weights between warps, so it goes through shared memory.
        decoded = self.refs["decoded"].at[panel]
        decoded[...] = jnp.concatenate([weights(i, plan.run) for i in range(0, PANEL, plan.run)], 1)
        plan.inline.synchronize()
        return self._sliced(plgpu.load(decoded.T, layout=PANEL_SUMS))


class PlaneWeights(QuantizedWeights):
    """Rows of bit planes are seldom whole 16 bytes, so like scales they skip shared memory."""

    @staticmethod
    def operands(plan: Plan, w: Any) -> dict[str, jax.Array]:
        return QuantizedWeights.operands(plan, w) | {"codes": w.codes.reshape(-1)}

    def copies(self, corner: Corner, stage: Index, panel: int) -> list[Copy]:
        return []

    def fetch_codes(self, corner: Corner) -> Any:
        first, bits = self._first_words(corner), element_of(self.w.format).bits
        return [self._gather(first + i) for i in range(bits)]

    def _chunks(self, corner: Corner) -> jax.Array:
        """Each of a row's four threads takes one chunk. Past the edge, they repeat the last."""
        _, depth = self.plan.as_stored(corner.outer, corner.inner)
        chunks = decode.divide(depth, CHUNK) + iota((PANEL, RUNS_PER_STEP), 1, QUADS)
        return jnp.minimum(chunks, self.w.codes.shape[-1] // element_of(self.w.format).bits - 1)

    def _first_words(self, corner: Corner) -> jax.Array:
        (_, channels, words), bits = self.w.codes.shape, element_of(self.w.format).bits
        channel, _ = self.plan.as_stored(corner.outer, corner.inner)
        row = jnp.minimum(channel + iota((PANEL, RUNS_PER_STEP), 0, QUADS), channels - 1)
        return (corner.matrix * channels + row) * words + self._chunks(corner) * bits

    def _gather(self, indices: jax.Array) -> jax.Array:
        return self.plan.inline.gather(self.refs["codes"], indices, QUADS)


class TrellisWeights(PlaneWeights):
    """Each thread hashes its own chunk, for which it also fetches a word of the chunk before."""

    def fetch_codes(self, corner: Corner) -> Any:
        before = jnp.maximum(self._first_words(corner) - element_of(self.w.format).bits, 0)
        return [*super().fetch_codes(corner), self._gather(before)]

    def load(self, corner: Corner, stage: Index, panel: Index, groups: Any, fetched: Any) -> Slabs:
        *planes, before = fetched
        before = jnp.where(self._chunks(corner) & (RUN // CHUNK - 1) != 0, before, 0)
        coarse, fine, is_positive = indices_of([*dither_planes(planes[0], before), *planes])
        return super().load(corner, stage, panel, groups, [*coarse, *fine, is_positive])


def weight_reader(w: Any) -> type[PlainWeights]:
    if isinstance(w, QArray):
        if element_of(w.format).trellis:
            return TrellisWeights
        return PlaneWeights if has_bit_planes(w) else QuantizedWeights
    return UnalignedWeights if w.shape[-1] * w.dtype.itemsize % 16 else PlainWeights


def _per_word(q: QArray) -> int:
    return weights_per_word(element_of(q.format))


def _panel_buffers(plan: Plan, dtype: Any, per_word: int) -> Any:
    channels, depth = plan.as_stored(PANEL, plan.inner)
    return swizzled(
        (plan.stages, plan.panels * plan.warpgroups, channels, depth // per_word), dtype
    )
