"""Fused attention, against the function as XLA runs it, and against float64."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from harness.reference import assert_close, f64
from jaxquant.native import library
from tests.transform.checks import as_floats, assert_trees_close

pytestmark = pytest.mark.usefixtures("native", "allow_rank_promotion")

LEAST = float(np.finfo(np.float32).min)
# Rows and keys: a decoding step, few rows over several blocks, and prompts with short last blocks.
LENGTHS = [(1, 70), (5, 1100), (37, 37), (150, 200)]


def native_calls(lowered):
    """An emulator is reached through a callback."""
    return len(re.findall(r"custom_call @(jaxquant_attention|\w+_callback)", lowered.as_text()))


def fused_calls(fn, *args, **options):
    return native_calls(jax.jit(jq.quantized(fn, **options)).lower(*args))


def assert_fused(fn, *args, tolerance=1e-5, **options):
    """It is one native call, and is not finite exactly where the function's own result is not."""
    lowered = jax.jit(jq.quantized(fn, **options)).lower(*args)
    assert native_calls(lowered) == 1, jq.explain(fn, *args, **options)
    got, want = lowered.compile()(*args), jax.jit(fn)(*as_floats(args))
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(np.isfinite(f64(got)), is_finite := np.isfinite(f64(want)))
    assert_close(np.where(is_finite, f64(got), 0), np.where(is_finite, f64(want), 0), tolerance)


def attention(change=lambda s: s, softmax=jax.nn.softmax):
    """Of `[heads, length, depth]`."""

    def attend(q, k, v, *others):
        return softmax(change(q @ k.mT, *others)) @ v

    return attend


def positions(s):
    """Of the rows, which come last in the text, and of the keys."""
    rows, keys = s.shape[-2:]
    return keys - rows + jnp.arange(rows)[:, None], jnp.arange(keys)


def causal(s, fill=-jnp.inf):
    row, key = positions(s)
    return jnp.where(key <= row, s, fill)


def window(s):
    row, key = positions(s)
    return jnp.where((row - key < 20) & (row >= key), s, LEAST)


def tril(s):
    rows, keys = s.shape[-2:]
    return jnp.tril(jnp.ones((rows, keys)), keys - rows)


def prefix(s):
    row, key = positions(s)
    return jnp.where((key <= row) | (key < 9), s, -1e9)


def segments(s):
    row, key = positions(s)
    return jnp.where(row // 30 != key // 30, -1e4, s)


def alibi(s):
    row, key = positions(s)
    return causal(s / 4 + jnp.array([0.5, 0.01])[:, None, None] * (key - row))


CHANGES = {
    "none": lambda s: s,
    "causal": lambda s: causal(s / jnp.sqrt(24.0)),
    "a mild fill": lambda s: causal(s, -3.0),
    "window": window,
    "prefix": prefix,
    "segments": segments,
    "tril is zero": lambda s: jnp.where(tril(s) == 0, -jnp.inf, 0.2 * s),
    "added mask": lambda s: s * 0.2 + (1 - tril(s)) * -1e9,
    "subtracted mask": lambda s: s * 0.2 - (1 - tril(s)) * 1e9,
    "added infinities": lambda s: causal(jnp.zeros(s.shape[-2:])) + s,
    "scaled after the mask": lambda s: window(s) * 0.25,
    "soft cap": lambda s: causal(5 * jnp.tanh(s / 5)),
    "wide cap": lambda s: 1000 * jnp.tanh(s / 1000),
    "a scale for each head": lambda s: s * jnp.array([0.1, -0.3])[:, None, None],
    "alibi": alibi,
    "whole rows hidden by infinity": lambda s: jnp.where(
        positions(s)[0] % 7 < 6, causal(s), -jnp.inf
    ),
    "whole rows hidden by a number": lambda s: jnp.where(
        positions(s)[1] < positions(s)[0] - 80, s, LEAST
    ),
}


@pytest.fixture
def qkv(normal):
    def make(rows, keys, depth=24, value_depth=40):
        return normal(2, rows, depth), normal(2, keys, depth), normal(2, keys, value_depth)

    return make


@pytest.mark.parametrize("lengths", [LENGTHS[1], LENGTHS[3]], ids=str)
@pytest.mark.parametrize("name", CHANGES)
def test_hand_written_attention(name, lengths, qkv):
    assert_fused(attention(CHANGES[name]), *qkv(*lengths))


@pytest.mark.parametrize("instructions", ["AVX2", "AVX-512"])
@pytest.mark.parametrize("depths", [(2, 3), (24, 40), (64, 64), (160, 512)], ids=str)
@pytest.mark.parametrize("lengths", [*LENGTHS, (16, 2), (17, 700), (700, 300)], ids=str)
@pytest.mark.sweep
def test_against_float64(lengths, depths, instructions, qkv, monkeypatch):
    monkeypatch.setattr(library, "instructions", lambda: instructions)
    q, k, v = qkv(*lengths, *depths)
    seen = np.arange(lengths[1]) <= np.arange(lengths[0])[:, None] + 40
    weights = np.exp(f64(q) @ f64(k).mT / np.sqrt(depths[0])) * seen
    want = weights / weights.sum(-1, keepdims=True) @ f64(v)
    fn = attention(
        lambda s: jnp.where(jnp.tri(*lengths, 40, bool), s / np.sqrt(depths[0]), -jnp.inf)
    )
    assert fused_calls(fn, q, k, v) == 1
    assert_close(jax.jit(jq.quantized(fn))(q, k, v), want, 3e-6)


@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("shape", ["keys", "rows", "both", "all"])
@pytest.mark.parametrize("kind", ["mask", "bias", "low bias"])
@pytest.mark.sweep
def test_a_mask_or_a_bias_that_is_given(kind, shape, lengths, qkv, normal):
    rows, keys = lengths
    size = {"keys": (2, 1, keys), "rows": (rows, 1), "both": (rows, keys), "all": (2, rows, keys)}
    given = normal(*size[shape])
    given[..., 64:] -= 2 * (np.arange(64, given.shape[-1]) < 900) * 5  # So whole blocks are hidden.
    if kind == "mask":
        fn, given = attention(lambda s, mask: jnp.where(mask, s, LEAST)), given > -1
    else:
        fn = attention(jnp.add)
        given = given if kind == "bias" else np.where(given > -1, given, np.float32(LEAST))
    assert_fused(fn, *qkv(*lengths), given)


@pytest.mark.parametrize("lengths", [(3, 600), (70, 200)], ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", [2, -1], ids=["seen", "hidden"])
@pytest.mark.parametrize("operand", range(3), ids=list("qkv"))
@pytest.mark.parametrize("adds", [False, True])
def test_values_that_are_not_finite_spread_as_in_xla(adds, operand, place, value, lengths, qkv):
    def hide(s):
        seen = jnp.tri(*lengths, 3, bool)
        return s + jnp.where(seen, 0, -jnp.inf) if adds else jnp.where(seen, s, -jnp.inf)

    operands = qkv(*lengths)
    operands[operand][0, place, 5] = value
    assert_fused(attention(hide), *operands)


def test_large_scores_are_not_hidden_by_a_mask_that_is_added(qkv):
    q, k, v = qkv(70, 200)
    k[:, 150] *= 1e4
    assert_fused(
        attention(lambda s: s + jnp.where(jnp.tri(70, 200, 0, bool), 0, -1e4)),
        q,
        k,
        v,
        tolerance=1e-3,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"local_window_size": (9, 2), "scale": 0.4},
        {"query_seq_lengths": np.int32([70, 3]), "key_value_seq_lengths": np.int32([90, 0])},
        {"bias": np.linspace(-2, 2, 6 * 70 * 90, dtype=np.float32).reshape(1, 6, 70, 90)},
        {"mask": np.arange(70 * 90).reshape(70, 90) % 5 > 1, "is_causal": True},
    ],
    ids=lambda options: ",".join(options),
)
def test_the_attention_of_jax_with_grouped_heads(options, normal):
    fn = functools.partial(jax.nn.dot_product_attention, **options)
    assert_fused(fn, normal(2, 70, 6, 16), normal(2, 90, 2, 16), normal(2, 90, 2, 16))


def test_the_attention_of_equinox_under_vmap(normal):
    layer = eqx.nn.MultiheadAttention(2, 32, key=jax.random.key(0))

    def apply(x):
        return jax.vmap(lambda x: layer(x, x, x, mask=jnp.tri(len(x), dtype=bool)))(x)

    assert_fused(apply, normal(3, 40, 32))


@pytest.mark.parametrize("keys", ["htd", "hdt", "thd", "dth"])
@pytest.mark.parametrize("values", ["htd", "hdt", "tdh"])
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.sweep
def test_a_float_cache_in_any_order_with_repeated_heads(keys, values, rows, dtype, normal):
    def attend(q, k, v):
        k, v = (jnp.repeat(a, 3, own.index("h")) for a, own in ((k, keys), (v, values)))
        weights = jax.nn.softmax(causal(jnp.einsum(f"rhd,{keys}->hrt", q, k.astype(q.dtype)) / 8))
        return jnp.einsum(f"hrt,{values}->rhd", weights, v.astype(q.dtype))

    sizes = {"h": 2, "t": 300, "d": 64}
    k, v = (jnp.asarray(normal(*map(sizes.get, own)), dtype) for own in (keys, values))
    assert_fused(attend, normal(rows, 6, 64), k, v)


CACHE_FORMATS = [
    *(jq.Format(f"int{bits}", group_size=32) for bits in (2, 3, 5, 6, 7)),
    *(jq.Format(element, rotate=True) for element in ("int8", "int4", "nf4")),
    jq.Format("int8", group_size="channel", scale_dtype="bfloat16"),
    jq.Format("int4", group_size=16, offset="float"),
    jq.Format("int4", group_size=32, offset="int"),
    jq.Format("fp8_e4m3"),
    jq.Format("fp8_e5m2"),
]


@pytest.mark.parametrize("fmt", CACHE_FORMATS, ids=str)
@pytest.mark.parametrize("order", ["htd", "thd", "hdt"])
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("depth", [64, 80])
@pytest.mark.sweep
def test_a_quantized_cache(fmt, order, rows, depth, normal):
    def attend(q, k, v):
        k, v = (jnp.repeat(a, 3, order.index("h")) for a in (k, v))
        weights = jax.nn.softmax(window(jnp.einsum(f"rhd,{order}->hrt", q, k) / 8))
        return jnp.einsum(f"hrt,{order}->rhd", weights, v)

    shape = [{"h": 2, "t": 300, "d": depth}[axis] for axis in order]
    k, v = (jq.quantize(normal(*shape), fmt, axis=order.index("d")) for _ in "kv")
    assert_fused(attend, normal(rows, 6, depth), k, v)


@pytest.mark.parametrize("fmt", ["int8", "fp8_e4m3", "mxfp4"])
def test_a_hidden_value_of_a_quantized_cache_that_is_not_finite_shows(fmt, qkv):
    q, k, v = qkv(2, 600, 64, 64)
    v[1, 5, 3] = np.nan
    assert_fused(attention(window), q, k, jq.quantize(v, fmt, axis=-1))


def test_a_stack_of_quantized_layers_is_read_where_it_lies(normal):
    def attend(q, k, v):
        return lax.scan(lambda q, cache: (attention(causal)(q, *cache), None), q, (k, v))[0]

    k, v = (jq.quantize(normal(3, 2, 4096, 64) / 4, "int8", axis=-1) for _ in "kv")
    assert_fused(attend, q := normal(2, 1, 64), k, v)
    memory = jax.jit(jq.quantized(attend)).lower(q, k, v).compile().memory_analysis()
    assert memory.temp_size_in_bytes < k.nbytes / 10


@pytest.mark.parametrize("lengths", [(17, 33), (150, 200)], ids=str)
@pytest.mark.parametrize("name", ["causal", "whole rows hidden by a number"])
def test_int8_compute_multiplies_in_bfloat16(name, lengths, unit, qkv):
    def apply(w, q, k, v):
        return attention(CHANGES[name])(q, k, v) + w.sum()

    # Queries and keys that bfloat16 holds exactly leave only the rounding of weights and values.
    q, k, v = (a.astype(jnp.bfloat16).astype(np.float32) for a in qkv(*lengths, 80, 72))
    args = jq.quantize(np.zeros((32, 32), np.float32), "int8"), q / 4, k, v
    assert f"fused, in {unit}" in jq.explain(apply, *args, compute="int8")
    assert_fused(apply, *args, compute="int8", tolerance=4e-3)
    assert_fused(apply, *args)


def test_bfloat16_activations_are_nearer_to_float32_than_xla_is(unit, qkv):
    fn, args = attention(CHANGES["causal"]), [jnp.asarray(a, jnp.bfloat16) for a in qkv(150, 200)]
    want = fn(*(a.astype(jnp.float32) for a in args))
    ours, theirs = (np.std(f64(jax.jit(own)(*args)) - want) for own in (jq.quantized(fn), fn))
    assert f"fused, in {unit}" in jq.explain(fn, *args)
    assert ours < theirs


@pytest.mark.parametrize("name", ["causal", "window", "tril is zero", "added mask", "segments"])
def test_temporaries_grow_with_the_length_and_not_its_square(name):
    x = jax.ShapeDtypeStruct((2, 8192, 24), np.float32)
    fn = jq.quantized(attention(CHANGES[name]))
    assert jax.jit(fn).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes < 8192 * 400


def by_hand(s):
    powers = jnp.exp(s - s.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


WRAPPERS = {
    "softmax by hand": lambda fn: attention(causal, by_hand),
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda fn: jax.vmap(fn),
    "scan": lambda fn: lambda *args: lax.map(lambda own: fn(*own), args),
    "cond": lambda fn: lambda *args: lax.cond(args[0].sum() < 1e9, fn, lambda q, k, v: v, *args),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_it_is_found_inside_other_functions_and_its_gradients_are_right(name, qkv):
    fn, args = WRAPPERS[name](attention(causal)), qkv(37, 37)
    assert_fused(fn, *args)

    def gradients(fn):
        return jax.jit(jax.grad(lambda args: jnp.sin(fn(*args)).sum()))(args)

    assert_trees_close(gradients(jq.quantized(fn)), gradients(fn))


@pytest.mark.parametrize("is_reverse", [False, True])
def test_a_custom_derivative_of_the_softmax_is_kept(is_reverse, qkv):
    if is_reverse:
        softmax = jax.custom_vjp(by_hand)
        softmax.defvjp(lambda s: (by_hand(s), None), lambda _, g: (3 * g,))
    else:
        softmax = jax.custom_jvp(by_hand)
        softmax.defjvp(lambda primals, tangents: (by_hand(*primals), 3 * tangents[0]))
    fn, args = attention(softmax=softmax), qkv(5, 9)
    assert_fused(fn, *args)
    assert_trees_close(
        *(jax.grad(lambda q, f=f: f(q, *args[1:]).sum())(args[0]) for f in (jq.quantized(fn), fn))
    )


def test_it_runs_outside_jit_and_under_vmap_and_export(qkv):
    fn, args = attention(causal), qkv(5, 9)
    exported = jax.export.export(jax.jit(jq.quantized(fn)))(*args)
    for run in (jq.quantized(fn), jax.vmap(jq.quantized(fn)), exported.call):
        assert_close(run(*args), fn(*args))


def test_other_platforms_and_several_devices_get_the_function_as_it_was_written(qkv):
    fn, args = attention(causal), qkv(5, 9)
    traced = jax.jit(jq.quantized(fn)).trace(*args)
    for platform in ("cuda", "tpu"):
        assert "jaxquant_attention" not in traced.lower(lowering_platforms=(platform,)).as_text()
    mesh = jax.make_mesh((2,), ("heads",), (jax.sharding.AxisType.Auto,))
    sharded = jax.device_put(args, jax.NamedSharding(mesh, jax.P("heads")))
    assert fused_calls(fn, *sharded) == fused_calls(fn, *args, backend="jnp") == 0
    assert_close(jax.jit(jq.quantized(fn))(*sharded), fn(*args))


def with_weights(q, k, v):
    weights = jax.nn.softmax(q @ k.mT)
    return weights @ v + weights.max()


UNKNOWN = {
    "come from `sin`": attention(jnp.sin),
    "`mul` comes between": attention(softmax=lambda s: jax.nn.softmax(s) * 2),
    "not a plain one over the keys": attention(softmax=lambda s: jax.nn.softmax(s, axis=-2)),
    "largest score taken off": attention(
        softmax=lambda s: jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True)
    ),
    "also used for something else": with_weights,
    "computed from its scores": attention(lambda s: jnp.where(s > 0, s, -1.0)),
    "more than one value": attention(lambda s: causal(s, jnp.linspace(0, 1, 9))),
}


@pytest.mark.parametrize("reason", UNKNOWN)
def test_an_unknown_pattern_runs_as_it_was_written_and_explain_says_why(reason, qkv):
    fn, args = UNKNOWN[reason], qkv(9, 9)
    assert reason in jq.explain(fn, *args)
    assert fused_calls(fn, *args) == 0
    assert_close(jax.jit(jq.quantized(fn))(*args), fn(*args))


def test_scores_that_are_printed_are_printed_once(qkv, capsys):
    fn = attention(lambda s: (jax.debug.print("largest {}", s.max()), s)[1])
    jax.block_until_ready(jax.jit(jq.quantized(fn))(*qkv(9, 9)))
    jax.effects_barrier()
    assert capsys.readouterr().out.count("largest") == 1
    assert "also used for something else" in jq.explain(fn, *qkv(9, 9))


def test_weights_that_are_returned_keep_attention_from_being_fused(qkv):
    def attend(q, k, v):
        weights = jax.nn.softmax(q @ k.mT)
        return weights @ v, weights

    assert "also used for something else" in jq.explain(attend, *qkv(9, 9))


def test_a_softmax_that_sums_the_wrong_way_round_is_not_fused(qkv):
    def transposed_total(s):
        powers = jnp.exp(s - s.max(-1, keepdims=True))
        return powers / powers.sum(-1)[:, None]

    assert fused_calls(attention(softmax=transposed_total), *qkv(9, 9)) == 0


def test_explain_names_a_cache_that_keeps_attention_from_being_fused(qkv):
    q, k, v = qkv(2, 64, 64, 64)
    args = q, jq.quantize(k, "int8", axis=-1), jq.quantize(v, "int8", axis=1)
    assert "being fused, because its groups do not run along" in jq.explain(attention(), *args)
    assert_close(jq.quantized(attention())(*args), attention()(*as_floats(args)), 1e-4)
