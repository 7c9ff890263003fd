"""How each kind of leaf is described in a checkpoint. docs/file_format.md specifies the records."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxquant.formats.format import Format, float_dtype, has_block_scales
from jaxquant.formats.qarray import (
    Layout,
    PermutedQArray,
    QArray,
    RotatedQArray,
    grouped_axes,
    stack_ndim,
)
from jaxquant.formats.rotation import with_fixed_signs, with_uneven_depth
from jaxquant.formats.validate import inconsistency
from jaxquant.io.errors import type_name
from jaxquant.io.unread import Unread

Record = dict[str, Any]
# Adds an array to the file, under the leaf's name and a suffix. Returns the name that it got.
Store = Callable[[np.ndarray, str], str]

_PARTS = ("codes", "scales", "offsets", "block_scales", "centre")
_LATER_OPTIONS = ("rotate", "scale_bits", "scale_block")  # They are left out where they are off.
_SCALARS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "bool": (bool, {"True": True, "False": False}.__getitem__),  # Before int, which it is too.
    "int": (int, int),
    "float": (float, float),
    "complex": (complex, complex),
    "str": (str, str),
}


@dataclasses.dataclass(frozen=True)
class Omitted:
    """Stands for a leaf that is code, which only `like` can supply."""

    name: str | None  # As `setting_name` gave it.


def setting_name(leaf: Any) -> str | None:
    """The name of an enum's member or of a dtype. Another in its place would change the tree."""
    if isinstance(leaf, enum.Enum):
        return str(leaf.name)
    is_scalar_type = isinstance(leaf, type) and isinstance(getattr(leaf, "dtype", 0), np.dtype)
    is_numpy_type = isinstance(leaf, type) and leaf in np.sctypeDict.values()
    is_dtype = isinstance(leaf, np.dtype) or is_scalar_type or is_numpy_type
    return np.dtype(leaf).name if is_dtype else None


def is_code(leaf: Any) -> bool:
    """Other objects are refused, since leaving one out might lose the arrays inside it."""
    is_function = callable(leaf) and hasattr(leaf, "__name__")
    return is_function or isinstance(leaf, functools.partial | np.dtype | enum.Enum)


def is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex | str) and not is_code(leaf)


def describe_leaf(leaf: Any, store: Store) -> Record:
    if isinstance(leaf, QArray):
        return _describe_quantized(leaf, store)
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        impl = jax.random.key_impl(leaf)
        if not isinstance(impl, str):
            raise ValueError("a key of a custom PRNG cannot be saved; save its `key_data`.")
        tensor = store(on_host(jax.random.key_data(leaf)), "")
        return {"type": "key", "impl": impl, "tensor": tensor}
    if isinstance(leaf, jax.Array | np.ndarray | np.generic) and not isinstance(leaf, str):
        return _describe_array(leaf, store)
    if is_code(leaf):
        return _describe_code(leaf)
    for name, (kind, _) in _SCALARS.items():
        if isinstance(leaf, kind):
            return {"type": name, "value": str(kind(leaf))}
    raise ValueError(
        f"a {type(leaf).__name__} cannot be saved. Use arrays, QArrays, numbers and strings, in "
        "containers that are registered as pytrees."
    )


def _describe_code(leaf: Any) -> Record:
    held = jax.tree.leaves((leaf.args, leaf.keywords)) if type(leaf) is functools.partial else ()
    if any(isinstance(a, jax.Array | np.ndarray) for a in held):
        raise ValueError(
            "the arrays in a `functools.partial` would be lost. Use `jax.tree_util.Partial`."
        )
    return {"type": "omitted"} | ({"name": name} if (name := setting_name(leaf)) else {})


def parse_leaf(record: Record, take: Callable[[str], Unread]) -> Any:
    """The leaf with its tensors checked but unread."""
    match record["type"]:
        case "quantized":
            return _parse_quantized(record, take)
        case "array":
            return _parse_array(record, take(record["tensor"]))
        case "key":
            data, impl = take(record["tensor"]), record["impl"]
            wrap = functools.partial(jax.random.wrap_key_data, impl=impl)
            key = jax.eval_shape(wrap, jax.ShapeDtypeStruct(data.shape, data.dtype))
            return Unread(key.shape, key.dtype, data.nbytes, lambda: wrap(data.load()))
        case "omitted":
            return Omitted(record.get("name"))
        case name if name in _SCALARS:
            return _SCALARS[name][1](record["value"])
    raise ValueError(f"the type {record['type']!r} is unknown.")


def on_host(a: Any) -> np.ndarray:
    if not isinstance(a, jax.Array | np.ndarray | np.generic) or isinstance(a, jax.core.Tracer):
        raise ValueError(f"a {type(a).__name__} has no values; save real arrays, outside `jit`.")
    if isinstance(a, jax.Array):
        if a.is_deleted():
            raise ValueError("the array has been deleted or donated.")
        if not (a.is_fully_addressable or a.is_fully_replicated):
            raise ValueError("the array spans several hosts; gather it first, or use Orbax.")
    return np.asarray(a, a.dtype.newbyteorder("="), order="C")


def _stored_type(shape: tuple[int, ...], dtype: np.dtype) -> jax.ShapeDtypeStruct:
    """The tensor that holds such an array, in a type that every safetensors reader has."""
    if dtype.name in ("complex64", "complex128"):
        return jax.ShapeDtypeStruct((*shape, 2), np.finfo(dtype).dtype)
    is_real = any(jnp.issubdtype(dtype, kind) for kind in (bool, jnp.integer, jnp.floating))
    if not is_real or dtype.kind == "m" or dtype.itemsize > 8:
        raise ValueError(f"arrays of dtype {dtype} are not supported.")
    is_narrow = dtype.itemsize == 1 and dtype.name not in ("bool", "int8")
    return jax.ShapeDtypeStruct(shape, np.uint8 if is_narrow else dtype)


def _describe_array(leaf: Any, store: Store) -> Record:
    a = on_host(leaf)
    stored = _stored_type(a.shape, a.dtype)
    tensor = store(a.reshape(-1).view(stored.dtype).reshape(stored.shape), "")
    record = {"type": "array", "dtype": a.dtype.name, "shape": a.shape, "tensor": tensor}
    is_weak = not a.ndim and getattr(leaf, "weak_type", False)
    return record | {"weak": True} if is_weak else record


def _parse_array(record: Record, tensor: Unread) -> Unread:
    shape, dtype = tuple(record["shape"]), jnp.dtype(str(record["dtype"]))
    wanted = _stored_type(shape, dtype)
    if (tensor.shape, tensor.dtype) != (wanted.shape, wanted.dtype):
        raise ValueError(
            f"the metadata says {dtype}{list(shape)}, but the tensor is {type_name(tensor)}."
        )
    array = tensor.view(tensor.shape[: len(shape)], dtype)
    if record.get("weak") and not shape and dtype == jax.dtypes.canonicalize_dtype(dtype):
        # JAX types a Python number weakly. Made strong, it would promote differently.
        return dataclasses.replace(array, source=lambda: array.read().item())
    return array


def describe_format(fmt: Format) -> Record:
    """Every option is written out, so that a change of a default cannot change its meaning."""
    return {
        "element": fmt.element,
        "group_size": fmt.group_size,
        "offset": fmt.offset,
        "scale_dtype": fmt.scale_dtype.name,
        "double_quant": fmt.double_quant,
    } | {name: value for name in _LATER_OPTIONS if (value := getattr(fmt, name))}


def parse_format(record: Record) -> Format:
    given = {name: record[name] for name in ("group_size", "offset", "scale_dtype", "double_quant")}
    later = {name: record[name] for name in _LATER_OPTIONS if name in record}
    return Format(record["element"], **given, **later)


def _describe_quantized(q: QArray, store: Store) -> Record:
    q = jax.tree.map(on_host, q)
    _check_parts(q)  # Or the file would replace a good one, and then fail to load.
    parts = {name: getattr(q, name, None) for name in (*_PARTS, "input_scales", "order")}
    return {
        "type": "quantized",
        "dtype": q.dtype.name,
        "shape": q.shape,
        "axis": grouped_axes(q),
        "batch_dims": stack_ndim(q),
        "format": describe_format(q.format),
        "tensors": {name: store(a, f"/{name}") for name, a in parts.items() if a is not None},
    }


def _parse_quantized(record: Record, take: Callable[[str], Unread]) -> QArray:
    shape, axes, stack = tuple(record["shape"]), record["axis"], record["batch_dims"]
    if (
        not all(type(n) is int and n >= 0 for n in (*shape, *axes, stack))
        or len(set(axes) & set(range(len(shape)))) != len(axes)
        or stack > len(shape) - len(axes)
        or (shape and not axes)
    ):
        raise ValueError(f"axis={axes} and batch_dims={stack} do not fit the shape {list(shape)}.")
    layout = Layout.of(shape, axes, stack)
    fmt = parse_format(record["format"])
    parts: dict[str, Any] = dict.fromkeys(_PARTS)
    parts |= {name: take(tensor) for name, tensor in record["tensors"].items()}
    parts |= {"format": fmt, "dtype": float_dtype("dtype", record["dtype"]), "layout": layout}
    if fmt.rotate and "input_scales" not in parts:
        q = with_fixed_signs(RotatedQArray(**parts, input_scales=None))
    elif fmt.rotate:
        q = with_uneven_depth(RotatedQArray(**parts))
    else:
        q = (PermutedQArray if "order" in parts else QArray)(**parts)
    _check_parts(q)
    if q.shape != shape:
        raise ValueError(f"the metadata says {list(shape)}, but the codes hold {list(q.shape)}.")
    return q


def _check_parts(q: QArray) -> None:
    fmt = q.format
    used = (True, True, fmt.offset, has_block_scales(fmt), fmt.double_quant)
    wanted = [name for name, is_used in zip(_PARTS, used, strict=True) if is_used]
    found = [name for name in _PARTS if getattr(q, name) is not None]
    if problem := (inconsistency(q) if found == wanted else f"it needs {wanted}, and has {found}"):
        raise ValueError(f"the tensors do not fit {fmt}: {problem}.")
