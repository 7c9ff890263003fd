"""Tells how a float leaf is used from its name and its neighbours, where no function shows it."""

import re
from collections.abc import Iterable
from typing import Any

from jaxquant.calibration.discovery import Use
from jaxquant.formats.trees import Path, Shape, path_name

# With heads or in a stack of layers, these have two axes too.
_PER_FEATURE = re.compile(r"(.*_)?(bias|scale|offset|gamma|beta|norm)|mean|var")

Name = tuple[str, ...]


class Layers:
    def __init__(self, leaves: Iterable[tuple[Path, Any]]) -> None:
        self._shapes = {_name(path): a.shape for path, a in leaves if hasattr(a, "shape")}

    def is_per_feature(self, path: Path) -> bool:
        """Whether the leaf is added or multiplied value by value, as a bias is."""
        name = _name(path)
        if name[-1] == "b":  # As Haiku calls the bias of `w`.
            return len(self._shapes[name]) < len(self._shapes.get((*name[:-1], "w"), ()))
        return bool(_PER_FEATURE.fullmatch(name[-1]))

    def use_of(self, path: Path) -> Use:
        name = _name(path)
        shape = self._shapes[name]
        if len(shape) == 2:  # Either axis gives the same updates.
            return Use((0,), 0)
        use = self._of_kernel(name) if name[-1] == "kernel" else None
        if use is None and _is_plainly_a_stack(shape):
            use = Use((1,), 1)
        if use is None:
            raise ValueError(
                f"The float leaf {path_name(path)!r} has shape {shape}, which does not show the "
                "axes of its inputs. Let the model's function show them: in place of params, pass "
                "jax.eval_shape(lambda p: jq.quantize_params(fn, p, *args, format='int8'), params)."
                " The adapters then fit the float model."
            )
        return use

    def _of_kernel(self, name: Name) -> Use | None:
        """Flax and Keras store `[*stack, *inputs, *outputs]`, and a bias without the inputs."""
        shape, layer = self._shapes[name], name[:-1]
        projections = [(*layer[:-1], part, "kernel") for part in ("query", "key", "value", "out")]
        if name in projections and all(len(self._shapes.get(p, ())) > 2 for p in projections):
            stack = len(shape) - 3
            return Use((stack, stack + 1) if layer[-1] == "out" else (stack,), stack)
        bias = self._shapes.get((*layer, "bias"))
        uses = [
            Use(tuple(range(start, stop)), start)
            for start in range(len(shape))
            for stop in range(start + 1, len(shape))
            if shape[:start] + shape[stop:] == bias
        ]
        return uses[0] if len(uses) == 1 else None


def _name(path: Path) -> Name:
    """Without the last step into a box, such as a Flax variable."""
    parts = re.split("[/.]", path_name(path))
    return tuple(parts[:-1] if len(parts) > 1 and parts[-1] == "value" else parts)


def _is_plainly_a_stack(shape: Shape) -> bool:
    """A few matrices, which are not the heads of one as in `[heads, head size, features]`."""
    if len(shape) != 3:
        return False
    count, smaller, larger = shape[0], *sorted(shape[1:])
    return count == 1 or (count < smaller and count * smaller != larger)
