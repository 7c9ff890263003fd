"""`autocast`. Its references are NumPy in float64, and the same function in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import programs
from harness.reference import assert_close, f64, relative_error
from jaxquant.transform.jaxprs import PRODUCTS, equations

in_both_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3}


def rounded(a, dtype):
    return f64(np.asarray(a).astype(jnp.dtype(dtype)))


def product_dtypes(fn, *args):
    products = (e for e in equations(jax.make_jaxpr(fn)(*args)) if e.primitive.name in PRODUCTS)
    return [eqn.invars[0].aval.dtype.name for eqn in products]


def value_and_grads(fn, *args):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fn(*args)[0]).sum(), (0, 1)))(*args)


def assert_near(got, want, dtype):
    """Near, and not the same, which would mean that nothing was rounded."""
    assert [a.dtype for a in jax.tree.leaves(got)] == [a.dtype for a in jax.tree.leaves(want)]
    flat = [np.concatenate([np.ravel(a) for a in jax.tree.leaves(tree)]) for tree in (got, want)]
    assert 1e-5 < relative_error(*flat) < TOLERANCE[dtype]


def layer(w, x):
    return jnp.tanh(x @ w)


@pytest.fixture
def operands(normal):
    return normal(32, 32) / 6, normal(8, 32)


@in_both_dtypes
def test_only_a_products_operands_and_result_are_rounded(dtype, operands):
    w, x = operands
    want = np.exp(rounded(rounded(x, dtype) @ rounded(w, dtype), dtype)).sum(-1) + f64(x).sum(-1)
    got = jq.autocast(lambda w, x: jnp.exp(x @ w).sum(-1) + x.sum(-1), dtype)(w, x)
    assert got.dtype == np.float32
    assert_close(got, want)


def test_sums_and_exponentials_do_not_overflow_float16():
    def loss(w, x):
        y = x @ w  # 20 everywhere.
        return jnp.exp(y).mean(), jnp.square(y).sum(), jnp.vdot(y, y)

    got = jax.jit(jq.autocast(loss, "float16"))(np.ones((20, 64), "f4"), np.ones((64, 20), "f4"))
    np.testing.assert_allclose(got, [np.exp(20), 400 * 4096, 400 * 4096], rtol=1e-5)


@pytest.mark.parametrize("size", [1e-12, 1e9])
@pytest.mark.parametrize("gradient_is_inside", [False, True])
def test_float16_gradients_of_any_size_need_no_loss_scale(size, gradient_is_inside, operands):
    def loss(w, x):
        return size * jnp.square(jax.jit(lambda x: layer(w, layer(w, x)))(layer(w, x))).mean()

    if gradient_is_inside:
        gradient = jq.autocast(jax.grad(loss), "float16")
    else:
        gradient = jax.grad(jq.autocast(loss, "float16"))
    assert set(product_dtypes(gradient, *operands)) == {"float16"}
    assert_near(jax.jit(gradient)(*operands), jax.grad(loss)(*operands), "float16")


def test_a_float16_gradient_summed_over_many_rows_does_not_overflow():
    loss = jq.autocast(lambda w, x: (x @ w).sum(), "float16")
    gradient = jax.jit(jax.grad(loss))(np.full((8, 8), 0.01, "f4"), np.full((4096, 8), 100, "f4"))
    np.testing.assert_allclose(gradient, 409600, rtol=1e-3)


@in_both_dtypes
def test_the_guard_sees_a_value_that_is_not_finite(dtype, operands):
    w, x = operands
    x[3, 5] = np.inf
    loss, tx = jq.autocast(lambda w, x: (x @ w).sum(), dtype), jq.optim.guard(optax.sgd(1))
    updates, state = jax.jit(lambda w: tx.update(jax.grad(loss)(w, x), tx.init(w), w))(w)
    assert not updates.any()
    assert jq.optim.metrics(state)["skipped_steps"] == 1


IN_FLOAT32 = {
    "too short": lambda w, x: x[:, :1] @ w[:1],
    "positions": lambda w, x: jax.nn.softmax(x) @ jnp.arange(3000.0, 3032),
    "angles": lambda w, x: jnp.cos(3000 * (x @ w)),
    "two vectors": lambda w, x: jnp.einsum("bd,bd->b", x, x),
    "highest precision": lambda w, x: jnp.dot(x, w, precision="highest"),
    "its own precision": jq.autocast(jax.jit(layer), "float32"),
}


@pytest.mark.parametrize("reason", IN_FLOAT32)
def test_products_that_stay_in_float32(reason, operands):
    fn = IN_FLOAT32[reason]
    np.testing.assert_array_equal(jax.jit(jq.autocast(fn))(*operands), jax.jit(fn)(*operands))
    (line, summary) = jq.explain(jq.autocast(fn), *operands).splitlines()
    assert "float32, because" in line
    assert reason in line
    assert summary.startswith("0.0% of the")


def test_a_default_of_the_highest_precision_keeps_nothing(operands):
    with jax.default_matmul_precision("highest"):
        assert product_dtypes(jq.autocast(layer), *operands) == ["bfloat16"]


def test_the_innermost_dtype_wins_and_a_method_can_have_one(operands):
    class Model:
        @functools.partial(jq.autocast, dtype="float32")
        def head(self, w, x):
            return x @ w

        def __call__(self, w, x):
            return self.head(w, jq.autocast(layer, "float16")(w, layer(w, x)))

    assert product_dtypes(jq.autocast(Model()), *operands) == ["bfloat16", "float16", "float32"]


@jax.custom_vjp
def doubled_gradient(w, x):
    return x @ w


doubled_gradient.defvjp(
    lambda w, x: (x @ w, (w, x)), lambda kept, g: (2 * kept[1].T @ g, 2 * g @ kept[0].T)
)


@jax.custom_jvp
def tripled_tangent(w, x):
    return x @ w


tripled_tangent.defjvp(lambda a, t: (a[1] @ a[0], 3 * (t[1] @ a[0] + a[1] @ t[0])))


def through_a_ref(w, x):
    ref = jax.new_ref(x)
    ref[...] = layer(w, ref[...])
    return layer(w, ref[...])


def convolved(w, x):
    return lax.conv(x.reshape(2, 8, 4, 4), w.reshape(32, 8, 2, 2), (1, 1), "SAME")


NESTED = {
    "jit": lambda w, x: jax.jit(lambda x: layer(w, layer(w, x)))(jax.jit(layer)(w, x)),
    "scan": lambda w, x: lax.scan(lambda x, w: (layer(w, x), x), x, jnp.stack([w, w.T]))[0],
    "cond": lambda w, x: lax.cond(x.sum() > 1e9, lambda: x, lambda: layer(w, x)),
    "remat": lambda w, x: jax.checkpoint(layer)(w, layer(w, x)),
    "vmap": lambda w, x: jax.vmap(layer, (None, 0))(w, x),
    "custom_vjp": doubled_gradient,
    "custom_jvp": tripled_tangent,
    "ref": through_a_ref,
    "dense": lambda w, x: jq.dense(x, w, w[0], activation=jnp.tanh),
    "convolution": convolved,
    "ragged_dot": lambda w, x: lax.ragged_dot(x, jnp.stack([w, w.T]), jnp.array([3, 5])),
    "dropout": lambda w, x: layer(w, x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)),
}


@in_both_dtypes
@pytest.mark.parametrize("name", NESTED)
def test_it_goes_through(name, dtype, operands):
    fn = NESTED[name]
    assert set(product_dtypes(jq.autocast(fn, dtype), *operands)) == {dtype}
    assert_near(*(value_and_grads(f, *operands) for f in (jq.autocast(fn, dtype), fn)), dtype)


def test_a_while_loop_outside_jit(operands):
    def fn(w, x):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(w, c[1])), (0, x))[1]

    assert_near(jq.autocast(fn)(*operands), fn(*operands), "bfloat16")


@in_both_dtypes
def test_second_derivatives_and_a_gradient_for_each_example(dtype, operands):
    def penalty(fn):
        each = jax.vmap(jax.grad(lambda w, x: fn(w, x).sum(), 1), (None, 0))
        return jax.jit(jax.grad(lambda w, x: jnp.square(each(w, x)).sum()))(*operands)

    assert_near(penalty(jq.autocast(layer, dtype)), penalty(layer), dtype)


@in_both_dtypes
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_meshes(kind, dtype, operands):
    def two_layers(w, x):
        return layer(w, layer(w, x))

    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))
    fn = two_layers
    if kind == "manual":
        fn = jax.shard_map(two_layers, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))

    def gradients(fn, *args):
        return jax.jit(jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)))(*args)

    want = gradients(two_layers, *operands)
    placed = jax.device_put(operands, (NamedSharding(mesh, P()), NamedSharding(mesh, P("d"))))
    with jax.set_mesh(mesh):
        got = gradients(jq.autocast(fn, dtype), *placed)
    assert got[1].sharding.spec[0] == "d"
    assert_near(got, want, dtype)


def block(x, w):
    def heads(name):
        return (h @ w[name]).reshape(*x.shape[:2], 4, -1)

    h = jax.nn.standardize(x)
    x += jax.nn.dot_product_attention(*map(heads, "qkv"), is_causal=True).reshape(x.shape) @ w["o"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"], None


def transformer(layers, x):
    return jnp.square(lax.scan(block, x, layers)[0]).mean()


@pytest.fixture
def stack(normal):
    shapes = dict.fromkeys("qkvo", (64, 64)) | {"up": (64, 256), "down": (256, 64)}
    return {name: normal(2, *shape) / 12 for name, shape in shapes.items()}, normal(8, 64, 64)


@in_both_dtypes
def test_the_backward_pass_keeps_under_half_the_bytes(dtype, stack):
    def kept(fn):
        return sum(a.size * a.dtype.itemsize for a in programs.residuals(fn, *stack))

    assert kept(jq.autocast(transformer, dtype)) < 0.45 * kept(transformer)


@in_both_dtypes
@pytest.mark.parametrize("is_outside", [True, False])
def test_with_quantized_weights_and_adapters(dtype, is_outside, stack):
    layers, x = stack
    q = jq.quantize_params(transformer, layers, x, format=jq.Format("int8", rotate=True))
    adapters = jq.lora.init(jax.random.key(0), q)
    if is_outside:
        fn = jq.autocast(jq.quantized(transformer), dtype)
    else:
        fn = jq.quantized(jq.autocast(transformer, dtype))
    calls = programs.count_calls(jax.grad(lambda a: fn(jq.lora.attach(q, a), x)), adapters)
    assert calls["quantized_product"] >= 12
    assert not calls["_dequantize"]
    assert set(product_dtypes(fn, q, x)) == {dtype}
    if is_outside:  # The other order gives this very function.
        got = jax.jit(jax.grad(lambda a: fn(jq.lora.attach(q, a), x)))(adapters)
        want = jax.jit(jax.grad(lambda a: transformer(jq.lora.merge(q, a), x)))(adapters)
        assert_near(got, want, dtype)


def test_low_precision_keeps_its_products_and_leaves_the_others(operands):
    def fn(w, x):
        return (x @ w) @ x.T

    w, x = operands
    want = rounded(
        rounded(jq.low_precision(lambda w, x: x @ w)(w, x), "bfloat16") @ rounded(x.T, "bfloat16"),
        "bfloat16",
    )
    for both in (jq.autocast(jq.low_precision(fn)), jq.low_precision(jq.autocast(fn))):
        assert_close(both(w, x), want)
    assert_close(
        value_and_grads(both, w, x)[1][0],
        value_and_grads(jq.autocast(jq.low_precision(fn)), w, x)[1][0],
    )


@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "mk,nk->nm", "mbk,bkn->bmn"])
@pytest.mark.parametrize("unit", ["amx", "stand_in"], indirect=True)
def test_bfloat16_products_use_amx(subscripts, unit, normal):
    sizes = {"m": 45, "k": 531, "n": 77, "b": 2}
    x, w, g = (normal(*map(sizes.get, own)) for own in subscripts.replace("->", ",").split(","))
    fn = jq.autocast(functools.partial(jnp.einsum, subscripts))
    assert "jaxquant_matmul" in jax.jit(fn).lower(x, w).as_text()

    (of_x, of_w, of_g), (x16, w16, g16) = (
        subscripts.replace("->", ",").split(","),
        (rounded(a, "bfloat16") for a in (x, w, g)),
    )
    y, pull_back = jax.vjp(jax.jit(fn), x, w)
    dx, dw = pull_back(g)
    assert_close(y, np.einsum(subscripts, x16, w16), 2**-8)
    assert_close(dx, np.einsum(f"{of_g},{of_w}->{of_x}", g16, w16), 2**-8)
    assert_close(dw, np.einsum(f"{of_g},{of_x}->{of_w}", g16, x16), 2**-8)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@in_both_dtypes
def test_an_accelerator_gets_only_16_bit_operands(platform, dtype, operands):
    gradient = jax.grad(jq.autocast(lambda w, x: layer(w, layer(w, x)).sum(), dtype))
    text = jax.jit(gradient).trace(*operands).lower(lowering_platforms=(platform,)).as_text()
    dots = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(dots) == 5  # No forward product is repeated.
    assert not any("f32" in line for line in dots)


def test_explain_names_each_weight(stack):
    lines = jq.explain(jq.autocast(transformer, "float16"), *stack).splitlines()
    assert ["up", "64x256", "float16"] in [line.split() for line in lines]
    assert sum(line.startswith("activations") for line in lines) == 2
    assert lines[-1].startswith("All 58,720,256 multiply-adds run in float16")


def test_bad_arguments():
    with pytest.raises(TypeError, match="fn must be a function"):
        jq.autocast("bfloat16")
    with pytest.raises((TypeError, ValueError), match=r"int8.*bfloat16"):
        jq.autocast(layer, "int8")
