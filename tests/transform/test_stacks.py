"""The native kernel reads a layer inside its stack, and XLA makes no copy of it."""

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
from tests.transform.checks import as_floats, assert_runs, assert_trees_close
from tests.transform.test_nested import layer, with_reverse_rule

pytestmark = pytest.mark.usefixtures("native")


def scan(w, x, layer=layer, **options):
    return lax.scan(lambda x, w: (layer(x, w), None), x, w, **options)[0]


def experts(x, w):
    return jnp.tanh(jnp.einsum("erk,ekn->ern", jnp.stack([x, -x / 2]), w)).sum(0)


# name: (function, the stack's axes, number of products)
USES = {
    "scan": (scan, (3,), 1),
    "backwards": (lambda w, x: scan(w, x, reverse=True), (3,), 1),
    "transposed": (lambda w, x: scan(w, x, lambda x, w: layer(x, w.T)), (3,), 1),
    "jit and remat": (lambda w, x: scan(w, x, jax.checkpoint(jax.jit(layer))), (3,), 1),
    "scan of scans": (lambda w, x: scan(w, x, lambda x, w: scan(w, x)), (2, 3), 1),
    "experts": (lambda w, x: scan(w, x, experts), (3, 2), 1),
    "fori_loop": (lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x), (3,), 1),
    "python loop": (lambda w, x: layer(layer(x, w[2, 1]), w[1, 0]), (3, 2), 2),
    "index past the end": (lambda w, x: layer(x, w[7 + x[0].argmax()]), (3,), 1),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.sweep
def test_no_layer_is_copied(name, normal):
    fn, stack, kernels = USES[name]
    q, x = jq.quantize(normal(*stack, 256, 256) / 16, FORMATS[3]), normal(1, 256)
    assert_runs(fn, q, x, kernels=kernels)
    assert programs.temporary_bytes(jq.quantized(fn), q, x) < 256 * 256 / 4


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.sweep
def test_every_leaf_is_read_at_its_layer(fmt, normal):
    w = normal(3, 100, 100) * np.float32([0.05, 0.1, 0.2])[:, None, None]
    q, x = jq.quantize(w, fmt), normal(2, 100)
    want = reference.f64(x)
    for matrix in reference.decode(q):
        want = np.tanh(want @ matrix)
    assert_close(jq.quantized(scan)(q, x), want)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: experts(x, w[:, 1]),
        lambda w, x: experts(x, w[1].reshape(2, 2, 64, 64)[:, 1]),
        lambda w, x: jnp.einsum("rk,ekn->ren", x, w[1]),
        lambda w, x: x @ w[1, 2][:, 8:40],
    ],
    ids=["inner axis", "every other", "experts as channels", "some channels"],
)
@pytest.mark.sweep
def test_slices_that_are_not_whole_neighbouring_matrices(fn, normal):
    assert_runs(fn, jq.quantize(normal(2, 4, 64, 64) / 8, "int4"), normal(3, 64), kernels=1)


@pytest.mark.parametrize("axes", [(None, 0), (0, None), (0, 0)])
def test_vmap(axes, normal):
    def fn(w, x):
        return scan(w, x, experts)

    w, x = normal(2, 3, 2, 256, 256) / 16, normal(2, 1, 256)
    q, x = jq.quantize(w[0] if axes[0] is None else w, "int4"), x[0] if axes[1] is None else x
    run = jax.vmap(jq.quantized(fn), axes)
    assert_close(run(q, x), jax.vmap(fn, axes)(as_floats(q), x))
    if axes[0] is None:
        assert programs.temporary_bytes(run, q, x) < 256 * 256 / 2


def test_adapters_leave_the_stack_in_place(normal):
    q, x = jq.quantize(normal(3, 256, 256) / 16, "int4"), normal(1, 256)
    adapters = jax.tree.map(lambda a: a + 0.01, jq.lora.init(jax.random.key(0), q, rank=1))
    adapted = jq.lora.attach(q, adapters)
    assert_close(jq.quantized(scan)(adapted, x), scan(jq.lora.merge(q, adapters), x))
    assert programs.temporary_bytes(jq.quantized(scan), adapted, x) < 256 * 256 / 4


@pytest.mark.parametrize("body", [layer, jax.checkpoint(layer), jax.jit(with_reverse_rule)])
def test_a_gradient_does_not_save_the_stack_for_each_layer(body, normal):
    q, x = jq.quantize(normal(8, 256, 256) / 16, "int4"), normal(1, 256)
    saved = programs.residuals(lambda x: jq.quantized(lambda w, x: scan(w, x, body))(q, x), x)
    assert max(a.size for a in saved) <= q.codes.size


def test_the_scales_get_their_gradient(normal):
    q, x = jq.quantize(normal(3, 64, 64) / 8, "int4"), normal(2, 64)
    dq = jax.grad(lambda q: jq.quantized(scan)(q, x).sum(), allow_int=True)(q)
    dw = jax.grad(lambda w: scan(w, x).sum())(as_floats(q))
    levels = reference.decode(q) / reference.scale_per_weight(q)
    assert_close(dq.scales[..., 0], (dw * levels).sum(1))


def test_on_several_devices_the_stack_is_not_gathered(normal):
    q, x = jq.quantize(normal(3, 256, 256) / 16, "int4"), normal(2, 256)
    sharding = NamedSharding(make_mesh(), P(None, None, "model"))
    sharded = jax.device_put(q, jq.shardings(q, sharding))
    assert_trees_close(jax.jit(jq.quantized(scan))(sharded, x), scan(as_floats(q), x))
    assert "u16" not in programs.moved_dtypes(jq.quantized(scan), sharded, x)
