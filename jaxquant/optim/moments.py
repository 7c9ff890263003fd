"""`scale_by_adam`, with moments in float32 or in 8 bits."""

from typing import Any, Literal

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxquant.formats.format import float_dtype
from jaxquant.optim import leaves
from jaxquant.optim.arguments import DECAY, NOT_NEGATIVE, check, check_choice
from jaxquant.optim.packed_moments import FIRST, SECOND
from jaxquant.optim.rounding import seeds
from jaxquant.optim.spikes import without_spikes

Moments = Literal["float32", "int8"]

_PACKING_SEED = 8  # Any but that of `keep_precision`, whose draws must be independent of these.


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    moments: Moments = "float32",
) -> optax.GradientTransformation:
    """`optax.scale_by_adam`, worked out in float32 whatever the dtype of the parameters.

    Args:
      b1: the decay of the first moment.
      b2: the decay of the second moment.
      eps: added to the denominator, outside its square root.
      eps_root: added inside it.
      mu_dtype: a narrower dtype in which to keep the first of the `"float32"` moments.
      nesterov: whether to use Nesterov momentum.
      moments: `"int8"` keeps both moments in about a byte a value, for leaves of 4096 or more.

    Example:
      >>> step = optax.chain(jq.optim.scale_by_adam(), optax.scale_by_learning_rate(1e-3))
      >>> tx = jq.optim.guard(jq.optim.keep_precision(step))
    """
    for name, value in {"b1": b1, "b2": b2}.items():
        check(name, value, DECAY)
    for name, value in {"eps": eps, "eps_root": eps_root}.items():
        check(name, value, NOT_NEGATIVE)
    check_choice("moments", moments, "float32", "int8")
    if mu_dtype is not None:
        mu_dtype = float_dtype("mu_dtype", mu_dtype)
        if moments == "int8":
            raise ValueError(f"mu_dtype={mu_dtype} contradicts moments='int8'; leave it as None.")
    adam = optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)

    def init(params: Any) -> Any:
        state = adam.init(leaves.widen(leaves.trained(params)))
        if moments == "float32":
            return state
        # `optax.tree_map_params` passes a placeholder, and must find it in the state.
        if type(params).__module__.startswith("optax.tree_utils"):
            return state
        # Lists, since a node of `params` may hold only a plain array, as a Flax NNX variable does.
        mu, nu = jax.tree.leaves(state.mu), jax.tree.leaves(state.nu)
        return state._replace(mu=list(map(FIRST.packed, mu)), nu=list(map(SECOND.packed, nu)))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        like = updates if params is None else params
        gradients = leaves.widen(leaves.trained(updates, params))
        if moments == "float32":
            updates, state = adam.update(gradients, state)
        else:
            updates, state = _update_packed(adam, gradients, state, eps)
        return leaves.with_untrained(updates, like), state

    return optax.GradientTransformation(init, update)


def _update_packed(
    adam: optax.GradientTransformation, gradients: Any, state: Any, eps: ArrayLike
) -> Any:
    """The step is taken from the new moments before they are rounded."""
    gradients, structure = jax.tree.flatten(gradients)
    mu, nu = (list(map(c.unpack, gradients, m)) for c, m in ((FIRST, state.mu), (SECOND, state.nu)))
    each = zip(gradients, nu, state.nu, strict=True)
    gradients = [without_spikes(*arrays, negligible=eps) for arrays in each]
    updates, stepped = adam.update(gradients, state._replace(mu=mu, nu=nu))
    mu_seeds, nu_seeds = seeds(jax.random.key(_PACKING_SEED), state.count, (mu, nu))
    return jax.tree.unflatten(structure, updates), stepped._replace(
        mu=list(map(FIRST.pack, stepped.mu, state.mu, mu_seeds)),
        nu=list(map(SECOND.pack, stepped.nu, state.nu, nu_seeds)),
    )
