"""Lets `nnx.Optimizer` train adapters.

It expects each variable to hold one array. In its state, it turns one that holds an adapter into a
mapping of the factors, which no longer matches the gradients.
"""

import sys
from typing import Any

import jax
import optax

from jaxquant.formats.adapter import Adapter
from jaxquant.optim import leaves


def with_adapters_restored(tx: optax.GradientTransformation, state: Any, params: Any) -> Any:
    """`state`, in the nodes that `tx.init(params)` gave it."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(params, nnx.State) or not leaves.nodes_of(Adapter, params):
        return state
    structure = jax.tree.structure(jax.eval_shape(tx.init, params))
    return jax.tree.unflatten(structure, jax.tree.leaves(state))
