"""Reads a panel's scales and offsets, and decodes double-quantized scales.

They come straight from global memory, since their rows are too short and ragged for a bulk copy.
The four threads that share a row each take a different group, and pass it on when it is needed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxquant.formats.format import group_length
from jaxquant.formats.qarray import QArray, depth_of
from jaxquant.formats.scales import dynamic_tree
from jaxquant.kernels.pallas_gpu.layouts import QUADS, iota
from jaxquant.kernels.pallas_gpu.plan import PANEL, RUNS_PER_STEP, Plan


def operands(q: QArray) -> dict[str, jax.Array]:
    """The vectors that a `ScaleReader` reads."""
    leaves = {"scales": q.scales, "offsets": q.offsets}
    if q.format.double_quant:
        leaves |= {"block_scales": q.block_scales, "centre": q.centre}
        leaves |= {"tree": jnp.asarray(dynamic_tree())}
    return {name: leaf.reshape(-1) for name, leaf in leaves.items() if leaf is not None}


class ScaleReader:
    """For one matrix of `q`, of which only the type is read."""

    def __init__(self, plan: Plan, q: QArray, refs: dict[str, Any], matrix: Any) -> None:
        self.plan, self.q, self.refs, self.matrix = plan, q, refs, matrix
        self.centre = refs["centre"][matrix].astype(jnp.float32) if "centre" in refs else None

    def fetch(self, channel: Any, depth: Any) -> dict[str, jax.Array]:
        """Starts the loads for the panel with this corner. Past the edge, they repeat the last."""
        q, plan, matrix = self.q, self.plan, self.matrix
        channels, groups = q.scales.shape[-2:]
        shape = (PANEL, RUNS_PER_STEP)
        place = jnp.minimum(channel + iota(shape, 0, QUADS), channels - 1) * groups
        if groups > 1:
            runs_per_group = group_length(q.format, depth_of(q)) // plan.run
            run = divide(depth, plan.run) + iota(shape, 1, QUADS)
            place += jnp.minimum(divide(run, runs_per_group), groups - 1)
        indices = dict.fromkeys(("scales", "offsets"), matrix * (channels * groups) + place)
        if q.block_scales is not None:
            block = divide(place, min(q.format.double_quant, channels * groups))
            indices["block_scales"] = matrix * q.block_scales.shape[-1] + block
        return {
            name: plan.inline.gather(self.refs[name], index, QUADS)
            for name, index in indices.items()
            if name in self.refs
        }

    def decode(self, fetched: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
        """The float32 scales and offsets, with a column for each run."""
        scales, offsets = fetched["scales"], fetched.get("offsets")
        if self.centre is not None:
            steps = self.plan.inline.gather(self.refs["tree"], scales.astype(jnp.int32), QUADS)
            scales = steps * fetched["block_scales"].astype(jnp.float32) + self.centre
        if offsets is not None and offsets.dtype == jnp.uint8:
            offsets = offsets.astype(jnp.int32)
        return jax.tree.map(lambda a: a.astype(jnp.float32), (scales, offsets))


def divide(a: Any, b: int) -> Any:
    """For `a` not negative, which spares the instructions that round a negative one."""
    return a if b == 1 else lax.div(jnp.uint32(a), jnp.uint32(b)).astype(jnp.int32)
