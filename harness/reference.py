"""The stored format and the products in float64 NumPy, written from docs/formats.md."""

import math

import jax
import ml_dtypes
import numpy as np

from jaxquant import Format

# fmt: off
NF4 = np.array([
    -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1,
])
# fmt: on
E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
BNB_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
TABLES = {"nf4": NF4, "fp4_e2m1": E2M1, "mxfp4": E2M1, "nvfp4": E2M1, "fp4_bnb": BNB_FP4}
FLOAT8 = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}
# The coarse and the fine table of each trellis.
TRELLISES = {
    "trellis2": ([1, 3, 5, 8, 10, 13, 15, 18, 21, 24, 27, 31, 36, 41, 49, 63], [0]),
    "trellis3": (
        [0, 2, 4, 6, 8, 10, 12, 14, 16, 19, 22, 25, 29, 34, 40, 51],
        [0, 1, 0, 2, 0, 4, 0, 12],
    ),
    "trellis4": (
        [-1, 1, 3, 5, 7, 9, 10, 13, 14, 17, 19, 22, 26, 30, 36, 44],
        [0, 1, 1, 2, 0, 1, 2, 3, 0, 1, 3, 5, 0, 3, 9, 18],
    ),
    "trellis5": (
        [-1, 0, 2, 3, 5, 7, 9, 11, 13, 15, 17, 20, 23, 27, 32, 37],
        [0, 1, 1, 1, 2, 2, 3, 3, 0, 1, 3, 6, 8, 12, 16, 24],
    ),
}
# Lopsided, out of order, with no zero, and beyond float16.
ODD_TABLE = tuple(
    1e3 * v for v in (9, -97, -71, -53, -38, -25, -14, -4, 3, 17, 26, 36, 47, 59, 72, 86)
)
TREE = np.array(
    sorted(
        [0, 1]
        + [
            sign * 10 ** (e - 6) * (0.1 + 0.9 * (j + 0.5) / 2**e)
            for e in range(7)
            for j in range(2**e)
            for sign in (-1, 1)
        ]
    )
)

# Between them, these take every path through the decoders.
FORMATS = [
    Format("int4"),
    Format("int4", group_size=128, offset="int", scale_dtype="bfloat16"),
    Format("int4", group_size=32, offset="float", scale_dtype="float16"),
    Format("int4", group_size=96, offset="int", double_quant=7),
    Format("int4", group_size="tensor"),
    Format("int4", double_quant=True),
    Format("nf4"),
    Format("nf4", double_quant=256),
    Format("nf4", group_size="channel", scale_dtype="bfloat16", double_quant=True),
    Format("int8", group_size="channel"),
    Format("int8", group_size=64, offset="float", double_quant=True),
    Format("int8", group_size="tensor", offset="int"),
]

# Scales and offsets that are small integers: GGUF's Q4_K, IQ4_XS and Q2_K, and stranger ones.
BLOCK_FORMATS = [
    Format("int4", group_size=32, offset="float", scale_dtype="float16", scale_bits=6),
    Format(ODD_TABLE, group_size=32, scale_dtype="bfloat16", scale_bits=6),
    Format("int2", group_size=16, offset="float", scale_dtype="float16", scale_bits=4),
    Format("int6", group_size=16, scale_bits=8),
    Format("int8", group_size=64, offset="float", scale_bits=7, scale_block=16),
    Format("int3", group_size=32, scale_bits=5, scale_block=24, rotate=True),
]

# These run on NF4's kernels.
TABLE_FORMATS = [
    Format("mxfp4"),
    Format("fp4_bnb", group_size=32, scale_dtype="float8_e4m3fn"),
    Format(ODD_TABLE),
]
# Every other element, and each way to store a scale.
OTHER_FORMATS = [
    Format("int2", group_size=32, offset="int"),
    Format("int3", scale_dtype="float8_e4m3fn"),
    Format("int5", group_size=32, offset="float", scale_dtype="float16"),
    Format("int6", group_size=16, double_quant=True),
    Format("int7", group_size="tensor", scale_dtype="float8_e8m0fnu"),
    Format("fp4_e2m1", group_size=48, double_quant=8),
    Format("fp8_e4m3"),
    Format("fp8_e5m2", group_size=64, scale_dtype="bfloat16"),
    Format("mxfp8"),
    Format("nvfp4"),
]

TRELLIS_FORMATS = [
    Format("trellis2"),
    Format("trellis3", group_size="channel"),
    Format("trellis4", group_size=64, double_quant=True),
    Format("trellis5", group_size=96, scale_dtype="float32"),
]

ACTIVATIONS = {
    None: lambda x: x,
    jax.nn.gelu: lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    jax.nn.relu: lambda x: np.maximum(x, 0),
    jax.nn.sigmoid: lambda x: (1 + np.tanh(x / 2)) / 2,
    jax.nn.silu: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    jax.numpy.tanh: np.tanh,
}


def f64(a):
    return np.asarray(a).astype(np.float64)


def group_of(q, depth):
    size = q.format.group_size
    return np.arange(depth) // size if isinstance(size, int) else np.zeros(depth, int)


def _from_integers(q, packed, which):
    fmt, floats = q.format, 2 if q.format.offset else 1
    groups = np.arange(max(1, -(-_grouped(q)[1] // fmt.group_size)))
    bits = np.unpackbits(np.asarray(packed), axis=-1, bitorder="little").astype(int)
    codes = sum(bits[..., groups * fmt.scale_bits + b] << b for b in range(fmt.scale_bits))
    counts = codes if fmt.offset else codes - 2 ** (fmt.scale_bits - 1)
    return counts * f64(q.block_scales)[..., groups // fmt.scale_block * floats + which]


def offsets_of(q):
    return _from_integers(q, q.offsets, 1) if q.format.scale_bits else f64(q.offsets)


def scales_of(q):
    if q.format.scale_bits:
        return _from_integers(q, q.scales, 0)
    if q.format.scale_dtype.itemsize == 1:
        scales = f64(np.asarray(q.scales).view(q.format.scale_dtype))
        if q.block_scales is None:
            return np.where(np.asarray(q.scales) == 0, 0, scales)
        return (scales.T * f64(q.block_scales)[..., 0].T).T
    if not q.format.double_quant:
        return f64(q.scales)
    stack = q.centre.shape[:-1]
    codes = np.asarray(q.scales).reshape(*stack, math.prod(q.scales.shape[len(stack) :]))
    blocks = np.arange(codes.shape[-1]) // q.format.double_quant
    return (TREE[codes] * f64(q.block_scales)[..., blocks] + f64(q.centre)).reshape(q.scales.shape)


def _grouped(q):
    axes = np.atleast_1d(q.axis).astype(int).tolist()
    return axes, math.prod(q.shape[a] for a in axes)


def _to_shape(rows, q):
    axes, _ = _grouped(q)
    values = rows.reshape((*rows.shape[:-1], *(q.shape[a] for a in axes)))
    return np.moveaxis(values, range(-len(axes), 0), axes)


def scale_per_weight(q):
    depth = _grouped(q)[1]
    scales = scales_of(q)[..., group_of(q, depth)]
    return _to_shape(np.broadcast_to(scales, (*q.codes.shape[:-1], depth)), q)


def table_of(fmt):
    return np.array(fmt.element) if isinstance(fmt.element, tuple) else TABLES.get(fmt.element)


def bits_of(fmt):
    return 4 if table_of(fmt) is not None else 8 if fmt.element in FLOAT8 else int(fmt.element[-1])


def values_of(fmt):
    """What each level stands for, with no scale or offset."""
    if fmt.element in FLOAT8:
        return f64(np.arange(256, dtype=np.uint8).view(FLOAT8[fmt.element]))
    table, count = table_of(fmt), 2 ** bits_of(fmt)
    return np.arange(count) - count / 2 if table is None else table


def levels_of(q):
    codes, bits, k = np.asarray(q.codes).astype(int), bits_of(q.format), np.arange(_grouped(q)[1])
    if bits == 8:
        return codes[..., k] + 128 * (q.format.element == "int8")
    if bits == 4 and q.format.element not in TRELLISES:
        return codes[..., k // 32 * 8 + k % 8] >> 4 * (k % 32 // 8) & 15
    return sum((codes[..., k // 32 * bits + b] >> k % 32 & 1) << b for b in range(bits))


def trellis_dithers(levels):
    """Each depends only on the levels before it."""
    dithers = np.zeros_like(levels)
    for start in range(0, levels.shape[-1], 32):
        own = levels[..., start : start + 32]
        places = np.arange(own.shape[-1])
        recent = levels[..., start - 16 : start] if start % 256 else own[..., :0]
        a = ((recent & 1) << np.arange(recent.shape[-1])).sum(-1, keepdims=True)
        p = ((own & 1) << places).sum(-1, keepdims=True)
        for b, multiplier in enumerate([0xC274, 0x6F24, 0xA252]):
            hashed = p * multiplier + a * multiplier // 2**16
            dithers[..., start : start + 32] += (hashed >> places & 1) << b
    return dithers ^ 4


def trellis_values(levels, element):
    (coarse, fine), bits = map(np.array, TRELLISES[element]), int(element[-1])
    signed = 8 * levels + trellis_dithers(levels) - 2 ** (bits + 2)
    i, last = np.divmod(np.where(signed < 0, -1 - signed, signed), 2 ** (bits - 2))
    edges = {2: [], 3: [8, 14, 15], 4: [8, 14, 15], 5: [15]}[bits]
    magnitudes = coarse[i] + fine[last + 2 ** (bits - 2) * np.digitize(i, edges)]
    return np.where(signed < 0, -1 - magnitudes, magnitudes)


def rotation_of(depth):
    """`H`, as one matrix."""
    sizes = [64] * (depth // 64) + [n for n in (32, 16, 8, 4, 2, 1) if depth & n]
    matrix, start = np.zeros((depth, depth)), 0
    for size in sizes:
        signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
        matrix[start : start + size, start : start + size] = np.array(signs) / math.sqrt(size)
        start += size
    return matrix


def input_scales_of(q, depth):
    if q.input_scales is None:
        return np.array([-1.0 if 0x9E3779B97F4A7C15 >> k % 64 & 1 else 1.0 for k in range(depth)])
    return f64(q.input_scales)[..., :depth]


def decode(q, table=None):
    rows = _stored_rows(q, table)
    if q.format.rotate:
        depth = rows.shape[-1]
        rows = rows @ rotation_of(depth) * input_scales_of(q, depth)
    if hasattr(q, "order"):
        stored, rows = rows, np.empty_like(rows)
        np.put_along_axis(rows, np.broadcast_to(q.order, rows.shape), stored, axis=-1)
    return _to_shape(rows, q)


def _stored_rows(q, table):
    fmt, levels, group = q.format, levels_of(q), group_of(q, _grouped(q)[1])
    scales = scales_of(q)[..., group]
    if fmt.element in TRELLISES:
        return trellis_values(levels, fmt.element) * scales
    if not fmt.offset:
        return (values_of(fmt) if table is None else table)[levels] * scales
    if fmt.offset == "float":
        return levels * scales + offsets_of(q)[..., group]
    return (levels - offsets_of(q)[..., group]) * scales


def _in_one_byte(span):
    span = span.astype(np.float32)  # The codes are defined in float32.
    scale = np.abs(span).max(1, keepdims=True) * np.float32(1 / 127)
    return np.round(span * (np.float32(1 + 2**-18) / np.where(scale, scale, 1))) * f64(scale)


def int8_product(x, q, backend="native", swamped_share=3 / 8):
    """`x[M, K] @ q[K, N]` under int8 compute, as docs/products.md describes it."""
    if q.format.rotate:
        x = f64(x) * input_scales_of(q, x.shape[-1]) @ rotation_of(x.shape[-1])
    x, depth = np.asarray(x).astype(np.float32), x.shape[-1]
    groups, is_accelerator = group_of(q, depth), backend.startswith("pallas")
    if not is_accelerator:
        groups = np.arange(depth) // (math.gcd(q.format.group_size, 128) if groups.any() else 128)
    rounded = np.zeros(x.shape)
    for group in np.unique(groups):
        span = x[:, groups == group]
        first, sizes = _in_one_byte(span), np.abs(span)
        swamped = ((sizes > 0) & (sizes < sizes.max(1, keepdims=True) / 64)).sum(1)
        takes_two = is_accelerator | (swamped > swamped_share * np.count_nonzero(span, 1))
        rounded[:, groups == group] = first + takes_two[:, None] * _in_one_byte(span - first)
    table = table_of(q.format)
    # E2M1 and ODD_TABLE are whole multiples of one step already.
    if q.format.element in ("nf4", "fp4_bnb"):
        table = np.round(table * 127) / 127
    return rounded @ _to_shape(_stored_rows(q, table), q)


def tolerance(backend, dtype, compute=None):
    """For `assert_close` on a float32 result. Accelerators may round weights to `x`'s dtype."""
    if compute and jax.default_backend() != "cpu":
        return (
            5e-3  # An accelerator's division is not exact, so a near tie may round the other way.
        )
    if compute or not backend.startswith("pallas"):
        return 1e-5
    return 6e-3 if np.dtype(dtype).name == "bfloat16" else 1e-3


def relative_error(got, want):
    return np.linalg.norm((f64(got) - f64(want)).ravel()) / np.linalg.norm(f64(want).ravel())


def assert_close(got, want, tolerance=1e-5):
    """Every element is within `tolerance` of the largest expected magnitude."""
    assert np.shape(got) == np.shape(want)
    assert np.isfinite(f64(want)).all()
    largest = np.abs(f64(want)).max(initial=0)
    np.testing.assert_allclose(f64(got), f64(want), rtol=0, atol=tolerance * largest)
