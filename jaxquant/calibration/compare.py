"""`compare`: what quantization changed in a function's outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxquant.calibration.batches import copied, is_abstract
from jaxquant.calibration.comparison import Comparison
from jaxquant.calibration.differences import Batch, Differences
from jaxquant.calibration.distances import Distance, check_kind
from jaxquant.calibration.programs import jit_arrays
from jaxquant.calibration.progress import progress_bar
from jaxquant.calibration.weight_costs import WeightCosts
from jaxquant.formats.dequantize import dequantize
from jaxquant.formats.format import is_integer
from jaxquant.formats.trees import PyTree
from jaxquant.kernels.interface import Compute
from jaxquant.transform.quantized import quantized
from jaxquant.transform.tracing import is_quantized, split_arrays

# It is known by its name, which `jax.jit` keeps, since `llm` builds on this package.
_LANGUAGE_MODEL = ("jaxquant.llm.model", "Model.logits")


def compare(
    fn: Callable[..., Any],
    params: PyTree,
    qparams: PyTree,
    batches: Iterable[tuple[Any, ...]],
    *,
    distance: Distance = "mse",
    mask: Callable[..., ArrayLike] | None = None,
    next_token: bool = False,
    costliest: int = 0,
    compute: Compute = None,
    backend: str = "auto",
    state_argnums: int | Sequence[int] = (),
) -> Comparison:
    """Runs `fn` with `params` and with `qparams`, and says how its outputs differ.

    Print the result for a table. Its attributes are `distance`; `agreement`, the share of positions
    with the same top choice; `perplexity` and `float_perplexity`, for a language model; `worst`,
    with a `batch` and an `index`; and `costliest`. A position is one vector along an output's last
    axis, and all count equally, whatever their batch.

    Args:
      fn: any JAX function of the parameters and more arguments. It may return any pytree.
      params: the float parameters.
      qparams: the quantized ones, with or without adapters.
      batches: real inputs, each a tuple of `fn`'s arguments after the parameters. Their shapes may
        differ. Use others than those that calibrated the model.
      distance: `"mse"` for the relative error, which is the norm of the change over that of the
        output; `"kl"` for the mean KL divergence in nats, if `fn` returns logits; or a function of
        the float model's output and the quantized model's, which returns a mean over the batch.
      mask: a function of a batch's arguments, which returns false for each position of padding.
      next_token: says that `fn(params, tokens, ...)` returns the logits of the token after each, so
        that it has a perplexity. A model from `llm.load` does not need it.
      costliest: how many weights to name, of those that cause the largest distance alone.
      compute: as in `quantized`. It does not apply to the float model.
      backend: as in `quantized`.
      state_argnums: as in `quantized`. The float model gets the state in floats.

    Example:
      >>> apply = lambda params, x: jnp.tanh(x @ params["up"]) @ params["down"]
      >>> up, down, x = jax.random.normal(jax.random.key(0), (3, 64, 64)) / 8
      >>> params = {"up": up, "down": down}
      >>> qparams = {"up": jq.quantize(up, "int8"), "down": jq.quantize(down, "int4")}
      >>> result = jq.compare(apply, params, qparams, [(x,)], costliest=1)
      >>> round(result.distance, 1), list(result.costliest)
      (0.1, ['down'])
    """
    on_floats = quantized(fn, backend=backend)
    on_codes = quantized(fn, compute=compute, backend=backend, state_argnums=state_argnums)
    _check_options(distance, mask, costliest)
    params, qparams = _checked_and_placed(params, qparams)
    run_float = jit_arrays(lambda weights, *args: on_floats(weights, *dequantize(args)))
    run_quantized = jit_arrays(lambda weights, *args: dequantize(on_codes(weights, *args)))
    costs = WeightCosts(run_float, params, qparams, distance) if costliest else None

    name = getattr(fn, "__module__", None), getattr(fn, "__qualname__", None)
    differences, kept = Differences(distance, next_token or name == _LANGUAGE_MODEL), []
    for batch in _read(batches, mask):
        differences.add(batch, run_float(params, *batch.args), run_quantized(qparams, *batch.args))
        if costs:
            kept.append(batch._replace(args=copied(batch.args), mask=copy.copy(batch.mask)))
    result = differences.result()
    return (
        dataclasses.replace(result, costliest=costs.costliest(costliest, kept)) if costs else result
    )


def _check_options(distance: Any, mask: Any, costliest: Any) -> None:
    check_kind(distance)
    if mask is not None and not callable(mask):
        raise TypeError(
            "mask must be a function of a batch's arguments, such as `lambda tokens: tokens != 0`, "
            f"not {type(mask).__name__}."
        )
    if not is_integer(costliest) or costliest < 0:
        raise ValueError(f"costliest={costliest!r} is not allowed; use a count, such as 5.")


def _checked_and_placed(params: PyTree, qparams: PyTree) -> tuple[PyTree, PyTree]:
    """NumPy arrays go to the device once, even those that both trees hold, not with each batch."""
    (before, rebuild_before), (after, rebuild_after) = map(split_arrays, (params, qparams))
    if any(map(is_quantized, before)) and not any(map(is_quantized, after)):
        raise TypeError("params holds a QArray and qparams none; pass the float parameters first.")
    leaves = jax.tree.leaves((before, after))
    _check_concrete(leaves)
    on_host = {id(a): a for a in leaves if isinstance(a, np.ndarray)}
    placed = {key: jax.device_put(a) for key, a in on_host.items()}

    def place(array: Any) -> Any:
        is_on_host = any(id(a) in placed for a in jax.tree.leaves(array))
        return jax.tree.map(lambda a: placed.get(id(a), a), array) if is_on_host else array

    return rebuild_before(map(place, before)), rebuild_after(map(place, after))


def _check_concrete(leaves: list[Any]) -> None:
    if is_abstract(leaves):
        raise TypeError("compare needs real values, so it cannot run under `jit`, or on shapes.")


def _read(batches: Any, mask: Callable[..., ArrayLike] | None) -> Iterator[Batch]:
    example = "such as [(tokens,) for tokens in data]"
    if not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable, {example}, not {type(batches).__name__}.")
    args = None
    for number, args in enumerate(progress_bar(batches, desc="Comparing", disable=None)):
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"batches must hold tuples of fn's arguments after params, {example}, but item "
                f"{number} is {type(args).__name__}."
            )
        _check_concrete(jax.tree.leaves(args))
        yield Batch(number, tuple(args), None if mask is None else np.asarray(mask(*args), bool))
    if args is None:
        raise ValueError(
            f"compare got no batches. Pass real inputs, {example}. If batches is a generator, an "
            "earlier call may have used it up."
        )
