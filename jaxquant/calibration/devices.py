"""Where calibration computes: on the default device, or on the mesh that the model is sharded over.

All its arrays are on a twin of that mesh whose axes are automatic, so XLA shards the work. An
operation that was traced with explicit axes gets its operands' types back from `with_type`.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_default_device
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxquant.compat import on_one_device
from jaxquant.formats.mesh import known_sharding, mesh_axes
from jaxquant.transform.jaxprs import equations


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: Mesh | None
    first: Any  # The first of them that this process has.

    @classmethod
    def of(cls, arrays: Iterable[Any], jaxpr: Jaxpr) -> "Devices":
        named = [value for eqn in equations(jaxpr) for value in eqn.params.values()]
        held = [getattr(a, "mesh", a) for a in (*map(known_sharding, arrays), *named)]
        meshes = (m for m in (*held, jax.sharding.get_mesh()) if isinstance(m, Mesh))
        mesh = next((m for m in meshes if not m.empty), None)
        if mesh is None:
            return cls(None, get_default_device())
        automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
        return cls(automatic, mesh.local_devices[0])

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def sharding(self, spec: Sequence[Any] = ()) -> Sharding:
        if self.mesh is None:
            return on_one_device(self.first)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def spec_of(self, a: Any) -> tuple[Any, ...]:
        """How `a` is sharded, if that is over this mesh."""
        own = known_sharding(a)
        is_here = own is not None and self.mesh is not None and own.mesh.shape == self.mesh.shape
        return tuple(own.spec) if own and is_here else ()

    def has(self, a: Any) -> bool:
        is_jax = isinstance(a, jax.Array)
        return is_jax and (known_sharding(a) is not None or a.sharding == self.sharding())

    def put(self, a: Any) -> jax.Array:
        sharding = self.sharding(self.spec_of(a))
        is_there = isinstance(a, jax.Array) and a.committed and a.sharding == sharding
        return a if is_there else jax.device_put(a, sharding)

    def as_operand(self, a: Any) -> Any:
        """Ready for a program. What is on the host stays there until the program runs."""
        return self.put(a) if isinstance(a, jax.Array) else np.asarray(a, jax.typeof(a).dtype)

    def on_host(self, a: Any) -> np.ndarray:
        """With several processes, all of them must call it."""
        if isinstance(a, jax.Array) and not a.is_fully_addressable:
            a = jax.device_put(a, self.sharding()).addressable_data(0)
        return np.asarray(a)

    def from_each_process(self, values: np.ndarray) -> np.ndarray:
        """Stacks the `values` that the processes give, some of them repeated. It waits for all."""
        if self.mesh is None or not self.spans_processes:
            return values[None]
        shape, sharding = (self.mesh.size, *values.shape), self.sharding([self.mesh.axis_names])
        return self.on_host(jax.make_array_from_callback(shape, sharding, lambda _: values[None]))


def with_type(a: jax.Array, mesh: AbstractMesh, spec: Sequence[Any] = ()) -> jax.Array:
    """Inside `jit`, gives `a` the type of an array on `mesh`, if explicit axes make that matter."""
    own = jax.typeof(a).sharding
    if mesh.empty or not (mesh.explicit_axes or own.mesh.explicit_axes):
        return a
    entries = [tuple(n for n in mesh_axes(e) if n in mesh.explicit_axes) or None for e in spec]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(a, NamedSharding(mesh, PartitionSpec(*entries)))


def with_type_of(like: Any, a: jax.Array) -> jax.Array:
    sharding = jax.typeof(like).sharding
    return with_type(a, sharding.mesh, sharding.spec)


def with_automatic_axes(a: jax.Array) -> jax.Array:
    mesh = jax.typeof(a).sharding.mesh
    return with_type(a, mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto)))
