import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxquant as jq
from harness import programs
from tests.transform.checks import as_floats, assert_trees_close, is_quantized, quantize_and_check

TOKENS = np.array([[1, 4, 9, 2], [0, 7, 7, 3]])


@pytest.fixture(autouse=True)
def allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):  # The frameworks rely on it.
        yield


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
    q = quantize_and_check(lambda m, x: m(x), model, normal(2, 5, 8), kernels=2)
    assert isinstance(q, NnxModel)
    assert "QArray(" in repr(q)
    assert "linear/kernel" in jq.report(model, q)


def test_nnx_mutation_raises_and_split_and_merge_keeps_it(normal):
    x, model = normal(2, 5, 8), NnxModel(nnx.Rngs(0))
    qmodel = jq.quantize_params(lambda m, x: m(x), model, x, format="int8")
    with pytest.raises(ValueError, match=r"changed its argument at .*dropout.*nnx\.split"):
        jq.quantized(lambda m, x: m(x))(qmodel, x)

    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def train(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x), nnx.state(model, nnx.BatchStat)

    qparams = jq.quantize_params(train, params, rest, x, format="int8")
    y, statistics = jax.jit(jq.quantized(train))(qparams, rest, x)
    assert_trees_close((y, statistics), train(as_floats(qparams), rest, x))
    assert statistics["norm"]["mean"][...].any()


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
    assert_trees_close(eqx.filter_jit(run)(qmodel, gain), apply(as_floats(qmodel), gain))
    got = jax.grad(lambda gain: run(qmodel, gain).sum())(gain)
    assert_trees_close(got, jax.grad(lambda gain: apply(as_floats(qmodel), gain).sum())(gain))
