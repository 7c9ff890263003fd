import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxquant as jq
from harness import programs
from tests.transform.checks import (
    as_floats,
    assert_runs,
    assert_trees_close,
    is_quantized,
    quantize_and_check,
)
from tests.transform.test_attention import assert_fused

pytestmark = pytest.mark.usefixtures("allow_rank_promotion")

TOKENS = np.array([[1, 4, 9, 2], [0, 7, 7, 3]])


def axes_of(tree):
    leaves = jax.tree.leaves(tree, is_leaf=is_quantized)
    return [leaf.axis for leaf in leaves if is_quantized(leaf)]


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x))
        return x + nn.gelu(nn.Dense(32)(x)), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(10, 32)
        blocks = nn.scan(
            nn.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return embed.attend(blocks()(embed(tokens), None)[0])


def test_linen():
    model = LinenModel()
    variables = model.init(jax.random.key(0), TOKENS)
    q = quantize_and_check(model.apply, variables, TOKENS, kernels=6, dequantizes=1, grad=False)
    assert axes_of(q) == [1, 1, 1, (1, 2), 1, 1]


def test_linens_fused_lstm(normal):
    model, x = nn.RNN(nn.OptimizedLSTMCell(32)), normal(2, 3, 40)
    q = quantize_and_check(model.apply, model.init(jax.random.key(0), x), x, kernels=8)
    assert axes_of(q) == [0] * 8


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(8, 32, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.linear = nnx.Linear(32, 6, rngs=rngs)

    def __call__(self, x):
        return self.linear(self.dropout(self.norm(self.conv(x))))


def test_nnx_module_as_a_pytree(normal):
    model = NnxModel(nnx.Rngs(0))
    model.eval()
    q = quantize_and_check(call, model, normal(2, 5, 8), kernels=2)
    assert isinstance(q, NnxModel)
    assert "QArray(" in repr(q)
    assert "linear/kernel" in jq.report(model, q)


def test_nnx_state_from_split_and_merge(normal):
    x, model = normal(2, 5, 8), NnxModel(nnx.Rngs(0))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def train(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x), nnx.state(model, nnx.BatchStat)

    qparams = jq.quantize_params(train, params, rest, x, format="int8")
    y, statistics = jax.jit(jq.quantized(train))(qparams, rest, x)
    assert_trees_close((y, statistics), train(as_floats(qparams), rest, x))
    assert statistics["norm"]["mean"][...].any()


def call(model, x):
    return model(x)


@pytest.mark.parametrize("lift", [nnx.jit, nnx.remat, lambda fn: nnx.jit(nnx.remat(fn))])
def test_nnx_transforms_change_only_what_the_model_changes(lift, normal):
    x, model = normal(2, 5, 8), NnxModel(nnx.Rngs(0))
    qmodel = jq.quantize_params(lift(call), model, x, format="int8")
    jq.quantized(lift(call))(qmodel, x)
    assert qmodel.norm.mean[...].any()
    assert isinstance(qmodel.linear.kernel.get_value(), jq.QArray)
    qmodel.eval()
    assert_runs(lift(call), qmodel, x, kernels=2, grad=False)


def test_nnx_variables_that_trade_values_are_a_change():
    def swap(a, b):
        a[...], b[...] = b[...], a[...]

    a, b = nnx.Param(jnp.zeros(2)), nnx.Param(jnp.ones(2))
    jq.quantized(nnx.jit(swap))(a, b)
    assert (a[0], b[0]) == (1, 0)


@pytest.mark.parametrize("wrap", [jq.autocast, jq.low_precision, jq.quantized])
def test_an_nnx_module_with_state_trains_as_it_is(wrap, normal):
    def loss(model, x):
        return jnp.square(model(x) - 1).mean()

    def trained(loss):
        @nnx.jit
        def step(model, optimizer, x):
            value, grads = nnx.value_and_grad(loss)(model, x)
            optimizer.update(model, grads)
            return value

        model = NnxModel(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        losses = jnp.stack([step(model, optimizer, x) for _ in range(3)])
        return losses, model.norm.mean[...], model.norm.var[...], model.dropout.rngs.count[...]

    x = normal(4, 5, 8) + 1
    got = trained(wrap(loss))
    assert got[-1] == 3
    assert_trees_close(got, trained(loss), 2e-2)


def test_a_quantized_nnx_module_keeps_its_statistics_and_draws_new_masks(normal):
    x, model = normal(4, 5, 8) + 1, NnxModel(nnx.Rngs(0))
    qmodel = jq.quantize_params(call, nnx.clone(model), x, format="int8")
    for run in (jq.quantized(call), nnx.jit(jq.quantized(call))):
        assert_trees_close(
            (run(qmodel, x), qmodel.norm.mean[...]), (model(x), model.norm.mean[...]), 2e-2
        )


def test_autocast_takes_an_nnx_module_as_its_function_and_keeps_what_that_adds(normal):
    class Counting(nnx.Module):
        def __init__(self):
            self.linear, self.calls = nnx.Linear(8, 4, rngs=nnx.Rngs(0)), jnp.zeros(())

        def __call__(self, x):
            self.calls += 1
            self.last = nnx.Intermediate(y := self.linear(x))
            return 2 * y

    model, x = Counting(), normal(3, 8)
    jq.autocast(model.__call__)(x)
    y = jq.autocast(model)(x + 1)
    assert model.calls == 2
    np.testing.assert_array_equal(y, 2 * model.last[...])


def test_layers_under_nnx_scan_stay_quantized_and_advance(normal):
    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    def apply(layer, x):
        return layer(x)

    @nnx.vmap
    def make(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))

    model, x = make(jax.random.split(jax.random.key(0), 2)), normal(6, 8) + 1
    qmodel = jq.quantize_params(apply, nnx.clone(model), x, format="int8")
    got, want = jq.quantized(apply)(qmodel, x), apply(model, x)
    assert isinstance(qmodel.layers[0].kernel.get_value(), jq.QArray)
    assert_trees_close((got, qmodel.layers[1].mean[...]), (want, model.layers[1].mean[...]), 3e-2)


def test_a_quantized_variable_changes_only_as_state(normal):
    def write(cache, row):
        cache.set_value(cache.get_value().at[1].set(row))

    cache, row = nnx.Cache(jq.zeros_like(jnp.zeros((4, 64)), "int8", axis=-1)), normal(64)
    with pytest.raises(ValueError, match=r"changed its argument.*state_argnums"):
        jq.quantized(write)(cache, row)
    jq.quantized(write, state_argnums=0)(cache, row)
    assert isinstance(cache.get_value(), jq.QArray)
    np.testing.assert_allclose(jq.dequantize(cache.get_value())[1], row, atol=0.02)


@pytest.mark.parametrize("how", ["quantize_params", "compress"])
def test_a_shared_nnx_variable_stays_one_weight(how, normal):
    rngs, x = nnx.Rngs(0), normal(16, 64)
    model = nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs))
    model.layers[1].kernel = model.layers[0].kernel
    if how == "compress":
        qmodel = jq.compress(call, model, [(x,)], max_bytes=3000)  # Too little for two.
    else:
        qmodel = jq.quantize_params(call, model, x, format="int4")
    for tree in (qmodel, jq.dequantize(qmodel), jq.fake_quantize(model, like=qmodel)):
        assert tree.layers[0].kernel is tree.layers[1].kernel
    assert_runs(call, qmodel, x, kernels=2)
    assert jq.report(model, qmodel).count("kernel") == 1
    assert jq.explain(call, qmodel, x).count("/kernel") == 1


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_float_lora_on_attention_adapts_the_four_matrices(library, use_bias):
    def adapters(key):
        if library == "nnx":
            params = nnx.MultiHeadAttention(4, 64, use_bias=use_bias, rngs=nnx.Rngs(key))
        else:
            params = nn.MultiHeadAttention(4, use_bias=use_bias).init(key, jnp.ones((3, 64)))
        return jax.tree.leaves(jq.lora.init(key, params, rank=4))

    assert [a.shape for a in jax.eval_shape(adapters, jax.random.key(0))] == [(64, 4), (4, 64)] * 4


def test_float_lora_on_linens_attention_takes_the_axes_from_the_function(normal):
    model, x = nn.MultiHeadDotProductAttention(num_heads=4), normal(3, 64)
    params = model.init(jax.random.key(0), x)
    like = jax.eval_shape(lambda p: jq.quantize_params(model.apply, p, x, format="int8"), params)
    adapters = jq.lora.init(jax.random.key(0), like, rank=4)
    assert sum(a.size for a in jax.tree.leaves(adapters)) == 4 * 4 * (64 + 64)
    adapters = jax.tree.map(lambda a: normal(*a.shape) / 16, adapters)
    got = jq.quantized(model.apply)(jq.lora.attach(params, adapters), x)
    assert_trees_close(got, model.apply(jq.lora.merge(params, adapters), x))


class EquinoxModel(eqx.Module):
    embedding: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.embedding = eqx.nn.Embedding(10, 32, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(4, 32, key=keys[1])
        self.mlp = eqx.nn.MLP(32, 6, 64, depth=1, activation=jax.nn.silu, key=keys[2])

    def __call__(self, tokens, gain):
        x = jax.vmap(self.embedding)(tokens) * gain
        return jax.vmap(self.mlp)(self.attention(x, x, x))


def test_equinox():
    def apply(model, gain):
        return jax.vmap(lambda tokens: model(tokens, gain))(TOKENS).sum(0)

    gain, model = jnp.ones(32), EquinoxModel(jax.random.key(0))
    qmodel = jq.quantize_params(apply, model, gain, format="nf4")
    assert axes_of(qmodel) == [1] * 6
    assert qmodel.mlp.activation is jax.nn.silu
    run = jq.quantized(apply)
    assert programs.count_calls(lambda gain: run(qmodel, gain), gain)["quantized_product"] == 6
    reference = jax.jit(functools.partial(apply, as_floats(qmodel)))
    assert_trees_close(eqx.filter_jit(run)(qmodel, gain), reference(gain))
    got = jax.grad(lambda gain: run(qmodel, gain).sum())(gain)
    assert_trees_close(got, jax.jit(jax.grad(lambda gain: reference(gain).sum()))(gain))


def test_the_attention_of_nnx_is_fused_with_its_masks(native, normal):
    layer = nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0))

    def apply(x, is_token):
        masks = nnx.make_causal_mask(is_token), nnx.make_attention_mask(is_token, is_token)
        return layer(x, mask=nnx.combine_masks(*masks))

    assert_fused(apply, normal(2, 90, 32), np.arange(90) >= np.array([[0], [70]]))
