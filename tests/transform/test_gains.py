"""Weights that reach their product after arithmetic, or after an `all_gather`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import reference
from harness.reference import assert_close, relative_error
from tests.test_lora import check as check_adapted
from tests.transform.checks import as_floats, is_quantized, quantize_and_check

IDS = np.array([2, 0, 7])  # The last is out of range.


def ramp(*shape):
    return np.linspace(-2, 3, np.prod(shape), dtype=np.float32).reshape(shape)


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))


def scan_layers(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]


def routed(w, x):
    return jnp.einsum("td,tdk->tk", x, jnp.take(w, IDS, axis=0, fill_value=0.1))


# name: (function, shape of w, shape of x)
SCALED = {
    "divided": (lambda w, x: x @ (w / 8), (40, 6), (3, 40)),
    "several": (lambda w, x: x @ -(0.5 * w.T).T.astype(jnp.float32), (40, 6), (3, 40)),
    "traced": (lambda w, x: x @ (w * x.mean()), (40, 6), (3, 40)),
    "weight first": (lambda w, x: (w * ramp(6, 1) * ramp(1, 40)) @ x, (6, 40), (40, 3)),
    "outputs": (lambda w, x: x @ (w * ramp(1, 6)), (40, 6), (3, 40)),
    "inputs": (lambda w, x: x @ (w / ramp(40, 1)), (40, 6), (3, 40)),
    "heads": (lambda w, x: x @ (w * ramp(1, 2, 3)).mT.reshape(40, 6), (40, 2, 3), (3, 40)),
    "some outputs": (lambda w, x: x @ (w * ramp(1, 9))[:, 1:8:2], (40, 9), (3, 40)),
    "reversed": (lambda w, x: x @ (w * ramp(1, 6))[:, ::-1], (40, 6), (3, 40)),
    "out of a jit": (lambda w, x: x @ jax.jit(lambda w: w / 8)(w), (40, 6), (3, 40)),
    "scanned": (lambda w, x: scan_layers(w / 8, x), (3, 40, 40), (3, 40)),
    "each layer": (lambda w, x: scan_layers(w * ramp(3, 1, 1) / 4, x), (3, 40, 40), (3, 40)),
    "routed": (lambda w, x: routed(w * 3, x), (4, 40, 6), (3, 40)),
    "each expert": (lambda w, x: routed(w * ramp(4, 1, 1), x), (4, 40, 6), (3, 40)),
    "ragged": (lambda w, x: lax.ragged_dot(x, w / 8, np.int32([1, 2])), (2, 40, 6), (3, 40)),
    "convolution": (lambda w, x: convolve(x, w * ramp(1, 1, 6) / 8), (3, 16, 6), (2, 5, 16)),
    "joined": (lambda w, x: x @ jnp.concatenate([w / 8, ramp(40, 2)], 1), (40, 6), (3, 40)),
}


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.sweep
def test_a_scaled_weight_reaches_the_kernels(name, normal):
    fn, w_shape, x_shape = SCALED[name]
    quantize_and_check(fn, normal(*w_shape) / 6, normal(*x_shape), kernels=1, tolerance=1e-4)


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.sweep
def test_a_scaled_weight_takes_an_adapter(name, normal):
    fn, w_shape, x_shape = SCALED[name]
    x = normal(*x_shape) / 4
    q = jq.quantize_params(fn, normal(*w_shape) / 6, x, format="nf4")
    check_adapted(fn, q, x, normal, kernels=1)


@pytest.mark.parametrize("name", SCALED)
@pytest.mark.sweep
def test_a_scaled_weight_trains_in_8_bits(name, normal):
    fn, w_shape, x_shape = SCALED[name]
    w, x = normal(*w_shape) / 6, normal(*x_shape)

    def gradient(fn):
        return jax.jit(jax.grad(lambda w: jnp.square(fn(w, x)).sum()))(w)

    assert 0 < relative_error(gradient(jq.low_precision(fn)), gradient(fn)) < 0.05


@pytest.mark.parametrize("how", ["gptq", "compress"])
@pytest.mark.slow
def test_calibration_sees_the_inputs_that_the_gain_has_scaled(how, normal):
    gain, w, x = np.float32(10) ** ramp(64, 1), normal(64, 16), normal(512, 64)

    def error(fn):
        if how == "compress":
            q = jq.compress(fn, w, [(x,)], bits=5)
        else:
            q = jq.quantize_params(fn, w, x, format="int4", method=how, calibration=[(x,)])
        return relative_error(jq.quantized(fn)(q, x), fn(w, x))

    on_inputs = error(lambda w, x: (x * gain.T / 8) @ w)
    assert error(lambda w, x: x @ (w * gain / 8)) == pytest.approx(on_inputs, rel=0.02)


def test_a_gain_has_its_gradient_and_keeps_float16_in_range(normal):
    def fn(w, x, gain):
        return x @ (w * gain)

    q, x = jq.quantize(normal(40, 6), "int8"), normal(3, 40)
    gradient = jax.grad(lambda gain: jq.quantized(fn)(q, x, gain).sum())(ramp(1, 6))
    assert_close(gradient[0], (x @ reference.decode(q)).sum(0))
    q, x = jq.quantize(np.full((64, 2), 64, np.float16), "int8"), np.full(64, 64, np.float16)
    assert_close(jq.quantized(fn)(q, x, 2.0**-10), [256, 256], 1e-3)


COMPUTED = {
    "masked": lambda w: w * (ramp(40, 6) > 0),
    "where": lambda w: jnp.where(ramp(40, 6) > 0, w, 0),
    "standardized": lambda w: (w - w.mean(0, keepdims=True)) / w.std(0, keepdims=True),
    "shifted": lambda w: ramp(40, 6) + w,
}


@pytest.mark.parametrize("name", COMPUTED)
@pytest.mark.sweep
def test_a_weight_after_other_arithmetic_is_found_and_decoded(name, normal):
    def fn(w, x):
        return x @ COMPUTED[name](w)

    x = normal(3, 40)
    q = jq.quantize_params(fn, normal(40, 6), x, format="int4")
    assert q.axis == 0
    assert_close(jq.quantized(fn)(q, x), fn(as_floats(q), x))


def test_what_only_looks_like_a_computed_weight_stays_in_float(normal):
    def fn(p, x):
        h = x + p["positions"]
        queries = (p["queries"] * lax.rsqrt(jnp.square(p["queries"]).mean(1, keepdims=True))) @ p[
            "w"
        ]
        return h @ h.T, (x * p["gate"]) @ p["w"], h @ jnp.exp(p["logarithms"]), x @ queries.T

    params = {name: normal(8, 8) for name in ("positions", "gate", "logarithms", "queries", "w")}
    qparams = jq.quantize_params(fn, params, normal(8, 8), format="int4")
    assert [name for name, leaf in qparams.items() if is_quantized(leaf)] == ["w"]


@pytest.mark.parametrize(
    ("axis", "fmt", "kernels"),
    [
        (0, "int4", 1),
        (1, jq.Format("nf4", double_quant=True), 1),
        (0, jq.Format("int8", group_size=16), 1),
        (1, jq.Format("int4", rotate=True), 0),
    ],
)
@pytest.mark.sweep
def test_a_weight_is_gathered_packed(axis, fmt, kernels, normal):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P(*[None] * axis, "x"), P("x")), out_specs=P("x"))
    def fn(w, x):
        return x @ (lax.all_gather(w, "x", axis=axis, tiled=True) / 8)

    expected = {"kernels": kernels, "dequantizes": 1 - kernels}
    assert quantize_and_check(fn, normal(128, 8), normal(4, 128), format=fmt, **expected).axis == 0
