"""What `quantize_params` and `compress` must leave in float, or refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxquant as jq
from tests.transform.checks import as_floats, assert_trees_close, is_quantized


def quantized_paths(tree):
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_quantized)
    return [
        jax.tree_util.keystr(p, simple=True, separator="/") for p, a in leaves if is_quantized(a)
    ]


def call(model, x):
    return model(x)


@pytest.mark.usefixtures("allow_rank_promotion")
@pytest.mark.parametrize(
    "how", ["quantize_params", pytest.param("compress", marks=pytest.mark.slow)]
)
def test_the_factors_of_nnx_lora_stay_in_float_and_train(how, normal):
    model, x = nnx.LoRALinear(64, 32, lora_rank=4, rngs=nnx.Rngs(0)), normal(16, 64)
    if how == "compress":
        qmodel = jq.compress(call, model, [(x,)], bits=5)
    else:
        qmodel = jq.quantize_params(call, model, x, format="nf4")
    assert quantized_paths(qmodel) == ["kernel/value"]

    def gradient(run, model):
        return nnx.grad(lambda m: run(m, x).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))(model)

    got = gradient(jq.quantized(call), qmodel)
    assert got["lora"]["lora_b"][...].any()
    assert_trees_close(got, gradient(call, as_floats(qmodel)))


def test_nnx_lora_with_no_base_beside_it_stays_in_float():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.LoRA(8, 2, 8, rngs=rngs), nnx.Linear(8, 8, use_bias=False, rngs=rngs)
    )
    qmodel = jax.eval_shape(
        lambda m: jq.quantize_params(call, m, jnp.ones((1, 8)), format="int4"), model
    )
    assert quantized_paths(qmodel) == ["layers/1/kernel/value"]


def dropout(x):
    return jnp.where(np.arange(64)[None] % 3 > 0, x / 0.7, 0)


@pytest.mark.parametrize(
    ("fn", "want"),
    [
        (lambda p, x: x @ p["w"] + 1 + 2 * (dropout(x) @ p["a"] @ p["b"]), "w"),
        (lambda p, x: x @ (p["a"] @ p["b"]) + x @ p["w"], "w"),
        (lambda p, x: x @ (p["w"] + 2 * p["a"] @ p["b"]), "w"),
        # These are layers of low rank, and no updates of `w`.
        (lambda p, x: x @ p["w"] + jnp.tanh(x @ p["a"]) @ p["b"], "abw"),
        (lambda p, x: (h := x @ p["w"]) + jnp.tanh(h) @ p["a"] @ p["b"], "abw"),
    ],
)
def test_factors_are_known_by_what_the_function_does_with_them(fn, want, normal):
    params = {"w": normal(64, 64), "a": normal(64, 4), "b": normal(4, 64)}
    types = jax.eval_shape(
        lambda p, x: jq.quantize_params(fn, p, x, format="int4"), params, normal(2, 64)
    )
    assert quantized_paths(types) == list(want)


def two_layers(params, x):
    return x @ params["good"] @ params["bad"]


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e300])
def test_a_weight_that_is_not_finite_is_refused_by_name(bad, normal):
    params, x = {"good": normal(64, 64), "bad": np.float64(normal(64, 4))}, normal(2, 64)
    params["bad"][3, 1] = bad
    with np.errstate(over="ignore"):
        with pytest.raises(ValueError, match=r"'bad' holds NaN or infinity.*`format` return None"):
            jq.quantize_params(two_layers, params, x, format="int4")
        with pytest.raises(ValueError, match=r"'bad' holds NaN or infinity.*`where`"):
            jq.compress(two_layers, params, [(x,)])
        qparams = jq.quantize_params(
            two_layers, params, x, format=lambda path, w: None if path == "bad" else "int4"
        )
    assert quantized_paths(qparams) == ["good"]


def test_scales_that_do_not_fit_are_refused_by_name(normal):
    params, fmt = (
        {"good": normal(64, 64), "bad": normal(64, 64) * 1e7},
        jq.Format("int4", scale_dtype="float16"),
    )
    with pytest.raises(ValueError, match=r"weights of 'bad' are too large.*'bfloat16'"):
        jq.quantize_params(two_layers, params, normal(2, 64), format=fmt)


def test_attached_adapters_are_refused(normal):
    params = {"good": normal(64, 64), "bad": normal(64, 4)}
    attached = jq.lora.attach(params, jq.lora.init(jax.random.key(0), params))
    with pytest.raises(TypeError, match=r"an adapter at 'bad'.*`lora.merge`"):
        jq.quantize_params(two_layers, attached, normal(2, 64), format="int4")
