"""Which results of a function with `state_argnums` come back packed, and in which format."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from harness.reference import assert_close, decode, relative_error
from tests.transform.checks import as_floats, assert_trees_close, is_quantized


def on_state(fn, **options):
    return jax.jit(jq.quantized(fn, state_argnums=0, **options))


def keys_and_values(normal):
    return tuple(jq.quantize(normal(8, 64), fmt, axis=-1) for fmt in ("int8", "int4"))


OUTPUTS = {
    "attention": lambda c, x: jax.nn.softmax(x @ c.T) @ c,
    "lookup": lambda c, x: c[jnp.arange(len(x)) % 8],
    "unrelated": lambda c, x: x * c.sum(),
    "a part": lambda c, x: c[:4],
}


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("rows", [32, 8])
@pytest.mark.sweep
def test_the_output_of_a_read_only_cache_is_float(name, rows, normal):
    (cache, _), x = keys_and_values(normal), normal(rows, 64)
    y = on_state(OUTPUTS[name])(cache, x)
    assert not is_quantized(y)
    assert_close(y, OUTPUTS[name](as_floats(cache), x))


@pytest.mark.parametrize("pack", [tuple, lambda pair: dict(zip("kv", pair, strict=True))])
def test_keys_and_values_keep_their_formats_in_any_order(pack, normal):
    def step(state, row):
        k, v = (a.at[3].set(row) for a in jax.tree.leaves(state))
        return pack((v, k))

    k, v = keys_and_values(normal)
    new = on_state(step)(pack((k, v)), normal(64))
    for got, old in zip(jax.tree.leaves(new, is_leaf=is_quantized), (v, k), strict=True):
        assert got.format == old.format
        np.testing.assert_array_equal(decode(got)[4:], decode(old)[4:])


@pytest.mark.parametrize("choose", [jnp.where, lambda p, a, b: lax.cond(p, lambda: a, lambda: b)])
@pytest.mark.sweep
def test_a_choice_between_two_formats_rounds_neither(choose, normal):
    k, v = keys_and_values(normal)
    step = on_state(lambda state, p: (choose(p, *state), choose(p, *state[::-1])))
    assert_trees_close(step((k, v), False), as_floats((v, k)), 1e-6)


ACCUMULATIONS = {
    "whole": lambda c, x: c * 0.999 + x,
    "rows": lambda c, x: c.at[2:].set(c[2:] * 0.999 + x[2:]),
    "added rows": lambda c, x: c.at[2:].add(x[2:]),
    "where": lambda c, x: jnp.where(jnp.arange(8)[:, None] > 1, c * 0.999 + x, c),
    "cond": lambda c, x: lax.cond(x.sum() > 0, lambda: c * 0.999 + x, lambda: c),
    "joined": lambda c, x: jnp.concatenate([c[:1], c[1:] + x[1:]]),
    "in a loop": lambda c, x: lax.fori_loop(0, 8, lambda i, c: c.at[i].set(c[i] + x[i]), c),
    "decayed first": lambda c, x: (c * 0.999).at[0].set(c[0] + x[0]),
    "a product": lambda c, x: c.at[2:].set(c[2:] @ (0.999 * jnp.eye(64)) + x[2:]),
    "each column": lambda c, x: c.at[2:].set(c[2:] * (1 - x[:1])),
}


@pytest.mark.parametrize("name", ACCUMULATIONS)
@pytest.mark.filterwarnings("ignore:state_argnums=.* does nothing")
@pytest.mark.sweep
def test_small_changes_add_up(name, normal):
    (cache, _), x = keys_and_values(normal), np.abs(normal(8, 64)) / 1000
    step, in_floats = on_state(ACCUMULATIONS[name]), jax.jit(ACCUMULATIONS[name])
    with pytest.warns(UserWarning, match="comes back as floats.*Pass that array in floats"):
        got = step(cache, x)
    want = in_floats(as_floats(cache), x)
    for _ in range(499):
        got, want = step(got, x), in_floats(want, x)
    assert_close(got, want, 1e-4)


def test_small_changes_add_up_inside_a_loop_that_returns_no_state(normal):
    def total(c, x):
        return lax.fori_loop(0, 500, lambda _, c: c.at[0].set(c[0] * 0.999 + x), c).sum(0)

    (cache, _), x = keys_and_values(normal), normal(64) / 1000
    with pytest.warns(UserWarning, match="is decoded"):
        assert_close(on_state(total)(cache, x), total(as_floats(cache), x), 1e-4)


def test_state_that_only_decays_stays_packed(normal):
    _, cache = keys_and_values(normal)
    step = jq.quantized(lambda c: c * 0.999, state_argnums=0)
    got = lax.fori_loop(0, 500, lambda _, c: step(c), cache)
    assert_close(decode(got), decode(cache) * 0.999**500, 1e-4)
    narrow = jq.quantize(normal(8, 64), jq.Format("int8", scale_dtype="bfloat16"), axis=-1)
    with pytest.warns(UserWarning, match="comes back as floats"):
        assert_close(step(narrow), decode(narrow) * 0.999)


def test_an_accumulator_leaves_the_cache_beside_it_packed(normal):
    def step(state, x):
        return {"k": state["k"].at[0].set(x), "sum": state["sum"] + x[None]}

    state = dict(zip(("k", "sum"), keys_and_values(normal), strict=True))
    with pytest.warns(UserWarning, match="The state at 'sum' is decoded"):
        new = on_state(step)(state, normal(64))
    assert list(map(is_quantized, new.values())) == [True, False]


def test_a_stacked_cache_whose_rows_come_from_attention_stays_packed(normal):
    def step(cache, x):
        for i in range(2):
            cache = cache.at[i, 0].set(x)
            x = x + jax.nn.softmax(cache[i] / 8 @ x) @ cache[i]
        return x, cache

    cache = jq.quantize(normal(2, 8, 64), "int8", axis=-1)
    types = jax.eval_shape(on_state(step), cache, normal(64))
    assert jax.tree.structure(types[1]) == jax.tree.structure(cache)


def test_new_values_take_the_format_of_the_name_that_they_replace(normal):
    state, x = dict(zip("kv", keys_and_values(normal), strict=True)), normal(8, 64)
    y, new = on_state(lambda state, x: (x * 2, {"v": x + 1, "k": x}))(state, x)
    assert not is_quantized(y)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert relative_error(decode(new["k"]), x) < 0.01
    # No name tells these apart, and either format might be the wrong one.
    by_position = jax.eval_shape(on_state(lambda state, x: (x + 1, x)), tuple(state.values()), x)
    assert not any(map(is_quantized, by_position))


def test_a_cache_that_is_cropped_or_split_stays_packed(normal):
    state = {"k": jq.quantize(normal(2, 8, 64), "int8", axis=-1)}
    cropped = jax.eval_shape(on_state(lambda state: {"k": state["k"][:, :5]}), state)
    layers = jax.eval_shape(on_state(lambda state: list(state["k"])), state)
    assert all(map(is_quantized, [cropped["k"], *layers]))
