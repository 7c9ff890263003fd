"""Follows a guard's steps, to set its loss scale and to stop a run that is not learning.

Whether the loss was scaled can only be seen in the gradients, which may come from another program.
So where they look too small, the scale is put on trial: it is lowered for a step. Gradients of a
scaled loss follow it, which ends the trial, and that step is as good as any other. If they stay as
they were through a whole irregular pattern of changes, they do not come from a scaled loss.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.optim.loss_scale import DynamicScale, adjusted
from jaxquant.optim.stopping import stop_if

MOST_SKIPPED = 100  # In a row.

_SMALL_NORM = 2**-4
_FIRST_TRIAL, _TRIAL_INTERVAL = 8, 128  # In good steps. A fixed scale has only the first.
_LOWERED = 2**-4
# What multiplies the scale outside a trial, and then on each of its steps.
_FACTORS = np.float32([1, *np.where([1, 0, 1, 1, 0, 1, 0, 0, 1, 0, 1, 0], _LOWERED, 1)])
_COUNT_BITS = 26

_STALLED = (
    f"The gradients were not finite on {MOST_SKIPPED} steps in a row, so training has stopped. "
    "Look for a NaN or an infinity in the data, the parameters and the loss. If the model has "
    "diverged, resume from a checkpoint with a lower learning rate or with `clip_norm`. If a fixed "
    'loss scale overflows, use `loss_scale="dynamic"`.'
)
_UNSCALED = (
    "The gradients do not follow the loss scale, so dividing by it makes them far too small. "
    "Differentiate `jaxquant.optim.scale_loss(loss, state)`, and leave any clipping to "
    "`adamw(clip_norm=...)`. For a loss that is not scaled, leave `loss_scale` as None."
)


class Progress(NamedTuple):
    good_steps: jax.Array  # In a row, since a dynamic scale last changed.
    bad_steps: jax.Array  # In a row.
    trial_step: jax.Array  # 0 outside a trial.

    @classmethod
    def unpack(cls, packed: jax.Array) -> "Progress":
        """They share one integer, since users' checkpoints fix the leaves of the state."""
        trial_step, good_steps = jnp.divmod(jnp.maximum(packed, 0), 2**_COUNT_BITS)
        return cls(good_steps, jnp.maximum(-packed, 0), trial_step)

    def pack(self) -> jax.Array:
        good_steps = jnp.minimum(self.good_steps, 2**_COUNT_BITS - 1)
        packed = self.trial_step * 2**_COUNT_BITS + good_steps
        return jnp.where(self.bad_steps > 0, -jnp.minimum(self.bad_steps, 2**_COUNT_BITS), packed)


def advanced(
    rule: Any, scale: Any, before: Progress, last_norm: jax.Array, norm: jax.Array
) -> tuple[Any, Progress, jax.Array]:
    """The scale and the progress after a step with this unscaled norm, and `stop_if`'s result."""
    is_good = jnp.isfinite(norm)
    good_steps = jnp.where(is_good, before.good_steps + 1, 0)
    bad_steps = jnp.where(is_good, 0, before.bad_steps + 1)
    is_stalled = bad_steps >= MOST_SKIPPED
    if rule is None:
        progress = Progress(before.good_steps, bad_steps, before.trial_step)
        return scale, progress, stop_if({_STALLED: is_stalled})

    factors = jnp.asarray(_FACTORS)
    if isinstance(rule, DynamicScale):
        old = scale / factors[before.trial_step]
        scale, good_steps = adjusted(rule, old, before.good_steps, is_good)
        is_stalled &= scale >= old
        is_due = (good_steps % _TRIAL_INTERVAL == _FIRST_TRIAL) & (scale * _LOWERED >= rule.minimum)
    else:
        scale = jnp.array(rule, jnp.float32)  # It may be an injected hyperparameter that changed.
        # A loss that is multiplied by this number by hand would fail the trial too, so the norm
        # must be nearer to one, by ratio, as it arrived than when it is unscaled.
        is_due = (good_steps == _FIRST_TRIAL) & (norm < jax.lax.rsqrt(scale))

    # The norms of the gradients as they arrived differ by less than the root of the factor.
    arrived, last = norm * factors[before.trial_step], last_norm * factors[before.trial_step - 1]
    is_alike = jnp.minimum(arrived, last) > _LOWERED**0.5 * jnp.maximum(arrived, last)
    is_unmoved = (before.trial_step > 0) & is_alike
    is_unscaled = is_unmoved & (before.trial_step == len(_FACTORS) - 1)
    begins = (is_due & (norm > 0) & (norm < _SMALL_NORM)).astype(jnp.int32)
    trial_step = jnp.where(is_unmoved, (before.trial_step + 1) % len(_FACTORS), begins)
    stopped = stop_if({_STALLED: is_stalled, _UNSCALED: is_unscaled})
    return scale * factors[trial_step], Progress(good_steps, bad_steps, trial_step), stopped
