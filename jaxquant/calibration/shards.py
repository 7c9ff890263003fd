"""Opens a `shard_map`, so that calibration can pause at the weights inside it.

A value in its body becomes one array for all shards, with a leading axis for each manual axis of
the mesh. That has length 1 if the value does not vary over it. Each operation of the body then runs
under a `shard_map` of its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jaxquant.calibration.devices import with_automatic_axes, with_type
from jaxquant.calibration.operations import Function, ValueType
from jaxquant.formats.mesh import vary
from jaxquant.formats.trees import Shape


@dataclasses.dataclass(frozen=True)
class Region:
    """The body of one `shard_map`."""

    mesh: Any
    axes: tuple[str, ...]
    checks_varying: bool

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Region":
        mesh, manual = eqn.params["mesh"].abstract_mesh, eqn.params["newly_manual_axes"]
        return cls(mesh, tuple(n for n in mesh.axis_names if n in manual), eqn.params["check_vma"])

    def varying(self, aval: Any) -> frozenset[str]:
        """Without JAX's check, the types do not say, so any value may vary."""
        known = aval.manual_axis_type.varying if self.checks_varying else self.axes
        return frozenset(self.axes) & frozenset(known)

    def leading_shape(self, varying: frozenset[str]) -> Shape:
        return tuple(self.mesh.shape[name] if name in varying else 1 for name in self.axes)

    def for_each_shard(
        self, function: Function, inputs: Sequence[ValueType], outputs: Sequence[ValueType]
    ) -> Function:
        def body(*parts: jax.Array) -> list[jax.Array]:
            results = function.run(*map(self._without_leading, parts))
            return list(map(self._with_leading, results, outputs))

        specs = (tuple(self._spec(t.varying) for t in types) for types in (inputs, outputs))
        return self._mapped(function.name, function, body, *specs)

    def entry(self, spec: PartitionSpec, inside: ValueType) -> Function:
        def body(part: jax.Array) -> list[jax.Array]:
            return [self._with_leading(part, inside)]

        return self._mapped("shard", "entry", body, (spec,), (self._spec(inside.varying),))

    def exit(self, inside: ValueType, spec: PartitionSpec) -> Function:
        def body(part: jax.Array) -> list[jax.Array]:
            return [self._without_leading(part)]

        return self._mapped("shard", "exit", body, (self._spec(inside.varying),), (spec,))

    def _mapped(self, name: str, key: Any, body: Any, inputs: Any, outputs: Any) -> Function:
        def run(*operands: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(self.mesh):
                return jax.shard_map(
                    body,
                    mesh=self.mesh,
                    in_specs=inputs,
                    out_specs=list(outputs),
                    axis_names=frozenset(self.axes),
                    check_vma=self.checks_varying,
                )(*(with_type(a, self.mesh, s) for a, s in zip(operands, inputs, strict=True)))

        return Function(name, (key, self, inputs, outputs), run)

    def _spec(self, varying: frozenset[str]) -> PartitionSpec:
        return PartitionSpec(*(name if name in varying else None for name in self.axes))

    def _without_leading(self, part: jax.Array) -> jax.Array:
        return lax.squeeze(part, range(len(self.axes)))

    def _with_leading(self, a: jax.Array, inside: ValueType) -> jax.Array:
        if self.checks_varying:
            a = vary(a, inside.varying & set(self.axes))
        return lax.expand_dims(a, range(len(self.axes)))


def folded(leading: Shape, a: jax.Array) -> jax.Array:
    """Joins the first axes of all shards' `a`, so that their uses of a weight become one."""
    own = a.shape[len(leading) :]
    whole = jnp.broadcast_to(with_automatic_axes(a), (*leading, *own))
    return whole.reshape(-1, *own[1:])


def unfolded(leading: Shape, a: jax.Array) -> jax.Array:
    return a.reshape(*leading, -1, *a.shape[1:])
