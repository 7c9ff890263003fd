"""The distances that `compress` can keep small, as random directions in a model's output.

For "mse" and "kl", a direction `v` has the distance's Hessian as its covariance, up to a constant.
The mean of `(v @ change)**2` is then the distance that a small change of the output makes. For a
function, that holds exactly only if its Hessian is diagonal.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.trees import PyTree

Distance = Literal["mse", "kl"] | Callable[[PyTree, PyTree], jax.Array]
Rebuild = Callable[[list[jax.Array]], PyTree]

_NUDGE = 0.01  # Times an output's root mean square: about what quantizing changes it by.


def check_kind(distance: Any) -> None:
    if not callable(distance) and distance not in ("mse", "kl"):
        raise ValueError(
            f"distance={distance!r} is not allowed; use 'mse', 'kl', or a function of the float "
            "and the quantized outputs."
        )


def is_float(a: Any) -> bool:
    return jnp.issubdtype(a.dtype, jnp.floating)


def split_result(
    arrays: Sequence[Any], rebuild: Callable[[Any], PyTree]
) -> tuple[list[Any], Rebuild]:
    """The floats among the arrays of a result, and what rebuilds the result around others."""
    others = [None if is_float(a) else a for a in arrays]

    def with_floats(floats: list[jax.Array]) -> PyTree:
        remaining = iter(floats)
        return rebuild(next(remaining) if a is None else a for a in others)

    return list(filter(is_float, arrays)), with_floats


def check_distance(distance: Distance, outputs: list[Any], rebuild: Rebuild) -> None:
    """`outputs` are the types of the model's float results. `rebuild` makes its whole result."""
    check_kind(distance)
    shown = [f"{a.dtype}{list(a.shape)}" for a in outputs]
    if not outputs:
        raise ValueError("fn returns no float array, so there is no distance to keep small.")
    if callable(distance):
        result = jax.eval_shape(lambda a: distance(rebuild(a), rebuild(a)), outputs)
        if getattr(result, "shape", None) != () or not is_float(result):
            raise TypeError(f"distance must return one float, not {result}.")
    elif distance == "kl" and (len(outputs) > 1 or outputs[0].shape[-1:] in ((), (1,))):
        raise ValueError(
            "distance='kl' needs fn to return one array of logits, with the classes along its last "
            f"axis, but it returns {shown}. Wrap fn to return just the logits, or use 'mse'."
        )


def check_not_probabilities(distance: Distance, outputs: list[jax.Array]) -> None:
    if distance == "kl" and are_probabilities(outputs[0]).all():
        raise ValueError(
            "distance='kl' needs logits, but fn returns probabilities. Leave out its softmax."
        )


@jax.jit
def are_probabilities(a: jax.Array) -> jax.Array:
    return (a.min(-1) >= 0) & (abs(a.sum(-1, jnp.float32) - 1) < 0.01)


def are_finite(distance: Distance, outputs: list[jax.Array]) -> bool:
    """Under "kl", a class may be ruled out with minus infinity."""
    return all(jnp.isfinite(a.max(-1) if distance == "kl" else a).all() for a in outputs)


def random_direction(
    distance: Distance, outputs: list[jax.Array], rebuild: Rebuild, rng: np.random.Generator
) -> list[jax.Array]:
    signs = [_random_signs(a.shape, rng) for a in outputs]
    if distance == "mse":
        return [
            jnp.where(jnp.isfinite(a), s, 0).astype(a.dtype)
            for a, s in zip(outputs, signs, strict=True)
        ]
    if not callable(distance):
        return [_kl_direction(outputs[0], signs[0])]

    sizes = [_NUDGE * jnp.sqrt(jnp.square(a.astype(jnp.float32)).mean()) for a in outputs]
    moved = [
        a + size.astype(a.dtype) * jnp.asarray(sign, a.dtype)
        for a, size, sign in zip(outputs, sizes, signs, strict=True)
    ]
    # At the float outputs themselves the gradient is zero, so it is taken a little way off.
    gradients = jax.grad(lambda moved: distance(rebuild(outputs), rebuild(moved)))(moved)
    return list(map(_root_of_curvature, gradients, sizes))


def _root_of_curvature(g: jax.Array, change: jax.Array) -> jax.Array:
    curvature = abs(g.astype(jnp.float32)) / jnp.where(change > 0, change, 1)
    return jnp.sign(g) * jnp.sqrt(curvature).astype(g.dtype)


def _random_signs(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    size = math.prod(shape)
    bits = np.unpackbits(np.frombuffer(rng.bytes(-(-size // 8)), np.uint8), count=size)
    return (2 * bits.view(np.int8) - np.int8(1)).reshape(shape)


@jax.jit
def _kl_direction(logits: jax.Array, signs: jax.Array) -> jax.Array:
    """Its covariance is `diag(p) - outer(p, p)`, the Fisher information of the softmax."""
    p = jax.nn.softmax(logits.astype(jnp.float32))
    noise = jnp.sqrt(p) * signs.astype(jnp.float32)
    return (noise - p * noise.sum(-1, keepdims=True)).astype(logits.dtype)
