"""Weights inside control flow, custom derivatives and sharded code."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import programs, reference
from harness.reference import FORMATS, assert_close
from tests.ops.test_sharding import make_mesh, shard
from tests.transform.checks import as_floats, assert_runs, assert_trees_close, quantize_and_check

DOUBLE = FORMATS[3]


def layer(x, w):
    return jnp.tanh(x @ w)


def scan_layers(stack, x, **options):
    return lax.scan(lambda x, w: (layer(x, w), x), x, stack, **options)


def test_a_scanned_stack_and_a_closed_over_weight_equal_the_unrolled_loop(backend, normal):
    def fn(p, x):
        return lax.scan(lambda x, w: (layer(x, w) @ p["shared"], None), x, p["stack"])[0]

    x, params = normal(2, 128), {"stack": normal(4, 128, 128) / 11, "shared": normal(128, 128) / 11}
    q = quantize_and_check(fn, params, x, format=DOUBLE, kernels=2, backend=backend)
    want = reference.f64(x)
    for w in reference.decode(q["stack"]):
        want = np.tanh(want @ w) @ reference.decode(q["shared"])
    assert_close(jq.quantized(fn, backend=backend)(q, x), want)


def test_the_gradient_of_a_scan_does_not_copy_the_stack(normal):
    q, x = jq.quantize(normal(16, 512, 512), "int4"), normal(1, 512)
    gradient = jax.grad(lambda x, q: jq.quantized(scan_layers)(q, x)[0].sum())
    assert programs.temporary_bytes(gradient, x, q) < q.codes.nbytes / 2


# name: (function, shape of w, number of products)
NESTED = {
    "jit": (lambda w, x: jax.jit(layer)(x, w), (40, 40), 1),
    "out of a jit": (lambda w, x: x @ jax.jit(jnp.transpose)(w), (40, 40), 1),
    "remat": (lambda w, x: jax.checkpoint(layer)(x, w), (40, 40), 1),
    "cond": (lambda w, x: lax.cond(x.sum() > 0, layer, lambda x, w: x @ w.T, x, w), (40, 40), 2),
    "switch": (lambda w, x: lax.switch(x[0, :2].argmax(), [lambda: x @ w, lambda: x]), (40, 40), 1),
    "reverse scan": (functools.partial(scan_layers, reverse=True, unroll=2), (3, 40, 40), 1),
    "scan of one": (scan_layers, (1, 40, 40), 1),
    "scan of an inner axis": (lambda w, x: scan_layers(w.swapaxes(0, 1), x), (40, 3, 40), 1),
    "scan of scans": (
        lambda w, x: lax.scan(lambda x, ws: scan_layers(ws, x), x, w.reshape(2, 2, 40, 40)),
        *((4, 40, 40), 1),
    ),
    "scan of remat": (
        lambda w, x: lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, w)[0],
        *((3, 40, 40), 1),
    ),
    "carried": (
        lambda w, x: lax.scan(lambda c, _: ((layer(*c), c[1]), None), (x, w), length=2)[0][0],
        *((40, 40), 1),
    ),
    "fori_loop": (lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x), (3, 40, 40), 1),
}


@pytest.mark.parametrize("name", NESTED)
@pytest.mark.sweep
def test_control_flow(name, normal):
    fn, shape, kernels = NESTED[name]
    quantize_and_check(fn, normal(*shape) / 6, normal(3, 40), format=DOUBLE, kernels=kernels)


@pytest.mark.parametrize("wrap", [jax.checkpoint, jax.jit, lambda f: f])
def test_a_function_that_differentiates_its_own_scan(wrap, normal):
    def fn(w, x):
        step = wrap(lambda x, w: (layer(x, w), None))
        return jax.grad(lambda x: lax.scan(step, x, w)[0].sum())(x)

    x, w = normal(3, 40), normal(2, 40, 40) / 6
    q = jq.quantize_params(fn, w, x, format="int4")
    assert_close(jq.quantized(fn)(q, x), fn(as_floats(q), x))
    assert not programs.count_calls(jq.quantized(fn), q, x)["_dequantize"]


def test_while_loop(normal):
    def fn(w, x):
        def unfinished(state):
            return (state[0] < 3) & ((state[1] @ w).max() < 1e6)

        return lax.while_loop(unfinished, lambda s: (s[0] + 1, layer(*s[1:]), s[2]), (0, x, w))[1]

    quantize_and_check(fn, normal(40, 40) / 6, normal(3, 40), kernels=2, grad=False)


def test_loops_that_change_a_weight_or_scan_along_its_groups(normal):
    def fn(w, x):
        doubled = lax.scan(lambda w, _: (2 * w, None), w, length=2)[0]
        return x @ doubled, lax.scan(lambda total, row: (total + row, None), x[0], w)[0]

    assert_runs(
        fn, jq.quantize(normal(40, 40) / 20, "int4"), normal(3, 40), kernels=0, dequantizes=2
    )


def test_a_choice_by_platform_stays_one(normal):
    def fn(w, x):
        return lax.platform_dependent(x, w, cpu=layer, default=lambda x, w: jnp.cos(x @ w))

    q, x = jq.quantize(normal(40, 40) / 6, "int4"), normal(3, 40)
    assert_runs(fn, q, x, kernels=0, dequantizes=1)
    assert "cosine" not in jax.jit(jq.quantized(fn)).lower(q, x).as_text()


def test_a_jitted_function_is_compiled_once(normal):
    q, x = jq.quantize(normal(40, 40), "int4"), normal(3, 40)
    run = jq.quantized(jax.jit(lambda w, x: layer(x, w)))
    first, second = (jax.make_jaxpr(lambda q: run(q, x))(q).eqns[-1] for _ in range(2))
    assert first.params["jaxpr"] is second.params["jaxpr"]


@jax.custom_vjp
def with_reverse_rule(x, w):
    return x @ w


with_reverse_rule.defvjp(
    lambda x, w: (with_reverse_rule(x, w), (x, w)),
    lambda saved, g: (3 * g @ saved[1].T, 5 * saved[0].T @ g),  # Not the true derivative.
)


@jax.custom_jvp
def with_forward_rule(x, w):
    return x @ w


with_forward_rule.defjvp(lambda p, t: (with_forward_rule(*p), 3 * t[0] @ p[1] + 5 * p[0] @ t[1]))


@pytest.mark.parametrize("custom", [with_reverse_rule, with_forward_rule])
def test_custom_derivatives_keep_their_rules(custom, normal):
    def fn(w, x):
        return custom(x, w)

    x, g = normal(3, 64), normal(3, 6)
    q = quantize_and_check(fn, normal(64, 6) / 8, x, kernels=1)
    w, run = reference.decode(q), jq.quantized(fn)
    dq, dx = jax.grad(lambda q, x: (run(q, x) * g).sum(), (0, 1), allow_int=True)(q, x)
    assert_close(dx, 3 * g @ w.T)
    assert_close(dq.scales[:, 0], (5 * x.T @ g * w / reference.scale_per_weight(q)).sum(0))

    gradient = jax.grad(lambda x: (run(q, x) * g).sum())
    assert not programs.count_calls(gradient, x)["_dequantize"]
    assert_close(jax.vmap(gradient)(np.stack([x, x]))[1], dx)


@pytest.mark.parametrize("custom", [with_reverse_rule, with_forward_rule])
def test_custom_derivatives_inside_a_scan(custom, normal):
    def fn(w, x):
        return lax.scan(lambda x, w: (jax.nn.relu(custom(x, w)), None), x, w)[0]

    quantize_and_check(fn, normal(2, 40, 40) / 6, normal(3, 40), kernels=1)


def test_a_forward_rule_serves_forward_mode(normal):
    q, x, direction = jq.quantize(normal(64, 6), "int4"), normal(3, 64), normal(3, 64)
    _, tangent = jax.jvp(lambda x: jq.quantized(with_forward_rule)(x, q), (x,), (direction,))
    assert_close(tangent, 3 * direction @ reference.decode(q))


def test_a_custom_rule_with_integer_and_unused_results(normal):
    @jax.custom_vjp
    def routed(x, w):
        y = x @ w
        return y, y.argmax(-1), y * 2

    routed.defvjp(lambda x, w: (routed(x, w), w), lambda w, g: (7 * (g[0] + g[2]) @ w.T, None))
    quantize_and_check(lambda w, x: routed(x, w)[0], normal(40, 6) / 6, normal(3, 40), kernels=1)


def test_effects_still_happen(normal):
    seen = []

    def fn(w, x):
        jax.debug.callback(seen.append, w)
        return x @ w

    q = jq.quantize(normal(40, 6), "int8")
    jax.jit(jq.quantized(fn))(q, normal(3, 40))
    jax.effects_barrier()
    assert_close(seen[0], reference.decode(q))


def tensor_parallel(mesh, params, x, **options):
    specs = {"up": P(None, "model"), "down": P("model", None)}

    @jax.shard_map(mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"), **options)
    def block(params, x):
        return lax.psum(layer(x, params["up"]) @ params["down"], "model")

    return block(params, x)


@pytest.mark.parametrize("fmt", [FORMATS[0], FORMATS[7], FORMATS[11]], ids=str)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.sweep
def test_shard_map(fmt, check_vma, backend, normal):
    params = {"up": normal(40, 256) / 6, "down": normal(256, 40) / 16}
    fn = functools.partial(tensor_parallel, make_mesh(), check_vma=check_vma)
    quantize_and_check(fn, params, normal(4, 40), format=fmt, kernels=2, backend=backend)


def test_a_shard_that_cuts_a_group_dequantizes(normal):
    params = {"up": normal(40, 576) / 6, "down": normal(576, 40) / 24}  # Nine groups, four shards.
    fn = functools.partial(tensor_parallel, make_mesh())
    quantize_and_check(fn, params, normal(4, 40), kernels=1, dequantizes=1)


def test_shard_map_over_some_axes(normal):
    mesh = make_mesh()

    def fn(w, x):
        specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
        return jax.shard_map(lambda w, x: x @ w, mesh=mesh, axis_names={"data"}, **specs)(w, x)

    quantize_and_check(fn, normal(64, 8) / 8, normal(4, 64), kernels=1)


def test_shard_map_outside_jit(normal):
    x, params = normal(4, 40), {"up": normal(40, 256) / 6, "down": normal(256, 40) / 16}
    fn = functools.partial(tensor_parallel, make_mesh())
    q = jq.quantize_params(fn, params, x, format="int4")
    want = np.tanh(x @ reference.decode(q["up"])) @ reference.decode(q["down"])
    assert_close(jq.quantized(fn)(q, x), want)


def test_quantized_inside_shard_map(normal):
    x, q = normal(4, 40), jq.quantize(normal(2, 40, 40) / 6, DOUBLE)

    def total(fn, w, x):
        specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
        return jax.shard_map(lambda w, x: fn(w, x)[0], mesh=make_mesh(), **specs)(w, x).sum()

    def evaluate(fn, w):
        return jax.jit(jax.value_and_grad(functools.partial(total, fn), 1))(w, x)

    assert_trees_close(evaluate(jq.quantized(scan_layers), q), evaluate(scan_layers, as_floats(q)))


@pytest.mark.parametrize("depth", [256, 576])
@pytest.mark.parametrize(
    "spec", [P("model"), P(None, "model"), P(P.UNCONSTRAINED, "data")], ids=str
)
@pytest.mark.sweep
def test_sharding_constraints(spec, depth, normal):
    sharding = NamedSharding(make_mesh(), spec)

    def fn(w, x):
        return x @ lax.with_sharding_constraint(w.T, sharding)

    quantize_and_check(fn, normal(16, depth) / 16, normal(4, depth), format=FORMATS[7], kernels=1)


def test_the_shardings_of_an_inner_jit_hold(normal):
    rows, columns = (NamedSharding(make_mesh(), spec) for spec in (P("data"), P(None, "model")))
    fn = jax.jit(lambda w, x: x @ w, in_shardings=(columns, None), out_shardings=rows)
    x, q = normal(4, 64), jq.quantize(normal(64, 16), "int4")
    y = jq.quantized(fn)(q, x)
    assert y.sharding.is_equivalent_to(rows, 2)
    assert_close(y, x @ reference.decode(q))


def test_explicit_mesh_axes(normal):
    def fn(w, x):
        looked_up = w.T.at[jnp.array([1, 9])].get(out_sharding=P())
        return layer(x, w), x @ jax.sharding.reshard(w, P()), looked_up, w.sum(0)

    mesh = make_mesh(AxisType.Explicit)
    x, w = normal(4, 64), normal(64, 16) / 8
    with jax.set_mesh(mesh):
        x, w = jax.device_put((x, w), (P("data"), P(None, "model")))
        q = jq.quantize_params(fn, w, x, format="int4")
        floats = jax.device_put(as_floats(q), w.sharding)
        got, want = jax.jit(jq.quantized(fn))(shard(q, mesh, P(None, "model")), x), fn(floats, x)
    assert_trees_close(got, want)
    chex.assert_trees_all_equal_shapes(got, want)
    assert [jax.typeof(a) for a in got] == [jax.typeof(a) for a in want]


def test_a_while_loop_under_vmap_stops_each_row_in_its_own_time(normal):
    def fn(w, x):
        def row(x, count):
            return lax.fori_loop(0, count, lambda _, x: jnp.tanh(x @ w), x)

        return jax.vmap(row)(x, jnp.array([0, 3, 1]))

    assert_runs(fn, jq.quantize(normal(64, 64) / 8, "int4"), normal(3, 64), kernels=1, grad=False)
