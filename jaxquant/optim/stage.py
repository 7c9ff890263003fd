"""`Stage`: a transformation that can be tried out, to learn what it does to each leaf."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant.optim import dataflow, leaves
from jaxquant.optim.dataflow import Effect
from jaxquant.optim.leaves import Path


@dataclasses.dataclass
class Stage:
    """A transformation, with all that its `update` is given on this step."""

    update: Callable[..., Any]
    like: Any  # Of the structure of its updates.
    state: Any
    params: Any
    extra: Mapping[str, Any]
    is_across_accumulation: bool = False  # Whether `MultiSteps` lies between it and the caller.

    def __call__(self, values: Mapping[Path, jax.Array]) -> dict[Path, jax.Array]:
        """What it makes of these updates in float32, with zeros for the other leaves."""
        zeros = {
            path: jnp.zeros_like(leaves.widen(leaf))
            for path, leaf in leaves.floats_by_path(self.like).items()
        }
        params = jax.tree.map(lambda p: leaves.widen(p) if leaves.is_inexact(p) else p, self.params)
        results, _ = self.run({**zeros, **values}, self.state, params)
        return {path: results[path] for path in values}

    def effect_on(self, path: Path) -> Effect:
        """Nothing, as far as is known, if it cannot be traced."""
        return self._flows.get(path, dataflow.Flow()).effect

    def discards(self, path: Path) -> bool:
        return path in self._flows and not self._flows[path].sources

    def inputs_of(self, outputs: Collection[Path]) -> set[Path]:
        """The leaves whose gradients can reach the updates of these, on this step or later."""
        inputs = leaves.floats_by_path(self.like)
        if not self._flows:
            return set(inputs)
        sources = 0
        for path in self._flows.keys() & outputs:
            sources |= self._flows[path].sources
        return {path for i, path in enumerate(inputs) if sources >> i & 1}

    def run(self, values: Mapping[Path, Any], state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = self.update(
            leaves.replaced(self.like, values), state, params, **self.extra
        )
        return leaves.floats_by_path(updates), state

    @functools.cached_property
    def _flows(self) -> dict[Path, dataflow.Flow]:
        inputs, outputs = leaves.floats_by_path(self.like), list[Path]()

        def step(values: list[jax.Array], state: Any) -> Any:
            wide = dict(zip(inputs, leaves.widen(values), strict=True))
            updates, stepped = self.run(wide, state, self.params)
            outputs.extend(updates)
            return list(updates.values()), stepped

        try:
            jaxpr = jax.make_jaxpr(step)(list(inputs.values()), self.state)
        except Exception:  # It may run only outside `jit`. If it is broken, its own call says so.
            return {}
        return dict(zip(outputs, dataflow.flows_of_step(jaxpr, len(inputs)), strict=False))


def through(stages: list[Stage], values: Mapping[Path, jax.Array]) -> Mapping[Path, jax.Array]:
    for stage in stages:
        values = stage(values)
    return values
