import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close
from tests.ops.test_sharding import make_mesh
from tests.transform.checks import (
    as_floats,
    assert_runs,
    assert_scale_gradients,
    quantize_and_check,
)

NHWC = ("NHWC", "HWIO", "NHWC")


def convolution(strides=(1, 1), padding="SAME", layout=NHWC, **options):
    def convolve(w, x):
        return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)

    return convolve


W, X = (3, 2, 8, 5), (2, 7, 6, 8)
# name: (function, shape of w, shape of x, the axis that must be found, number of products)
CONVOLUTIONS = {
    "same": (convolution(), W, X, (0, 1, 2), 1),
    "strided": (convolution((2, 1), "VALID", rhs_dilation=(1, 2)), W, X, (0, 1, 2), 1),
    "cropped": (convolution(padding=[(-1, 2), (3, -2)]), W, X, (0, 1, 2), 1),
    "transposed convolution": (
        lambda w, x: lax.conv_transpose(x, w, (2, 3), "SAME"),
        *(W, X, (0, 1, 2), 1),
    ),
    "channels first": (
        convolution((2, 1), layout=("NCHW", "OIWH", "CNHW")),
        *((5, 7, 3, 2), X, (1, 2, 3), 1),
    ),
    "stored for torch": (
        lambda w, x: convolution()(w.transpose(2, 3, 1, 0), x),
        *((5, 8, 3, 2), X, (1, 2, 3), 1),
    ),
    "pointwise": (convolution(), (1, 1, 8, 5), X, 2, 1),
    "pointwise and strided": (convolution((2, 2)), (1, 1, 8, 5), X, 2, 1),
    "patch embedding": (convolution((3, 3), "VALID"), (3, 3, 8, 5), X, (0, 1, 2), 1),
    "one feature": (convolution(), (3, 3, 1, 5), (2, 7, 6, 1), (0, 1), 1),
    "1-D": (convolution((2,), layout=("NWC", "WIO", "NWC")), (4, 8, 5), (2, 9, 8), (0, 1), 1),
    "3-D": (
        convolution((1, 2, 1), layout=None),
        *((5, 3, 2, 3, 2), (1, 3, 4, 5, 4), (1, 2, 3, 4), 1),
    ),
    "vmapped": (
        lambda w, x: jax.vmap(lambda image: convolution()(w, image[None])[0])(x),
        *(W, X, (0, 1, 2), 1),
    ),
    "in a scan": (
        lambda w, x: lax.scan(lambda x, w: (convolution()(w, x), None), x, w)[0],
        *((2, 3, 3, 8, 8), X, (1, 2, 3), 1),
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.sweep
def test_each_kind_reaches_the_kernels(name, backend, normal):
    fn, w_shape, x_shape, axis, kernels = CONVOLUTIONS[name]
    w, x = normal(*w_shape) / 7, normal(*x_shape)
    q = quantize_and_check(fn, w, x, format=FORMATS[3], kernels=kernels, backend=backend)
    assert q.axis == axis


@pytest.mark.parametrize("fmt", [FORMATS[0], FORMATS[9]], ids=str)
@pytest.mark.parametrize("size", [3, 20, 160])
@pytest.mark.sweep
def test_int8_compute_rounds_each_patch_on_the_native_kernel(size, fmt, backend, normal):
    x, w = normal(1, size, size, 24), normal(3, 3, 24, 20)
    patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3, 24), (1, 2, 3)).reshape(-1, 216)
    fn, options = convolution(padding="VALID"), {"compute": "int8", "backend": backend}
    q, matrix = jq.quantize(w, fmt, axis=(0, 1, 2)), jq.quantize(w.reshape(216, 20), fmt)
    is_rounded = backend == "native"
    assert ("int8 compute" in jq.explain(fn, q, x, **options)) == is_rounded
    y, want = jax.jit(jq.quantized(fn, **options))(q, x), patches @ reference.decode(matrix)
    if is_rounded:
        want = reference.int8_product(patches, matrix, swamped_share=1 / 8)
    assert_close(y, want.reshape(1, size - 2, size - 2, 20))


@pytest.mark.parametrize(("size", "features"), [(3, 128), (20, 128), (60, 32)])
def test_native_patches_that_share_spans_are_rounded_as_if_each_were_alone(
    size, features, native, normal
):
    # Cubes are uneven enough for many spans to take a second byte.
    x, w = normal(1, size, size, features) ** 3, normal(3, 3, features, 20)
    patches = np.lib.stride_tricks.sliding_window_view(x, (3, 3, features), (1, 2, 3))
    fmt = jq.Format("int8", group_size=min(64, features))
    q, matrix = jq.quantize(w, fmt, axis=(0, 1, 2)), jq.quantize(w.reshape(-1, 20), fmt)
    y = jax.jit(jq.quantized(convolution(padding="VALID"), compute="int8", backend="native"))(q, x)
    want = reference.int8_product(patches.reshape(-1, 9 * features), matrix, swamped_share=1 / 8)
    assert_close(y, want.reshape(y.shape))


def test_the_scales_get_their_gradient(normal):
    q = jq.quantize(normal(*W) / 7, jq.Format("int4", group_size=32), axis=(0, 1, 2))
    assert_scale_gradients(CONVOLUTIONS["strided"][0], q, normal(*X))


def test_a_grouped_convolution_is_dequantized(normal):
    fn, w, x = convolution(feature_group_count=2), normal(3, 3, 4, 6) / 6, normal(*X)
    q = quantize_and_check(fn, w, x, kernels=0, dequantizes=1)
    assert "dequantized for a grouped convolution" in jq.explain(fn, q, x)


@pytest.mark.parametrize("x_shape", [(0, 7, 6, 8), (2, 2, 6, 8)], ids=["no images", "too small"])
def test_an_empty_result(x_shape, normal):
    fn, q = convolution(padding="VALID"), jq.quantize(normal(*W), "int8", axis=(0, 1, 2))
    assert jq.quantized(fn)(q, normal(*x_shape)).shape == fn(normal(*W), normal(*x_shape)).shape


def test_bfloat16(backend, normal):
    w, x = (normal(*shape).astype(jnp.bfloat16) for shape in (W, X))
    quantize_and_check(convolution(), w / 7, x, kernels=1, tolerance=0.02, backend=backend)


def test_a_gradient_keeps_no_float_kernel(backend, normal):
    x, q = normal(1, 4, 4, 8), jq.quantize(normal(3, 3, 8, 16), "int4", axis=(0, 1, 2))
    run = functools.partial(jq.quantized(convolution(), backend=backend), q)
    assert max(a.size for a in programs.residuals(run, x)) < q.size


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1)])
def test_the_native_kernel_copies_no_patches(size, stride, normal):
    x, q = normal(1, 32, 32, 128), jq.quantize(normal(size, size, 128, 64), "int8", axis=(0, 1, 2))
    run = jq.quantized(convolution((stride, stride), "VALID"))
    assert programs.temporary_bytes(run, q, x) < x.nbytes / 10


def test_sharded_images_and_channels(backend, normal):
    mesh, x, q = (
        make_mesh(),
        normal(*X),
        jq.quantize(normal(3, 3, 8, 8) / 8, "int4", axis=(0, 1, 2)),
    )
    placement = jq.shardings(q, NamedSharding(mesh, P(None, None, None, "model")))
    placed = jax.device_put((q, x), (placement, NamedSharding(mesh, P("data"))))
    assert_runs(convolution(), *placed, kernels=1, backend=backend)


@pytest.mark.interpreted
@pytest.mark.parametrize("device", ["sm_90", "v5e"])
def test_pallas_by_name(device, interpret, normal):
    backend, x = interpret(device), normal(1, 4, 4, 16)
    q = jq.quantize(normal(3, 3, 16, 128) / 12, "int8", axis=(0, 1, 2))
    y = jq.quantized(convolution(), backend=backend)(q, x)
    assert_close(y, convolution()(as_floats(q), x), 2e-3)
    assert "would copy out every patch" in jq.explain(convolution(), q, x)
