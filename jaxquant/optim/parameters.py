"""`apply_updates` and `master_params`, which make and read the parameters of any tree."""

from typing import Any

import jax
import optax

from jaxquant.formats.qarray import is_qarray
from jaxquant.formats.trees import PyTree, path_name
from jaxquant.optim import leaves
from jaxquant.optim.offload import on_device
from jaxquant.optim.precision import PrecisionState, resumed


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Returns `params` with the updates added, each leaf in the dtype that it had.

    It takes any tree, such as an Equinox module. Whatever has None for its update stays as it is.

    Example:
      >>> params = {"w": jnp.ones(2, jnp.bfloat16), "activation": jnp.tanh}
      >>> jq.optim.apply_updates(params, {"w": jnp.ones(2), "activation": None})["w"]
      Array([2, 2], dtype=bfloat16)
    """

    def apply(update: Any, param: Any) -> Any:
        return param if update is None else optax.apply_updates(param, update)

    return jax.tree.map(apply, updates, params, is_leaf=lambda update: update is None)


def master_params(state: optax.OptState, params: PyTree) -> PyTree:
    """Returns `params` with each 16-bit leaf in float32, at the precision that `state` keeps.

    A leaf that has no master copy, as under stochastic rounding, is only cast.

    Args:
      state: any tree that holds the state of `adamw`, `adam` or `keep_precision`.
      params: the parameters that it trains.

    Example:
      >>> tx, w = jq.optim.keep_precision(optax.sgd(2**-10)), jnp.ones((), jnp.bfloat16)
      >>> updates, state = tx.update(jnp.ones_like(w), tx.init(w), w)
      >>> w = jq.optim.apply_updates(w, updates)
      >>> float(w), float(jq.optim.master_params(state, w))
      (1.0, 0.9990234375)
    """
    if not (states := leaves.nodes_of(PrecisionState, state)):
        raise ValueError(
            "state holds no master copies. Pass the state of `jaxquant.optim.adamw`, `adam` or "
            f"`keep_precision`, not this {type(state).__name__}, and then the parameters."
        )
    # By name, since a Flax NNX module and its state have different kinds of keys.
    named = [pair for found in states for pair in jax.tree.leaves_with_path(found.master)]
    masters = {path_name(path): master for path, master in named}

    def widest(path: Any, param: Any) -> Any:
        if (master := masters.pop(path_name(path), None)) is not None:
            return resumed(path, param, on_device(master))
        is_narrow = not is_qarray(param) and leaves.is_inexact(param) and leaves.is_narrow(param)
        return leaves.widen(param) if is_narrow else param

    result = jax.tree.map_with_path(widest, params, is_leaf=is_qarray)
    if masters:
        raise ValueError(f"state has a master copy of {min(masters)!r}, which params lacks.")
    return result
