"""Decodes a panel's scales and codes for the tensor cores, and turns their sums into results."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxquant.formats.block_scales import block_count, floats_in_block, zero_code
from jaxquant.formats.elements import TRELLIS_ZERO, Packing
from jaxquant.formats.format import element_of, has_byte_scales
from jaxquant.formats.packing import CHUNK, OCTET, weights_per_word
from jaxquant.formats.qarray import QArray, depth_of, group_count_of, group_length_of
from jaxquant.formats.scales import byte_scale_values, middle_weights
from jaxquant.kernels.pallas_gpu import unpack
from jaxquant.kernels.pallas_gpu.layouts import QUADS, Index, Ref, along, iota, source_layout
from jaxquant.kernels.pallas_gpu.plan import PANEL, RUNS_PER_STEP, Plan, Scaling, has_bit_planes


def operands(plan: Plan, q: QArray) -> dict[str, jax.Array]:
    """The vectors that a `ScaleReader` and a `Decoder` read."""
    leaves = {"scales": q.scales, "offsets": q.offsets}
    leaves |= {"block_scales": q.block_scales, "centre": q.centre}
    if has_byte_scales(q.format):
        leaves |= {"tree": jnp.asarray(byte_scale_values(q.format))}
    vectors = {name: leaf.reshape(-1) for name, leaf in leaves.items() if leaf is not None}
    element = element_of(q.format)
    if element.table:  # Were it a constant, ptxas would load it again for every weight.
        is_int8 = plan.product.compute
        values = element.int8_table if is_int8 else np.divide(element.table, table_unit(q))
        vectors["table"] = jnp.asarray(unpack.table_words(np.array(values).astype(plan.dtype)))
    if element.trellis:
        vectors["table"] = jnp.asarray(unpack.trellis_words(element.trellis))
    return vectors


def table_unit(q: QArray) -> float:
    """A power of two that moves from the table to the scales, so that any table fits float16."""
    element = element_of(q.format)
    return 2.0 ** math.floor(math.log2(element.largest)) if element.table else 1.0


class ScaleReader:
    """Reads the scales and offsets of one matrix of `q`, of which only the type is used.

    They come straight from global memory, since their rows are too short and ragged for a bulk
    copy. The four threads that share a row each take a different group, and pass it on when needed.
    """

    def __init__(self, plan: Plan, q: QArray, refs: dict[str, Ref], matrix: Index) -> None:
        self.plan, self.q, self.refs, self.matrix = plan, q, refs, matrix
        self.centre = refs["centre"][matrix].astype(jnp.float32) if "centre" in refs else None

    def fetch(self, channel: Index, depth: Index) -> dict[str, jax.Array]:
        """Starts the loads for the panel with this corner. Past the edge, they repeat the last."""
        q, plan, matrix = self.q, self.plan, self.matrix
        channels, groups = q.scales.shape[-2], group_count_of(q)
        shape = (PANEL, RUNS_PER_STEP)
        row = jnp.minimum(channel + iota(shape, 0, QUADS), channels - 1)
        group: Any = 0
        if groups > 1:
            runs_per_group = group_length_of(q) // plan.run
            run = divide(depth, plan.run) + iota(shape, 1, QUADS)
            group = jnp.minimum(divide(run, runs_per_group), groups - 1)
        if q.format.scale_bits:
            padded = block_count(q.format, depth_of(q)) * q.format.scale_block
            return self._fetch_codes((matrix * channels + row) * padded + group)
        place = row * groups + group if groups > 1 else row
        indices = dict.fromkeys(("scales", "offsets"), matrix * (channels * groups) + place)
        if q.block_scales is not None:
            count = channels * groups
            block = divide(place, min(q.format.double_quant or count, count))
            indices["block_scales"] = matrix * q.block_scales.shape[-1] + block
        return {
            name: plan.inline.gather(self.refs[name], index, QUADS)
            for name, index in indices.items()
            if name in self.refs
        }

    def _fetch_codes(self, place: jax.Array) -> dict[str, jax.Array]:
        """For integer scales. A code lies within two bytes, which may be the same one."""
        fmt, bits = self.q.format, self.q.format.scale_bits
        octet = divide(place, OCTET)
        start = (place - octet * OCTET) * bits  # Counted from the stream's start, it may overflow.
        ends = [octet * bits + (bit >> 3) for bit in (start, start + bits - 1)]
        block = divide(place, fmt.scale_block) * floats_in_block(fmt)
        gather = functools.partial(self.plan.inline.gather, layout=QUADS)
        fetched = {"shift": start & 7}
        for i, name in enumerate(("scales", "offsets")[: floats_in_block(fmt)]):
            fetched[f"{name} low"], fetched[f"{name} high"] = (
                gather(self.refs[name], index) for index in ends
            )
            fetched[name] = gather(self.refs["block_scales"], block + i)
        return fetched

    def _times_codes(self, fetched: dict[str, jax.Array], name: str) -> jax.Array:
        fmt = self.q.format
        low, high = (fetched[f"{name} {end}"].astype(jnp.int32) for end in ("low", "high"))
        codes = (low | high << 8) >> fetched["shift"] & 2**fmt.scale_bits - 1
        return (codes - zero_code(fmt)).astype(jnp.float32) * fetched[name].astype(jnp.float32)

    def decode(self, fetched: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
        """The float32 scales and offsets, with a column for each run."""
        if self.q.format.scale_bits:
            names = [name for name in ("scales", "offsets") if name in fetched]
            fetched = {name: self._times_codes(fetched, name) for name in names}
        scales, offsets = fetched["scales"], fetched.get("offsets")
        if "tree" in self.refs:
            scales = self.plan.inline.gather(self.refs["tree"], scales.astype(jnp.int32), QUADS)
        if "block_scales" in fetched:
            scales *= fetched["block_scales"].astype(jnp.float32)
        if self.centre is not None:
            scales += self.centre
        if (unit := table_unit(self.q)) != 1:
            scales = scales.astype(jnp.float32) * unit
        if offsets is not None and offsets.dtype == jnp.uint8:
            offsets = offsets.astype(jnp.int32)
        return jax.tree.map(lambda a: a.astype(jnp.float32), (scales, offsets))


def divide(a: Any, b: int) -> Any:
    """`a // b` for `a >= 0`. Unsigned division takes fewer instructions."""
    return a if b == 1 else lax.div(jnp.uint32(a), jnp.uint32(b)).astype(jnp.int32)


class Decoder:
    """Decodes the codes of `q` inside the kernel. Only the type of `q` is read."""

    def __init__(self, plan: Plan, q: QArray, refs: dict[str, Ref]) -> None:
        self.plan, self.q = plan, q
        self.table = (
            [refs["table"][i] for i in range(refs["table"].size)] if "table" in refs else []
        )

    def load(self, buffer: Ref) -> jax.Array:
        return plgpu.load(buffer, layout=source_layout(buffer.dtype, self.plan.dtype))

    def weights(self, codes: Any, start: int, size: int, groups: Any) -> jax.Array:
        """Columns `start` to `start + size`, which lie in one run. `groups` are decoded scales.

        `codes` is a panel, or a list of bit planes with a column for each chunk. Those of a
        trellis are its `Indices`.
        """
        plan, fmt = self.plan, self.q.format
        if has_bit_planes(self.q):
            codes = [self._chunk(codes, i // CHUNK) for i in range(start, start + size, CHUNK)]
        else:
            per_word = weights_per_word(element_of(fmt))
            codes = codes[:, start // per_word : (start + size) // per_word]
        if plan.product.compute:
            return self._as_int8(codes)
        scales, offsets = groups
        column = functools.partial(plan.inline.column, index=start // plan.run)
        values = self._as_floats(codes, column(offsets) if fmt.offset == "int" else None)
        if plan.scaling is Scaling.WEIGHTS:
            values *= along(column(scales), 0, values)
        if fmt.offset == "float":  # Counting from the middle level keeps both terms small.
            values += along(column(middle_weights(fmt, scales, offsets)), 0, values)
        return values

    def _chunk(self, planes: list[jax.Array], index: int) -> list[jax.Array]:
        """Gives each thread that chunk's words, with the bits of its own weights lowest."""
        first = (2 * iota(planes[0].shape, 1, QUADS)).astype(jnp.uint32)
        return [self.plan.inline.repeated_column(plane, index) >> first for plane in planes]

    def _from_planes(self, fn: Any, chunks: list[Any], dtype: np.dtype) -> jax.Array:
        parts = [self.plan.inline.map_quads(fn, planes, dtype, self.table) for planes in chunks]
        return jnp.concatenate(parts, axis=1)

    def _as_floats(self, codes: Any, zero_points: jax.Array | None) -> jax.Array:
        """The table's values, or the levels less their zero point or middle, which is exact."""
        element, dtype = element_of(self.q.format), self.plan.dtype
        if element.table:
            return self.plan.inline.map_words(unpack.table_as_floats, codes, dtype, 4, self.table)
        base = unpack.float_base(dtype)  # What `values` are for level 0.

        def floats(fn: Any, words: int = 1, **options: Any) -> jax.Array:
            fn = functools.partial(fn, dtype=dtype, **options)
            return self.plan.inline.map_words(fn, codes, dtype, words)

        if element.float8 is not None:
            unit = unpack.float8_unit(element.float8, dtype)
            return floats(unpack.float8_as_floats, float8=element.float8) * unit
        if element.trellis:
            as_floats = functools.partial(unpack.trellis_as_floats, dtype=dtype)
            return self._from_planes(as_floats, codes, dtype) - (base + TRELLIS_ZERO)
        if has_bit_planes(self.q):
            values = self._from_planes(
                functools.partial(unpack.planes_as_floats, dtype=dtype), codes, dtype
            )
        elif element.packing is Packing.NIBBLES:
            values = floats(unpack.levels_as_floats, words=4)
        elif dtype == jnp.float16:
            values = floats(unpack.bytes_as_floats, mask=0xFF, flip=0x80)
        else:  # bfloat16 has room for seven bits. The sign bit lands in the exponent, and adds 128.
            low, sign = (floats(unpack.bytes_as_floats, mask=mask) for mask in (0x7F, 0x80))
            values, base = low - sign, -element.middle
        if zero_points is not None:
            return values - along(zero_points + base, 0, values)
        zero = base + element.middle
        return values - zero if zero else values

    def _as_int8(self, codes: Any) -> jax.Array:
        element, dtype = element_of(self.q.format), np.dtype(np.int8)
        if element.table:
            return self.plan.inline.map_words(unpack.table_as_bytes, codes, dtype, 2, self.table)
        if element.packing is Packing.BYTES:
            return codes
        if element.trellis:
            return self._from_planes(unpack.trellis_as_bytes, codes, dtype)
        if has_bit_planes(self.q):
            return self._from_planes(unpack.planes_as_bytes, codes, dtype)
        return self.plan.inline.map_words(unpack.levels_as_bytes, codes, dtype, 2)

    def scale_sums(self, sums: jax.Array, groups: Any, run: int, x_groups: Any) -> jax.Array:
        """Applies the scales and offsets to the sums of unscaled `weights` over one run.

        Under int8 compute, `x_groups` are each row's scale and the sum of its rounded values.
        """
        fmt, element = self.q.format, element_of(self.q.format)
        column = functools.partial(self.plan.inline.column, index=run)
        sums, scales = sums.astype(jnp.float32), column(groups[0])
        if not self.plan.product.compute:
            return sums * along(scales, 0, sums)
        x_scales, x_sums = x_groups
        # The value of one step of the integers that `_as_int8` gives.
        bits = 7 if element.trellis else element.bits
        unit = element.int8_unit / table_unit(self.q) if element.table else 2 ** (bits - 8)
        result = sums * along(x_scales, 1, sums) * along(scales * unit, 0, sums)
        if not fmt.offset:
            return result
        # A level less its zero point may not fit int8, so offsets are a term of their own.
        shifts = column(middle_weights(fmt, *groups))
        return result + along(shifts, 0, sums) * along(x_sums, 1, sums)
