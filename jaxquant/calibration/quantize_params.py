"""`quantize_params`: quantizes the weights that a function multiplies by."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import jax

from jaxquant.calibration.batches import read_batches
from jaxquant.calibration.matrices import WeightLeaf, release_pages
from jaxquant.calibration.pipeline import Calibration
from jaxquant.calibration.progress import weights_bar
from jaxquant.calibration.weights import FloatModel, check_finite
from jaxquant.formats.format import Format, as_format
from jaxquant.formats.qarray import QArray
from jaxquant.formats.sharding import keep_sharding
from jaxquant.formats.trees import PyTree
from jaxquant.rounding.encode import Method
from jaxquant.rounding.quantize import UNCALIBRATED_METHODS, check_method, quantize_unplaced
from jaxquant.rounding.scales import check_scales_fit

FormatChoice = Format | str | Callable[[str, Any], Format | str | None]


def quantize_params(
    fn: Callable[..., Any],
    params: PyTree,
    *args: Any,
    format: FormatChoice,
    method: Literal["absmax", "search", "gptq"] = "absmax",
    calibration: Iterable[tuple[Any, ...]] | None = None,
    embeddings: bool = False,
) -> PyTree:
    """Returns `params` with each weight of `fn(params, *args)` replaced by a `QArray`.

    A weight is a float leaf of two or more axes that reaches a matrix product or a convolution.
    It is quantized along the axes that are contracted there. `fn` is run only on `calibration`.
    Each leaf keeps its sharding, in the way that `shardings` maps it. A model's own LoRA factors
    stay in float, and one array in several places stays tied. A weight that holds NaN or infinity
    is refused.

    Args:
      fn: any JAX function. Bind its keyword arguments with `functools.partial`.
      params: any pytree. It is not changed, and leaves that are not weights are kept as they are.
      *args: example arguments. Only their shapes and dtypes matter.
      format: a `Format`, a name, or a function `(path, leaf)` that gives either for each weight,
        or None to leave it in float. A path is a string such as `"layers/0/attn/q"`.
      method: `"absmax"` or `"search"`, as in `quantize`; or `"gptq"`, the most accurate, which also
        has the weights of each channel make up for one another's rounding.
      calibration: real inputs, each a tuple like `args`. `"gptq"` needs them, and `"search"` uses
        them to favour the weights whose inputs are large. Padding that `fn` masks is ignored.
      embeddings: also count as a weight each table that `fn` only looks rows up in, such as an
        embedding that is not tied to the output layer.

    Example:
      >>> apply = lambda params, ids: params["table"][ids] @ params["head"]
      >>> params = {"table": jnp.ones((100, 64)), "head": jnp.ones((64, 100))}
      >>> qparams = jq.quantize_params(apply, params, jnp.arange(3), format="int8", embeddings=True)
      >>> qparams["table"].axis, qparams["head"].axis
      (1, 0)
    """
    model = FloatModel.of(fn, params)
    check_method(method, (*UNCALIBRATED_METHODS, "gptq"))
    batches = []
    if calibration is not None or method == "gptq":
        if method == "absmax":
            raise ValueError("method='absmax' has no use for calibration; use 'search' or 'gptq'.")
        batches = read_batches(calibration, params, f"method={method!r}", len(args))
    choose = format if callable(format) else _always(as_format(format))

    traced, products, tables = model.discover(args)
    paths, arrays = model.paths, model.arrays
    uses = dict(sorted((products | tables).items())) if embeddings else products
    if not uses:
        warnings.warn(
            "Nothing was quantized: no leaf of `params` reaches a matrix product in `fn`. Check "
            "that `fn` takes its weights from its first argument.",
            stacklevel=2,
        )
    formats = {i: _checked_format(choose(paths[i], arrays[i]), paths[i]) for i in uses}
    leaves = model.leaves(products | tables, formats)
    chosen = {leaf: fmt for leaf in leaves if (fmt := formats.get(leaf.places[0]))}
    if uses and not chosen:
        warnings.warn(
            "Nothing was quantized: `format` returned None for every weight. Their paths begin "
            f"{[paths[i] for i in uses][:5]}.",
            stacklevel=2,
        )

    for leaf in chosen:
        check_finite(leaf, "have `format` return None for it")
    if not batches or not chosen:
        return model.with_leaves(
            _without_data(chosen, "absmax" if method == "absmax" else "search")
        )

    with Calibration(model, traced, leaves, batches, uses_gptq=method == "gptq") as calibrated:
        calibrated.measure(list(chosen))
        for leaf in chosen:
            if not calibrated.was_used(leaf):
                warnings.warn(
                    f"Calibration saw no inputs of {leaf.path!r}, so it is rounded by "
                    "method='search' alone. No batch used it on the way to the output.",
                    stacklevel=2,
                )
        calibrated.round({leaf.path: fmt for leaf, fmt in chosen.items()})
        return calibrated.params()


def _without_data(chosen: Mapping[WeightLeaf, Format], method: Method) -> dict[WeightLeaf, QArray]:
    """It works on tracers too."""
    quantized, total = {}, sum(leaf.values.size for leaf in chosen)
    with weights_bar(total) as progress:
        for leaf, fmt in chosen.items():
            name, w = repr(leaf.path), leaf.values
            q = quantize_unplaced(w, fmt, *leaf.use, method)
            check_scales_fit(name, w, q)
            # Waiting has one leaf's temporaries exist at a time.
            quantized[leaf] = jax.block_until_ready(keep_sharding(name, q, w, stacklevel=3))
            release_pages(w)
            progress.update(q.size)
    return quantized


def _always(fmt: Format) -> Callable[[str, Any], Format]:
    return lambda path, leaf: fmt


def _checked_format(choice: Any, path: str) -> Format | None:
    try:
        return None if choice is None else as_format(choice)
    except (TypeError, ValueError) as error:
        raise type(error)(f"For the leaf {path!r}, {error}") from None
