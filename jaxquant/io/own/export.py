"""Lets `jax.export` serialize a function that takes or returns QArrays or adapters.

Exported programs hold the names and the JSON here, so those must not change.
"""

import json
from collections.abc import Callable
from typing import Any

import jax.export
import jax.numpy as jnp

from jaxquant.formats.adapter import Adapter
from jaxquant.formats.qarray import Layout, PermutedQArray, QArray, RotatedQArray
from jaxquant.io.own.leaves import describe_format, parse_format
from jaxquant.native import library


def register() -> None:
    library.load_failure()  # A saved program may call the native kernel, which this registers.
    _register(QArray, _describe_qarray, _parse_qarray)
    _register(PermutedQArray, _describe_qarray, _parse_qarray)
    _register(RotatedQArray, _describe_rotated, _parse_rotated)
    _register(Adapter, lambda alpha, axes: [alpha, axes], lambda alpha, axes: (alpha, tuple(axes)))


def _register(kind: type, describe: Callable[..., Any], parse: Callable[..., Any]) -> None:
    """`describe` turns the static fields into a list for JSON, and `parse` turns that back."""
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jaxquant.{kind.__name__}",
        serialize_auxdata=lambda static: json.dumps(describe(*static)).encode(),
        deserialize_auxdata=lambda text: parse(*json.loads(text)),
    )


def _describe_qarray(fmt: Any, dtype: Any, layout: Layout) -> list[Any]:
    sizes = layout.grouped, layout.inner_sizes, layout.channel_ndim, layout.padding
    return [describe_format(fmt), dtype.name, *sizes]


def _parse_qarray(
    fmt: Any, dtype: str, grouped: list[int], inner: list[int], channel_ndim: int, padding: int
) -> tuple[Any, ...]:
    layout = Layout(tuple(grouped), tuple(inner), channel_ndim, padding)
    return parse_format(fmt), jnp.dtype(dtype), layout


def _describe_rotated(fmt: Any, dtype: Any, layout: Layout, uneven_depth: int) -> list[Any]:
    return [_describe_qarray(fmt, dtype, layout), uneven_depth]


def _parse_rotated(qarray: list[Any], uneven_depth: int) -> tuple[Any, ...]:
    return *_parse_qarray(*qarray), uneven_depth
