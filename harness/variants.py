"""The products that between them take every path through the GPU kernel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from harness import reference
from jaxquant import Format

INT4 = Format("int4", group_size=128)
NF4 = Format("nf4", double_quant=True)
INT8 = Format("int8", group_size="channel")


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    format: Format | None  # None for a weight of `dtype`.
    rows: int
    dtype: str = "bfloat16"
    compute: Literal["int8"] | None = None
    op: Literal["matmul", "transposed", "dense", "brgemm"] = "matmul"
    depth: int = 4096
    channels: int = 8192
    activation: Callable = jax.nn.gelu  # Of `dense`.
    budget: float | None = None  # The most SASS instructions a weight in the main loop.
    launches: int | None = None  # The most kernels that a call may start.

    def float_shapes(self) -> list[tuple[int, ...]]:
        """Of the operands, before the second is quantized."""
        inner = self.channels if self.op == "transposed" else self.depth
        shapes = [(self.rows, inner), (self.depth, self.channels)]
        if self.op == "brgemm":
            return [(3, *shape) for shape in shapes]
        return shapes + [(self.channels,)] * (self.op == "dense")

    def operands(self, x: jax.Array, w: jax.Array, *bias: jax.Array) -> tuple[Any, ...]:
        """From float32 arrays of `float_shapes`."""

        def cast(a: jax.Array) -> jax.Array:
            return jnp.asarray(25 * a if self.dtype == "int8" else a).astype(self.dtype)

        return cast(x), jq.quantize(w, self.format) if self.format else cast(w), *map(cast, bias)

    def random_operands(self) -> tuple[Any, ...]:
        rng = np.random.default_rng(0)
        x, w, *bias = (rng.standard_normal(shape, np.float32) for shape in self.float_shapes())
        return self.operands(x, w if self.dtype == "int8" else w / x.shape[-1] ** 0.5, *bias)

    def shrunk(self) -> "Variant":
        """Small enough for a CPU to model, with more steps than stages, and ragged edges."""
        depth, channels = (136, 520) if self.op == "transposed" else (1096, 136)
        depth = 200 if self.op == "dense" else depth  # A split would leave the epilogue to XLA.
        sizes = min(self.rows, 70), min(self.depth, depth), min(self.channels, channels)
        return dataclasses.replace(self, rows=sizes[0], depth=sizes[1], channels=sizes[2])

    def error(self, result: jax.Array, x: Any, w: Any, *bias: Any) -> float:
        """The largest error against float64 NumPy, in units of what rounding may cause."""
        rows = np.unique(np.linspace(0, self.rows - 1, 200).astype(int))
        x, values = (
            reference.f64(x)[..., rows, :],
            (reference.decode if self.format else reference.f64)(w),
        )
        if self.compute:
            want = reference.int8_product(x, w, "pallas_gpu")
        else:
            want = x @ (values.T if self.op == "transposed" else values)
        want = want.sum(0) if self.op == "brgemm" else want
        if self.op == "dense":
            want = reference.ACTIVATIONS[self.activation](want + reference.f64(bias[0]))
        allowed = {"int8": 1e-12, "bfloat16": 1e-2}.get(self.dtype, 2e-3) * np.abs(want).max()
        return float(np.abs(reference.f64(result)[rows] - want).max() / allowed)

    def types(self) -> tuple[Any, ...]:
        floats = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in self.float_shapes())
        return jax.eval_shape(self.operands, *floats)

    def __call__(self, x: Any, w: Any, *bias: Any, backend: str = "pallas_gpu") -> jax.Array:
        if self.op == "brgemm":
            return jq.brgemm(x, w, backend=backend)
        activation = self.activation if self.op == "dense" else None
        layer = functools.partial(jq.dense, compute=self.compute, backend=backend)
        return layer(x, w, *bias, activation=activation, transpose_w=self.op == "transposed")


def _int4(group: Any, **options: Any) -> Format:
    return Format("int4", group_size=group, **options)


_INT4_ZERO = _int4(32, offset="int")
_INT5_OFFSET = Format("int5", group_size=32, offset="float")
_INT8_ZERO = Format("int8", group_size=64, offset="int")
_TABLE = Format(reference.ODD_TABLE, scale_dtype="float8_e4m3fn")
_TRELLIS3 = Format("trellis3", group_size="channel")
_RAGGED: dict[str, Any] = {"depth": 1100, "channels": 331}

VARIANTS = {
    variant.name: variant
    for variant in [
        Variant("int4-1", INT4, 1, budget=3.5, launches=2),
        Variant("int4-16", INT4, 16, budget=3.5, launches=2),
        Variant("int4-64", INT4, 64),
        Variant("int4-2048", INT4, 2048, launches=1),
        Variant("int4-g64-f16-8", _int4(64), 8, "float16", budget=3.5),
        Variant("int4-g32-zero-32", _int4(32, offset="int", scale_dtype="bfloat16"), 32),
        Variant("int4-g32-offset-f32-300", _int4(32, offset="float"), 300, "float32"),
        Variant("int4-channel-zero-ragged", _int4("channel", offset="int"), 13, **_RAGGED),
        Variant("nf4-1", NF4, 1, budget=5.5, launches=2),
        Variant("nf4-f16-16", NF4, 16, "float16", budget=5.5),
        Variant("nf4-2048", NF4, 2048),
        Variant("mxfp4-16", Format("mxfp4"), 16),
        Variant("table-fp8-scales-f16-70", _TABLE, 70, "float16"),
        Variant("q4_k-1", reference.BLOCK_FORMATS[0], 1),
        Variant("table-integer-scales-int8-70", reference.BLOCK_FORMATS[1], 70, compute="int8"),
        Variant("int3-1", Format("int3", double_quant=256), 1),
        Variant("int5-g32-offset-f16-ragged", _INT5_OFFSET, 70, "float16", **_RAGGED),
        Variant("int6-int8-16", Format("int6"), 16, compute="int8"),
        Variant("int6-transposed-2048", Format("int6"), 2048, op="transposed"),
        Variant("int2-zero-channel-8", Format("int2", group_size="channel", offset="int"), 8),
        Variant("trellis2-1", Format("trellis2"), 1),
        Variant("trellis3-int8-ragged", _TRELLIS3, 70, compute="int8", **_RAGGED),
        Variant("trellis4-f16-16", reference.TRELLIS_FORMATS[2], 16, "float16"),
        Variant("trellis5-transposed-2048", Format("trellis5"), 2048, op="transposed"),
        Variant("fp8-1", Format("fp8_e4m3"), 1),
        Variant("mxfp8-f16-2048", Format("mxfp8"), 2048, "float16"),
        Variant("fp8-e5m2-16", Format("fp8_e5m2"), 16),
        Variant("int4-rotated-1", _int4(128, rotate=True), 1, launches=4),
        Variant("int4-small-1", INT4, 1, depth=576, channels=1536),
        Variant("int8-1", INT8, 1),
        Variant("int8-g64-zero-f16-2048", _INT8_ZERO, 2048, "float16"),
        Variant("int8-int8-1", INT8, 1, compute="int8"),
        Variant("int8-int8-2048", INT8, 2048, compute="int8"),
        Variant("int4-int8-2048", INT4, 2048, compute="int8"),
        Variant("int4-g32-zero-int8-ragged", _INT4_ZERO, 70, compute="int8", **_RAGGED),
        Variant("nf4-int8-f32-16", NF4, 16, "float32", compute="int8"),
        Variant("int4-transposed-1", INT4, 1, op="transposed"),
        Variant("nf4-transposed-2048", NF4, 2048, op="transposed"),
        Variant("int8-transposed-f16-ragged", INT8, 70, "float16", op="transposed", **_RAGGED),
        Variant("int4-silu-2048", INT4, 2048, op="dense", activation=jax.nn.silu),
        Variant("f16-gelu-1", None, 1, "float16", op="dense"),
        Variant("f16-gelu-2048", None, 2048, "float16", op="dense"),
        Variant("f16-tanh-ragged", None, 50, "float16", op="dense", activation=jnp.tanh, **_RAGGED),
        Variant("bf16-relu-64", None, 64, op="dense", activation=jax.nn.relu, depth=200),
        Variant("bf16-sigmoid-8", None, 8, op="dense", activation=jax.nn.sigmoid, depth=128),
        Variant("f16-transposed-2048", None, 2048, "float16", op="transposed"),
        Variant("brgemm-bf16", None, 200, op="brgemm", depth=200, channels=520),
        Variant("brgemm-int8", None, 200, "int8", op="brgemm", depth=200, channels=520),
    ]
}  # fmt: skip
