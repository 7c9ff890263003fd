"""The first step of calibration: which leaves of a float model are weights, and which are tied."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.calibration.discovery import Use, find_uses, possible_weights
from jaxquant.calibration.matrices import WeightLeaf, release_pages
from jaxquant.formats.mesh import in_device_memory
from jaxquant.formats.qarray import is_qarray
from jaxquant.formats.trees import PyTree, path_name
from jaxquant.transform.adapted import Adapted
from jaxquant.transform.tracing import Traced, array_paths, split_arrays, trace

_VALUES_CHECKED_AT_ONCE = 1 << 24


@dataclasses.dataclass(frozen=True)
class FloatModel:
    fn: Callable[..., Any]
    params: PyTree
    paths: list[str]
    arrays: list[Any]
    rebuild: Callable[[Any], PyTree]

    @classmethod
    def of(cls, fn: Any, params: PyTree) -> "FloatModel":
        if not callable(fn):
            raise TypeError(f"fn must be the model's function, not {type(fn).__name__}.")
        paths = list(map(path_name, array_paths(params)))
        arrays, rebuild = split_arrays(params)
        for path, array in zip(paths, arrays, strict=True):
            if is_qarray(array):
                raise TypeError(
                    f"params is already quantized at {path!r}: {array}. Pass the float parameters."
                )
            if isinstance(array, Adapted):
                raise TypeError(
                    f"params has an adapter at {path!r}. Quantize before `lora.attach`, or pass "
                    "what `lora.merge` returns."
                )
        return cls(fn, params, paths, arrays, rebuild)

    def discover(self, args: Sequence[Any]) -> tuple[Traced, dict[int, Use], dict[int, Use]]:
        """The trace for these arguments, and the two results of `find_uses`."""
        traced = trace(self.fn, (self.params, *args), {})
        identities = {i: _identity(self.arrays[i]) for i in possible_weights(traced, self.params)}
        return traced, *find_uses(traced, identities)

    def leaves(self, uses: Mapping[int, Use], choices: Mapping[int, Hashable]) -> list[WeightLeaf]:
        """One array in several places is one weight, unless the user's `choices` differ there."""
        places: dict[Hashable, list[int]] = {}
        for i in sorted(uses):
            places.setdefault((_identity(self.arrays[i]), choices.get(i)), []).append(i)
        # Plans are keyed by path, and the paths `["a/b"]` and `["a"]["b"]` print alike.
        leaves, seen = [], collections.Counter[str]()
        for own in places.values():
            seen[path := self.paths[own[0]]] += 1
            name = path if seen[path] == 1 else f"{path} ({seen[path]})"
            leaves.append(WeightLeaf(name, tuple(own), self.arrays[own[0]], uses[own[0]]))
        return leaves

    def with_leaves(self, new: Mapping[WeightLeaf, Any]) -> PyTree:
        replaced = {place: value for leaf, value in new.items() for place in leaf.places}
        return self.rebuild(replaced.get(i, a) for i, a in enumerate(self.arrays))


def _identity(a: Any) -> Hashable:
    """Equal for leaves that are the same memory."""
    if isinstance(a, np.ndarray):
        return a.ctypes.data, a.shape, a.strides, a.dtype
    return id(a)


def check_finite(leaf: WeightLeaf, way_out: str) -> None:
    """One such value would spoil all the weights that share a scale with it."""
    w = leaf.values
    if isinstance(w, jax.core.Tracer):
        return
    count = math.ceil(w.size / _VALUES_CHECKED_AT_ONCE)
    for piece in np.array_split(w, min(count, len(w))) if isinstance(w, np.ndarray) else [w]:
        # A float64 may be too large.
        with np.errstate(over="ignore"), jax.ensure_compile_time_eval():
            is_finite = bool(_is_finite(in_device_memory(jnp.asarray(piece))))
        release_pages(w)
        if not is_finite:
            raise ValueError(
                f"The weight {leaf.path!r} holds NaN or infinity, which cannot be quantized. "
                f"Repair it, as with `jnp.nan_to_num`, or {way_out} to keep it in float."
            )


@jax.jit
def _is_finite(w: jax.Array) -> jax.Array:
    return jnp.isfinite(w).all()
