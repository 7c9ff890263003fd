import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from harness import reference
from harness.reference import FORMATS, assert_close

SHAPES = [
    ((40,), (40, 6)),
    ((40,), (40,)),
    ((3, 40), (40,)),
    ((2, 3, 5, 40), (40, 6)),
    ((5, 40), (3, 40, 6)),
    ((40,), (3, 40, 6)),
    ((3, 5, 40), (3, 40, 6)),
    ((4, 1, 5, 40), (3, 40, 6)),
    ((3, 4, 5, 40), (3, 1, 40, 6)),
    ((0, 40), (40, 6)),
    ((3, 0), (0, 6)),
    ((3, 40), (40, 0)),
    ((0, 5, 40), (0, 40, 6)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
@pytest.mark.sweep
def test_shapes_follow_numpy(left, right, backend, normal):
    a, b = normal(*left), normal(*right)
    qa, qb = jq.quantize(a, FORMATS[3], axis=-1), jq.quantize(b, FORMATS[3])
    assert_close(jq.matmul(a, qb, backend=backend), a @ reference.decode(qb))
    assert_close(jq.matmul(qa, b, backend=backend), reference.decode(qa) @ b)


@pytest.mark.parametrize(
    "options", [{"axis": 0}, {"axis": 2}, {"axis": (1, 2)}, {"axis": 1, "batch_dims": 0}], ids=str
)
@pytest.mark.parametrize("fmt", [FORMATS[4], FORMATS[7]], ids=str)
@pytest.mark.sweep
def test_any_quantized_axis_gives_the_right_product(fmt, options, normal):
    x, q = normal(5, 40), jq.quantize(normal(3, 40, 6), fmt, **options)
    assert_close(x @ q, x @ reference.decode(q))


def test_explain_says_when_it_must_dequantize(normal):
    x, q = normal(5, 40), jq.quantize(normal(3, 40, 6), "int8", axis=0)
    assert jq.explain(x, q).startswith("dequantize, then multiply, because")
    with pytest.raises(ValueError, match=r"backend='native' cannot run.*axis=1"):
        jq.matmul(x, q, backend="native")


class TestOperators(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_either_side(self):
        rng = np.random.default_rng(0)
        x, w = rng.standard_normal((5, 40), np.float32), rng.standard_normal((40, 6), np.float32)
        q = jq.quantize(w, "nf4")
        want = x @ reference.decode(q)
        assert_close(self.variant(lambda x, q: x @ q)(x, q), want)
        assert_close(self.variant(lambda x, q: q.T @ x.T)(x, q), want.T)


@pytest.mark.parametrize("in_axes", [(0, None), (1, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("compute", [None, "int8"])
@pytest.mark.sweep
def test_vmap(in_axes, compute, backend, normal):
    xs, qs = normal(3, 3, 70), jq.quantize(normal(3, 70, 6), FORMATS[3])

    def pick(i):
        q = jax.tree.map(lambda leaf: leaf[0 if in_axes[1] is None else i], qs)
        return xs[0] if in_axes[0] is None else xs.take(i, in_axes[0]), q

    def want(x, q):
        return reference.int8_product(x, q) if compute else x @ reference.decode(q)

    args = [
        one if axis is None else many
        for one, many, axis in zip(pick(0), (xs, qs), in_axes, strict=True)
    ]
    got = jax.vmap(functools.partial(jq.matmul, compute=compute, backend=backend), in_axes)(*args)
    assert_close(got, np.stack([want(*pick(i)) for i in range(3)]))


def test_nested_vmap_and_scan(backend, normal):
    x, q = normal(4, 2, 40), jq.quantize(normal(3, 40, 40), "int4")
    matmul, w = functools.partial(jq.matmul, backend=backend), reference.decode(q)
    every_pair = jax.vmap(jax.vmap(matmul, (None, 0)), (0, None))
    assert_close(every_pair(x, q), np.einsum("amk,bkn->abmn", x, w))
    chained = jax.lax.scan(lambda x, q: (matmul(x, q), None), x, q)[0]
    assert_close(chained, x @ w[0] @ w[1] @ w[2])


@pytest.mark.parametrize(
    "fmt", [FORMATS[2], FORMATS[3], jq.Format("nf4", double_quant=2**40)], ids=str
)
@pytest.mark.sweep
def test_strict_jax_settings(fmt, normal):
    x, w = normal(2, 333), normal(333, 5)
    with jax.checking_leaks(), jax.numpy_dtype_promotion("strict"):
        q = jq.quantize(w, fmt)
        assert_close(x @ q, x @ reference.decode(q))
        assert_close(jq.matmul(x, q, backend="jnp"), x @ reference.decode(q))


def test_64_bit_mode(backend, normal):
    x, w = normal(5, 1100), normal(1100, 75)
    with jax.enable_x64():
        q = jq.quantize(w, FORMATS[3])
        assert_close(jq.matmul(x, q, backend=backend), x @ reference.decode(q))
        with pytest.raises(TypeError, match=r"x\.dtype=float64"):
            jq.matmul(x.astype(np.float64), q)


@pytest.mark.parametrize("call", [jq.matmul, jq.explain])
@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((2, 41)), {}, r"\(2, 41\) and \(3, 40, 6\).*\(41\).*\(40\)"),
        (np.ones((2, 5, 40)), {}, "must broadcast"),
        (np.ones(()), {}, "at least one axis"),
        (np.ones((2, 40), np.int32), {}, "x.dtype=int32.*float32"),
        ([1.0] * 40, {}, "x must be an array, not list"),
        (np.ones((2, 40)), {"compute": "int4"}, "compute='int4'.*None or 'int8'"),
        (np.ones((2, 40)), {"backend": "cuda"}, "backend='cuda'.*'jnp'"),
    ],
)
def test_bad_arguments_are_named(call, x, options, message, normal):
    with pytest.raises((TypeError, ValueError), match=message):
        call(x, jq.quantize(normal(3, 40, 6), "int4"), **options)


def test_other_errors(normal):
    x = normal(8, 8)
    q = jq.quantize(x, "int8")
    for pair in ((x, x), (q, q)):
        with pytest.raises(TypeError, match="one QArray and one array"):
            jq.matmul(*pair)
    with pytest.raises(ValueError, match=r"compute='int8' cannot apply.*axis=0"):
        jq.matmul(x, q.T, compute="int8")
    with pytest.raises(TypeError, match="preferred_element_type=int32"):
        jq.matmul(x, q, preferred_element_type=jnp.int32)


@pytest.mark.parametrize("leaf", ["codes", "scales", "offsets", "block_scales", "centre"])
def test_mismatched_leaves_raise(leaf, backend, normal):
    q = jq.quantize(normal(2, 200, 9), FORMATS[3])
    broken = jax.tree.map_with_path(lambda path, a: a[:1] if path[0].name == leaf else a, q)
    with pytest.raises(ValueError, match="leaves of this QArray do not belong together"):
        jq.matmul(normal(3, 200), broken, backend=backend)
    with pytest.raises(ValueError, match="leaves of this QArray do not belong together"):
        jq.dequantize(broken)


def test_casting_the_leaves_is_caught(normal):
    q = jax.tree.map(lambda a: a.astype(jnp.bfloat16), jq.quantize(normal(64, 8), "int4"))
    with pytest.raises(ValueError, match="codes has dtype bfloat16"):
        normal(3, 64) @ q
