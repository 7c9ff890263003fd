"""Each framework's usual loop, for 16-bit training, QLoRA and quantization-aware training."""

import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxquant as jq
from harness.reference import assert_close, f64, relative_error
from tests.optim.training import assert_same_bits
from tests.transform.checks import as_floats

pytestmark = pytest.mark.usefixtures("allow_rank_promotion")

KEY, STEPS = jax.random.key(0), 60
X = np.random.default_rng(0).standard_normal((64, 32), np.float32)
Y = np.tanh(X[:, :4] + X[:, 4:8])
# Each step is too small to move a bfloat16 number near one, such as a norm's scale.
SMALL_RATE, RATE = 1e-3, 1e-2


def error(y):
    return jnp.square(y.astype(jnp.float32) - Y).mean()


def dtypes(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_array))}


class LinenNet(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm(dtype=self.dtype, param_dtype=self.dtype)(x)
        x = nn.Dense(64, dtype=self.dtype, param_dtype=self.dtype)(x)
        return nn.Dense(4, dtype=self.dtype, param_dtype=self.dtype)(nn.gelu(x))


def train_linen(apply, params, tx, scale=lambda loss, state: loss):
    @jax.jit
    def step(state):
        grads = jax.grad(lambda p: scale(error(state.apply_fn(p, X)), state))(state.params)
        return state.apply_gradients(grads=grads)

    state = first = TrainState.create(apply_fn=apply, params=params, tx=tx)
    for _ in range(STEPS):
        state = step(state)
    restored = flax.serialization.from_bytes(first, flax.serialization.to_bytes(state))
    assert_same_bits(restored, state)
    return state


def test_linen_in_float16():
    params = LinenNet("float16").init(KEY, X)
    tx = jq.optim.adamw(SMALL_RATE, loss_scale="dynamic")
    state = train_linen(LinenNet("float16").apply, params, tx, jq.optim.scale_loss)
    want = train_linen(LinenNet().apply, optax.tree.cast(params, "float32"), optax.adamw(1e-3))
    assert dtypes(state.params) == {"float16"}
    y = LinenNet().apply(jq.optim.master_params(state, state.params), X)
    assert relative_error(y, f64(LinenNet().apply(want.params, X))) < 0.02


def test_linen_qlora():
    model = LinenNet()
    qparams = jq.quantize_params(model.apply, model.init(KEY, X), X, format="nf4")

    def apply(adapters, x):
        return jq.quantized(model.apply)(jq.lora.attach(qparams, adapters), x)

    state = train_linen(apply, jq.lora.init(KEY, qparams), jq.optim.adamw(RATE))
    tuned = model.apply(jq.lora.merge(qparams, state.params), X)
    assert error(tuned) < error(model.apply(as_floats(qparams), X)) / 10


def test_linen_qat():
    model = LinenNet()
    params = model.init(KEY, X)
    like = jq.quantize_params(model.apply, params, X, format="int2")

    def error_in_2_bits(apply):
        trained = train_linen(apply, params, optax.adam(RATE)).params
        qparams = jq.quantize_params(model.apply, trained, X, format="int2")
        return error(model.apply(as_floats(qparams), X))

    aware = error_in_2_bits(lambda p, x: model.apply(jq.fake_quantize(p, like=like), x))
    assert aware < 0.7 * error_in_2_bits(model.apply)


class NnxNet(nnx.Module):
    def __init__(self, dtype="float32"):
        options = {"dtype": dtype, "param_dtype": dtype, "rngs": nnx.Rngs(0)}
        self.up = nnx.Linear(32, 64, **options)
        self.norm = nnx.BatchNorm(64, momentum=0.9, **options)
        self.dropout = nnx.Dropout(0.05, rngs=nnx.Rngs(1))
        self.down = nnx.Linear(64, 4, **options)

    def __call__(self, x):
        return self.down(self.dropout(nnx.gelu(self.norm(self.up(x)))))


def call(model, x):
    return model(x)


def train_nnx(model, tx, apply=call):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: error(apply(m, X)))(model))

    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(STEPS):
        step(model, optimizer)
    return optimizer


def test_nnx_in_bfloat16():
    model, want = NnxNet("bfloat16"), NnxNet()
    nnx.update(want, optax.tree.cast(nnx.state(model, nnx.Param), "float32"))
    optimizer = train_nnx(model, jq.optim.adamw(SMALL_RATE))
    train_nnx(want, optax.adamw(SMALL_RATE))
    assert dtypes(nnx.state(model, nnx.Param)) == {"bfloat16"}
    scale = jq.optim.master_params(optimizer.opt_state, model).norm.scale[...]
    assert relative_error(scale - 1, f64(want.norm.scale[...]) - 1) < 0.05


@pytest.mark.parametrize("tx", [jq.optim.adamw(RATE), jq.optim.guard(optax.adam(RATE))])
def test_nnx_qlora(tx):
    model = NnxNet()
    model.eval()
    qmodel = jq.quantize_params(call, model, X, format="nf4")
    adapters = jq.lora.init(KEY, qmodel)
    run = jq.quantized(nnx.remat(call))
    train_nnx(adapters, tx, lambda adapters, x: run(jq.lora.attach(qmodel, adapters), x))
    assert error(jq.lora.merge(qmodel, adapters)(X)) < error(model(X)) / 10


def test_nnx_qat():
    aware, plain = NnxNet(), NnxNet()
    like = jq.quantize_params(call, aware, X, format="int2")
    train_nnx(aware, optax.adam(RATE), lambda model, x: jq.fake_quantize(model, like=like)(x))
    train_nnx(plain, optax.adam(RATE))
    rounded = as_floats(jq.quantize_params(call, aware, X, format="int2"))
    assert aware.dropout.rngs.count[...] == plain.dropout.rngs.count[...] == STEPS
    assert relative_error(aware.norm.var[...], f64(rounded.up(X)).var(0)) < 0.1

    def error_in_2_bits(model):
        model.eval()
        return error(as_floats(jq.quantize_params(call, model, X, format="int2"))(X))

    assert error_in_2_bits(aware) < 0.7 * error_in_2_bits(plain)


def equinox_net(dtype="float32"):
    return eqx.nn.MLP(32, 4, 64, depth=1, activation=jax.nn.gelu, dtype=dtype, key=KEY)


def on_rows(model, x):
    return jax.vmap(model)(x)


def train_equinox(model, tx, apply=on_rows, apply_updates=jq.optim.apply_updates):
    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda m: error(apply(m, X)))(model)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return apply_updates(model, updates), state

    state = tx.init(eqx.filter(model, eqx.is_array))
    for _ in range(STEPS):
        model, state = step(model, state)
    return model


def test_equinox_in_bfloat16():
    model, tx = equinox_net("bfloat16"), jq.optim.adamw(SMALL_RATE, rounding="stochastic")
    got = train_equinox(model, tx)
    wide = jax.tree.map(lambda a: a.astype("float32") if eqx.is_array(a) else a, model)
    want = train_equinox(wide, optax.adamw(SMALL_RATE), apply_updates=eqx.apply_updates)
    assert dtypes(got) == {"bfloat16"}
    assert relative_error(on_rows(got, X), f64(on_rows(want, X))) < 0.05
    with pytest.warns(UserWarning, match="not those that `init` saw.*optim.apply_updates"):
        train_equinox(model, tx, apply_updates=eqx.apply_updates)


def test_equinox_qlora():
    qmodel = jq.quantize_params(on_rows, equinox_net(), X, format="nf4")

    def apply(adapters, x):
        return jq.quantized(on_rows)(jq.lora.attach(qmodel, adapters), x)

    adapters = train_equinox(jq.lora.init(KEY, qmodel), jq.optim.adamw(RATE), apply)
    tuned = on_rows(jq.lora.merge(qmodel, adapters), X)
    assert_close(apply(adapters, X), f64(tuned), 2e-5)
    assert error(tuned) < error(on_rows(equinox_net(), X)) / 10


def test_equinox_qat():
    like = jq.quantize_params(on_rows, equinox_net(), X, format="int2")

    def error_in_2_bits(apply):
        trained = train_equinox(equinox_net(), optax.adam(RATE), apply)
        return error(on_rows(as_floats(jq.quantize_params(on_rows, trained, X, format="int2")), X))

    aware = error_in_2_bits(lambda model, x: on_rows(jq.fake_quantize(model, like=like), x))
    assert aware < 0.7 * error_in_2_bits(on_rows)
