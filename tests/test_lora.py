import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close, f64
from tests.transform import test_sharded_model as sharded
from tests.transform.checks import assert_trees_close
from tests.transform.test_convolutions import CONVOLUTIONS
from tests.transform.test_experts import EXPERTS
from tests.transform.test_joined import JOINED
from tests.transform.test_nested import NESTED, scan_layers
from tests.transform.test_products import PRODUCTS

KEY = jax.random.key(0)


def trained(params, normal, **options):
    """Adapters whose `b` is not zero."""
    adapters = jq.lora.init(KEY, params, **{"rank": 3, "alpha": 1.5} | options)
    return jax.tree.map(lambda a: normal(*a.shape) / 5, adapters)


def summed(w, adapter):
    """The adapted weight, from the documented shapes of the factors."""
    base, axes = (
        (reference.decode(w), np.atleast_1d(w.axis))
        if isinstance(w, jq.QArray)
        else (w, [w.ndim - 2])
    )
    stack = range(adapter.a.ndim - 2)
    order = [*stack, *axes, *(a for a in range(len(stack), w.ndim) if a not in axes)]
    update = adapter.alpha / adapter.a.shape[-1] * adapter.a @ adapter.b
    return jnp.float32(base) + update.reshape([w.shape[a] for a in order]).transpose(
        np.argsort(order)
    )


def check(fn, w, x, normal, kernels=None):
    """Values, and gradients to the adapter and to x, are those of the summed weight."""
    adapter = trained(w, normal)

    def adapted(adapter, x):
        return jq.quantized(fn)(jq.lora.attach(w, adapter), x)

    def results(run):
        def loss(adapter, x):
            y = run(adapter, x)
            return sum(jnp.sin(part).sum() for part in jax.tree.leaves(y)), y

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(adapter, x)

    assert_trees_close(results(adapted), results(lambda a, x: fn(summed(w, a), x)), 1e-4)
    if kernels is not None:
        calls = programs.count_calls(adapted, adapter, x)
        assert (calls["quantized_product"], calls["merged"]) == (kernels, 0)


@pytest.mark.parametrize(
    "name",
    [
        *("plain", "weight first", "shuffled inputs", "shuffled outputs", "merged inputs"),
        *("stack of stacks", "inner index", "split outputs", "inner gradient"),
        *("routed", "take", "down", "ragged", "ragged in a scan"),
        *("strided", "channels first", "fused", "joined inputs"),
    ],
)
@pytest.mark.sweep
def test_products_never_form_the_sum(name, normal):
    fn, w_shape, x_shape, _, kernels = (PRODUCTS | EXPERTS | CONVOLUTIONS | JOINED)[name]
    w, x = normal(*w_shape) / 6, normal(*x_shape)
    check(fn, jq.quantize_params(fn, w, x, format=FORMATS[3]), x, normal, kernels)


@pytest.mark.parametrize("name", ["remat", "cond", "scan of scans", "scan of an inner axis"])
@pytest.mark.sweep
def test_inside_control_flow(name, normal):
    fn, shape, kernels = NESTED[name]
    w, x = normal(*shape) / 6, normal(3, 40)
    check(fn, jq.quantize_params(fn, w, x, format="nf4"), x, normal, kernels)


def tied(w, x):
    return (w[np.array([3, 1, 3])] + x) @ w.T


@pytest.mark.parametrize(
    ("fn", "shape"),
    [(scan_layers, (3, 40, 40)), (tied, (9, 40)), (lambda w, x: x @ (w * w), (40, 5))],
)
@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.sweep
def test_stacks_lookups_and_other_uses_of_any_weight(fn, shape, is_float, normal):
    w = normal(*shape) / 6
    check(fn, w if is_float else jq.quantize(w, "int8", axis=1), normal(3, 40), normal)


def test_the_forward_pass_and_merge_follow_the_formula(normal):
    params = {
        "w": jq.quantize(normal(40, 6), "nf4"),
        "other": jq.quantize(normal(4, 4), "int4"),
        "bias": normal(6),
    }
    x, adapters = normal(3, 40), trained(params, normal, where=lambda path, w: path == "w")
    assert adapters["other"] is adapters["bias"] is None
    w, a, b = reference.decode(params["w"]), f64(adapters["w"].a), f64(adapters["w"].b)
    y = jq.quantized(lambda p: x @ p["w"])(jq.lora.attach(params, adapters))
    assert_close(y, x @ w + 0.5 * (x @ a) @ b)
    merged = jq.lora.merge(params, adapters)
    assert_close(merged["w"], w + 0.5 * a @ b)
    assert_close(merged["other"], reference.decode(params["other"]))
    assert merged["bias"] is params["bias"]


def test_new_adapters_change_nothing_and_keep_the_dtype(normal):
    q = jq.quantize(normal(2, 40, 40).astype(jnp.bfloat16), "int4")
    params, x = {"q": q, "float": normal(5, 5)}, normal(3, 40).astype(jnp.bfloat16)
    adapters = jq.lora.init(KEY, params, rank=4)
    assert [a.shape for a in jax.tree.leaves(adapters)] == [(2, 40, 4), (2, 4, 40)]
    assert not np.array_equal(*adapters["q"].a)
    run = jq.quantized(lambda p: scan_layers(p["q"], x)[0], compute="int8")
    assert_trees_close(run(jq.lora.attach(params, adapters)), run(params), 1e-2)
    assert jq.lora.merge(params, adapters)["q"].dtype == jnp.bfloat16


def test_an_adapter_fits_the_float_weight_that_it_was_trained_beside(normal):
    w = normal(40, 40)
    adapter = trained(jq.quantize(w, "int4", axis=1), normal)
    assert_close(jq.lora.merge(w, adapter), w + 0.5 * (f64(adapter.a) @ f64(adapter.b)).T)


def test_qlora_trains_an_equinox_model(normal):
    def call(model, x):
        return jax.vmap(model)(x)

    x, target = normal(32, 40), normal(32, 4)
    model = jq.quantize_params(call, eqx.nn.MLP(40, 4, 64, 1, key=KEY), x, format="nf4")
    adapters, optimizer = jq.lora.init(KEY, model), jq.optim.adamw(1e-2)

    def loss(adapters):
        return jnp.square(jq.quantized(call)(jq.lora.attach(model, adapters), x) - target).mean()

    def step(_, carry):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    tuned, _ = jax.lax.fori_loop(0, 100, step, (adapters, optimizer.init(adapters)))
    assert jnp.square(call(jq.lora.merge(model, tuned), x) - target).mean() < 0.05 * loss(adapters)


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.sweep
def test_a_step_holds_no_float_copy_of_a_weight(scanned, backend):
    def apply(stack, x):
        return scan_layers(stack, x)[0] if scanned else functools.reduce(jnp.dot, stack, x)

    def loss(adapters, q, x):
        return jq.quantized(apply, backend=backend)(jq.lora.attach(q, adapters), x).sum()

    w, x = jax.ShapeDtypeStruct((2048, 2048), "f4"), jax.ShapeDtypeStruct((8, 2048), "f4")
    stack = w.update(shape=(4, *w.shape)) if scanned else [w] * 4
    q = jax.eval_shape(lambda stack, x: jq.quantize_params(apply, stack, x, format="nf4"), stack, x)
    adapters = jax.eval_shape(functools.partial(jq.lora.init, KEY), q)
    assert programs.temporary_bytes(jax.grad(loss), adapters, q, x) < 4 * w.size / 2


@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.sweep
def test_a_sharded_model(axis_type, manual, normal):
    mesh = sharded.make_mesh(axis_type)
    params, x = sharded.place(mesh, normal)
    model = functools.partial(
        sharded.apply, out_sharding=sharded.ROWS if mesh.explicit_axes else None
    )
    model = sharded.per_shard(sharded.apply, mesh, sharded.SPECS) if manual else model
    with jax.set_mesh(mesh):
        qparams = jq.quantize_params(model, params, x, format=sharded.NESTED)
        adapters = trained(qparams, normal)

        def loss(adapters):
            return jnp.square(jq.quantized(model)(jq.lora.attach(qparams, adapters), x)).sum()

        got, merged = jax.jit(jax.grad(loss))(adapters), jq.lora.merge(qparams, adapters)

    def plain_loss(adapters):
        weights = {name: summed(qparams[name], adapters[name]) for name in ("up", "down")}
        return jnp.square(sharded.apply(jax.device_get(params) | weights, np.asarray(x))).sum()

    assert_trees_close(got, jax.grad(plain_loss)(adapters), 1e-4)
    assert_close(merged["up"], summed(qparams["up"], adapters["up"]))


@pytest.mark.parametrize("is_float", [False, True])
def test_the_backward_pass_neither_repeats_nor_transposes_the_activations(is_float, normal):
    w, x = normal(96, 160), normal(2, 24, 96)
    w = w if is_float else jq.quantize(w, "nf4")

    def loss(adapter, x, w):
        return jnp.square(jq.quantized(jnp.matmul)(x, jq.lora.attach(w, adapter))).sum()

    step = jax.jit(jax.grad(loss, (0, 1))).lower(trained(w, normal, rank=5), x, w)
    shapes = set(re.findall(r"f32\[([\d,]+)\]", step.compile().as_text()))
    with_rank = [np.int64(shape.split(",")) for shape in shapes if "5" in shape.split(",")]
    assert max(map(np.prod, with_rank)) == 5 * 160
    assert not shapes & {"96,2,24", "160,2,24"}


def test_bad_arguments_are_named(normal):
    params = {"w": jq.quantize(normal(8, 4), "int4"), "bias": normal(4)}
    adapters = jq.lora.init(KEY, params)
    init, attach = functools.partial(jq.lora.init, KEY), jq.lora.attach
    for call, message in [
        (lambda: init(params, rank=0), "rank=0"),
        (lambda: init(params, rank=2.0), "rank=2.0"),
        (lambda: init(params, alpha=np.nan), "alpha=nan"),
        (lambda: init(params, where="w"), "where must be a function"),
        (lambda: init(params, where=lambda path, w: False), r"chose none.*\['w'\]"),
        (lambda: init([normal(4)]), "no QArray or float leaf"),
        (lambda: attach({"v": params["w"]}, adapters), "'w', which params lacks"),
        (lambda: attach({"w": normal(8, 5)}, adapters), r"'w'.*do not fit.*\(8, 5\)"),
        (lambda: attach({"w": normal(8)}, adapters), "'w' cannot take an adapter: fewer"),
        (lambda: attach(adapters, params), "not an adapter"),
        (
            lambda: jq.lora.merge(attach(params, adapters), adapters),
            "already has an adapter at 'w'",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_adapters_of_a_square_weight_do_not_load_transposed(normal, tmp_path):
    path, w = tmp_path / "adapters.safetensors", normal(64, 64)
    saved, other = (
        jq.lora.init(jax.random.key(0), {"w": jq.quantize(w, "nf4", axis=axis)}) for axis in (0, 1)
    )
    jq.save(path, saved)
    assert_trees_close(jq.load(path, like=saved), saved, 0)
    with pytest.raises(ValueError, match=r"at 'w': the file has axes=\[0\], but .* axes=\[1\]"):
        jq.load(path, like=other)


def factor_shapes(shapes):
    """Of the adapters of a float tree, given as the shape at each path."""
    params = {path: jax.ShapeDtypeStruct(shape, "f4") for path, shape in shapes.items()}
    adapters = jax.eval_shape(lambda p: jq.lora.init(KEY, p, rank=2), params)
    return {path: (a.a.shape, a.b.shape) for path, a in adapters.items() if a}


@pytest.mark.parametrize(
    ("shape", "bias", "a", "b"),
    [
        ((64, 4, 16), (4, 16), (64, 2), (2, 64)),
        ((4, 16, 64), (64,), (64, 2), (2, 64)),
        ((3, 3, 8, 16), (16,), (72, 2), (2, 16)),
        ((5, 64, 16), (5, 16), (5, 64, 2), (5, 2, 16)),
        ((5, 64, 4, 16), (5, 4, 16), (5, 64, 2), (5, 2, 64)),
    ],
)
def test_a_float_kernels_bias_shows_its_inputs_and_gets_no_adapter(shape, bias, a, b):
    assert factor_shapes({"kernel": shape, "bias": bias}) == {"kernel": (a, b)}


def test_a_plain_stack_gets_adapters_and_its_norms_and_biases_none():
    shapes = {"w": (3, 64, 16), "b": (3, 16), "norm/scale": (3, 64), "final_norm": (3, 64)}
    assert factor_shapes(shapes) == {"w": ((3, 64, 2), (3, 2, 16))}


@pytest.mark.parametrize("shape", [(64, 4, 16), (4, 16, 64), (4, 64, 16), (3, 3, 8, 16)])
def test_a_float_leaf_whose_inputs_are_unknown_is_refused(shape):
    with pytest.raises(ValueError, match=r"'w' has shape.*eval_shape.*quantize_params"):
        factor_shapes({"w": shape})


def test_stored_adapters_over_the_last_two_axes_of_every_leaf_still_open(normal, tmp_path):
    params = {"kernel": normal(64, 4, 16), "bias": normal(4, 16)}
    stored = {
        "kernel": jq.lora.Adapter(normal(64, 4, 8), normal(64, 8, 16), 8.0, (1,)),
        "bias": jq.lora.Adapter(normal(4, 8), normal(8, 16), 8.0, (0,)),
    }
    jq.save(path := tmp_path / "adapters.safetensors", stored)

    def as_matrices(params):
        return jax.tree.map(lambda w: jq.quantize(w, "int8") if w.ndim > 1 else w, params)

    loaded = jq.load(path, like=jq.lora.init(KEY, jax.eval_shape(as_matrices, params)))
    for name, w in jq.lora.merge(params, loaded).items():
        assert_close(w, params[name] + f64(stored[name].a) @ f64(stored[name].b))
