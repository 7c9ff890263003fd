"""`DynamicScale`: how a loss scale follows the gradients."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.optim.arguments import COUNT, SCALE, check


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicScale:
    """A loss scale that shrinks after a bad step, and grows after a run of good ones.

    Attributes:
      initial: the first scale.
      growth_interval: the good steps in a row after which it grows. Micro-steps count.
      growth_factor: what it is then multiplied by.
      backoff_factor: what it is multiplied by after a bad step.
      minimum: its floor.
      maximum: its ceiling.

    Example:
      >>> tx = jq.optim.adamw(1e-3, loss_scale=jq.optim.DynamicScale(initial=1024))
      >>> w = jnp.ones(2, jnp.float16)
      >>> _, state = tx.update(jnp.full_like(w, jnp.inf), tx.init(w), w)
      >>> float(jq.optim.metrics(state)["loss_scale"])
      512.0
    """

    initial: float = 2.0**15
    growth_interval: int = 1024
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    minimum: float = 1.0
    maximum: float = 2.0**32

    def __post_init__(self) -> None:
        for name in ("initial", "minimum", "maximum"):
            check(name, getattr(self, name), SCALE)
        check("growth_interval", self.growth_interval, COUNT)
        at_least_one = ("a finite number of at least 1", lambda v: (v >= 1) & (v < np.inf))
        check("growth_factor", self.growth_factor, at_least_one)
        fraction = ("a number above 0 and at most 1", lambda v: (v > 0) & (v <= 1))
        check("backoff_factor", self.backoff_factor, fraction)
        bounds = self.minimum, self.maximum
        if not any(isinstance(bound, jax.core.Tracer) for bound in bounds):
            words = f"a number from minimum={self.minimum} to maximum={self.maximum}"
            check("initial", self.initial, (words, lambda v: (bounds[0] <= v) & (v <= bounds[1])))


def adjusted(
    rule: DynamicScale, scale: jax.Array, good_steps: jax.Array, is_good: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scale and the count of good steps, after one more step."""
    good_steps = jnp.where(is_good, good_steps + 1, 0)
    grows = good_steps >= rule.growth_interval
    factor = jnp.where(grows, rule.growth_factor, jnp.where(is_good, 1, rule.backoff_factor))
    bounds = jnp.float32(rule.minimum), jnp.float32(rule.maximum)
    return jnp.clip(scale * factor.astype(scale.dtype), *bounds), jnp.where(grows, 0, good_steps)
