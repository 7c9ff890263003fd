"""`state_argnums`: writes to a quantized cache, against the same function on floats.

New rows are made of values that their format holds exactly, so the two must agree closely.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxquant as jq
from harness import programs, reference
from harness.reference import assert_close
from jaxquant import Format
from tests.transform.checks import as_floats, assert_trees_close, is_quantized

ROTATED = Format("int8", rotate=True)
FORMATS = [
    ROTATED,
    Format("int4", group_size=32, rotate=True),
    Format("int4", group_size=32, offset="float"),
    Format("fp8_e4m3"),
    Format("int6", group_size=16),
    Format("int8", group_size="channel", scale_dtype="bfloat16"),
]
B, T, H, D = 2, 12, 3, 64


def exact(values, fmt=ROTATED, axis=-1):
    return as_floats(jq.quantize(values, fmt, axis=axis))


def assert_like_floats(fn, cache, *args, kernels=0, decodes=0, tolerance=5e-5, **options):
    """`fn` returns something, and the new cache."""
    run = jq.quantized(fn, state_argnums=0, **options)
    got = jax.jit(run)(cache, *args)
    assert jax.tree.structure(got[1]) == jax.tree.structure(cache)
    assert_trees_close(as_floats(got), jax.jit(fn)(as_floats(cache), *args), tolerance)
    calls = programs.count_calls(run, cache, *args)
    assert (calls["quantized_product"], calls["_dequantize"]) == (kernels, decodes)
    return got[1]


def update(cache, row, at):
    return lax.dynamic_update_slice_in_dim(cache, row, at, axis=1)


def is_at(at):
    return (jnp.arange(T) == at)[None, :, None, None]


# Each writes `row[B, 1, H, D]` into `cache[B, T, H, D]`.
WRITES = {
    "dynamic_update_slice": update,
    "at": lambda c, row, at: c.at[:, at].set(row[:, 0]),
    "at, clipped": lambda c, row, at: c.at[:, at].set(row[:, 0], mode="clip"),
    "at a slice": lambda c, row, at: c.at[:, 3:4].set(row),
    "at one head": lambda c, row, at: c.at[1, at, 2].set(row[0, 0, 0]),
    "at each position": lambda c, row, at: c.at[jnp.arange(B), at + jnp.arange(B)].set(row[:, 0]),
    "zeros": lambda c, row, at: c.at[0].set(0.0),
    "vmap": lambda c, row, at: jax.vmap(lax.dynamic_update_slice_in_dim, (0, 0, 0, None))(
        c, row, at + jnp.arange(B), 0
    ),
    "where": lambda c, row, at: jnp.where(is_at(at), row, c),
    "where, on a whole iota": lambda c, row, at: jnp.where(
        lax.broadcasted_iota(jnp.int32, c.shape, 1) != at, c, jnp.broadcast_to(row, c.shape)
    ),
    "where, to clear": lambda c, row, at: jnp.where(is_at(at), 0, c),
    "where, on a scalar": lambda c, row, at: jnp.where(at > 2, update(c, row, at), c),
    "concatenate": lambda c, row, at: jnp.concatenate([c, row], axis=1),
    "a sliding window": lambda c, row, at: jnp.concatenate([c[:, 1:], row], axis=1),
    "roll": lambda c, row, at: jnp.roll(c, -1, axis=1).at[:, -1:].set(row),
    "flipped": lambda c, row, at: update(c[:, ::-1], row, at),
    "padded": lambda c, row, at: jnp.pad(update(c, row, at), ((0, 0), (1, 2), (0, 0), (0, 0))),
    "halved": lambda c, row, at: update(c * 0.5, row, at),
    "transposed": lambda c, row, at: c.T.at[:, :, at].set(row[:, 0].T).T,
    "flattened": lambda c, row, at: c.reshape(-1, D).at[at].set(row[0, 0, 0]).reshape(c.shape),
    "beams reordered": lambda c, row, at: update(c[jnp.array([1, 1])], row, at),
    "beams repeated": lambda c, row, at: jnp.repeat(update(c, row, at), 2, axis=0),
    "rows copied": lambda c, row, at: c.at[jnp.array([0]), 4:6].set(c[1:, :2]),
    "jit": jax.jit(update),
    "remat": jax.checkpoint(update),
    "cond": lambda c, row, at: lax.cond(at > 2, lambda: update(c, row, at), lambda: c),
    "cond, to clear": lambda c, row, at: lax.cond(at > 2, lambda: jnp.zeros_like(c), lambda: c),
    "scan": lambda c, row, at: lax.scan(lambda c, i: (update(c, row, i), 0), c, jnp.arange(3))[0],
    "while": lambda c, row, at: lax.fori_loop(1, at % 7, lambda i, c: update(c, row, i), c),
    "scanned": lambda c, row, at: lax.map(lambda a: a[0].at[at].set(a[1][0]), (c, row)),
    "stacked": lambda c, row, at: jnp.stack([c[i].at[at].set(row[i, 0]) for i in range(B)]),
}


@pytest.mark.parametrize("name", WRITES)
def test_every_way_to_write(name, normal):
    cache, row = jq.quantize(normal(B, T, H, D), ROTATED, axis=-1), exact(normal(B, 1, H, D))
    assert_like_floats(lambda *args: (0.0, WRITES[name](*args)), cache, row, np.int32(5))


@pytest.mark.parametrize("at", [-1, -40, T, 2**31 - 2])
@pytest.mark.parametrize("name", list(WRITES)[:9])
@pytest.mark.sweep
def test_a_position_out_of_range(name, at, normal):
    cache, row = jq.quantize(normal(B, T, H, D), ROTATED, axis=-1), exact(normal(B, 1, H, D))
    assert_like_floats(lambda *args: (0.0, WRITES[name](*args)), cache, row, np.int32(at))


@pytest.mark.parametrize("name", ["dynamic_update_slice", "at", "vmap", "where", "concatenate"])
@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.sweep
def test_a_write_is_what_quantize_would_have_stored(fmt, name, normal):
    old, row, write = normal(B, T, H, 40), normal(B, 1, H, 40), WRITES[name]
    quantize = functools.partial(jq.quantize, format=fmt, axis=-1)
    got = jq.quantized(write, state_argnums=0)(quantize(old), row, np.int32(5))
    assert_close(reference.decode(got), reference.decode(quantize(write(jnp.array(old), row, 5))))


@pytest.mark.parametrize("name", ["dynamic_update_slice", "at", "vmap", "where", "scan"])
def test_only_new_rows_are_quantized_and_in_place(name):
    cache = jq.zeros_like(jax.ShapeDtypeStruct((B, 4096, H, D), jnp.float32), ROTATED, axis=-1)

    def write(cache, row, at):
        if name == "where":
            return jnp.where((jnp.arange(4096) == at)[None, :, None, None], row, cache)
        return WRITES[name](cache, row, at)

    run = jax.jit(jq.quantized(write, state_argnums=0), donate_argnums=0)
    memory = run.lower(cache, jnp.ones((B, 1, H, D)), 5).compile().memory_analysis()
    assert memory.alias_size_in_bytes == cache.nbytes
    assert memory.temp_size_in_bytes < cache.nbytes / 50


def attend(q, k, v, at, spec="bthd"):
    scores = jnp.einsum(f"bhd,{spec}->bht", q, k) / 8
    is_seen = lax.broadcasted_iota(jnp.int32, scores.shape, 2) <= at
    return jnp.einsum(f"bht,{spec}->bhd", jax.nn.softmax(jnp.where(is_seen, scores, -1e9)), v)


def both(change, spec="bthd"):
    return lambda q, k, v, at: attend(q, change(k), change(v), at, spec)


def repeated(a):
    return jnp.repeat(a, 2, axis=2)


def with_groups(q, k, v, at):
    k, v = (a.swapaxes(1, 2)[:, :, None] for a in (k, v))
    weights = jax.nn.softmax(q.reshape(B, H, 2, 1, D) @ k.mT)
    return weights @ v


# `q` has twice the heads of the cache.
READS = {
    "repeat": both(repeated),
    "tile": both(lambda a: jnp.tile(a, (1, 1, 2, 1))),
    "broadcast": both(
        lambda a: jnp.broadcast_to(a[:, :, :, None], (B, T, H, 2, D)).reshape(B, T, -1, D)
    ),
    "heads first": both(lambda a: jnp.repeat(a.swapaxes(1, 2), 2, axis=1), "bhtd"),
    "a slice": both(lambda a: repeated(a[:, :7])),
    "a slice of the repeat": both(lambda a: repeated(a)[:, :7]),
    "a window": lambda q, k, v, at: both(
        lambda a: repeated(lax.dynamic_slice_in_dim(a, at - 3, 4, axis=1))
    )(q, k, v, at),
    "one head for all": both(lambda a: jnp.repeat(a[:, :, :1], 2 * H, axis=2)),
    "matmul": with_groups,
    "dot_product_attention": lambda q, k, v, at: jax.nn.dot_product_attention(
        q[:, None], k, v, key_value_seq_lengths=jnp.full(B, at + 1), implementation="xla"
    ),
}


def make_step(read, write=update):
    def step(cache, q, k, v, at):
        cache = {"k": write(cache["k"], k, at), "v": write(cache["v"], v, at)}
        return read(q, cache["k"], cache["v"], at), cache

    return step


def inputs(normal, formats=(ROTATED, FORMATS[1])):
    cache = {
        n: jq.quantize(normal(B, T, H, D), f, axis=-1) for n, f in zip("kv", formats, strict=True)
    }
    rows = (exact(normal(B, 1, H, D), fmt) for fmt in formats)
    return cache, normal(B, 2 * H, D), *rows, np.int32(5)


@pytest.mark.parametrize("name", READS)
@pytest.mark.sweep
def test_attention_reads_the_packed_cache(name, backend, normal):
    assert_like_floats(make_step(READS[name]), *inputs(normal), kernels=2, backend=backend)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@pytest.mark.sweep
def test_attention_in_every_format(fmt, backend, normal):
    step, args = make_step(READS["repeat"]), inputs(normal, (fmt, fmt))
    assert_like_floats(step, *args, kernels=2, backend=backend)


def test_attention_on_every_kernel(kernel, normal):
    tolerance = 10 * reference.tolerance(kernel, jnp.float32)
    step = make_step(READS["repeat"])
    assert_like_floats(step, *inputs(normal), kernels=2, backend=kernel, tolerance=tolerance)


@pytest.mark.parametrize("fmt", FORMATS[:2], ids=str)
def test_heads_side_by_side_in_each_row(fmt, backend, normal):
    def step(cache, q, row):
        cache = update(cache, row, 5)
        heads = repeated(cache.reshape(B, T, H, D))
        return attend(q, heads, heads, 5), cache

    cache, row = jq.quantize(normal(B, T, H * D), fmt, axis=-1), exact(normal(B, 1, H * D), fmt)
    assert_like_floats(step, cache, normal(B, 2 * H, D), row, kernels=2, backend=backend)


@pytest.mark.parametrize("name", ["update", "at", "where"])
def test_keys_whose_last_axis_is_time(name, normal):
    def step(keys, q, key, at):
        if name == "update":
            keys = lax.dynamic_update_slice_in_dim(keys, key, at, axis=2)
        elif name == "at":
            keys = keys.at[..., jnp.array([at])].set(key)
        else:
            keys = jnp.where((jnp.arange(T) == at)[None, None], key, keys)
        return q @ keys, keys

    keys, key = jq.quantize(normal(H, D, T), ROTATED, axis=1), exact(normal(H, D, 1), axis=1)
    assert_like_floats(step, keys, normal(H, 2, D), key, np.int32(5), kernels=1)


def layer(x, cache, row, at):
    cache = update(cache, row, at)
    return x + attend(x, cache, cache, at), cache


def in_a_list(cache, x, rows, at):
    new = []
    for own, row in zip(cache, rows, strict=True):
        x, own = layer(x, own, row, at)
        new.append(own)
    return x, new


def scanned(cache, x, rows, at):
    return lax.scan(lambda x, own: layer(x, *own, at), x, (cache, rows))


def carried(cache, x, rows, at):
    def body(i, carry):
        x, cache = carry
        cache = cache.at[i, :, at].set(rows[i][:, 0])
        return x + attend(x, cache[i], cache[i], at), cache

    return lax.fori_loop(0, len(rows), body, (x, cache))


def put_back(cache, x, rows, at):
    def body(i, carry):
        x, own = layer(carry[0], carry[1][i], rows[i], at)
        return x, carry[1].at[i].set(own)

    return lax.fori_loop(0, len(rows), body, (x, cache))


@pytest.mark.parametrize("model", [in_a_list, scanned, carried, put_back])
def test_a_loop_over_tokens_and_layers(model, normal):
    def decode(cache, x, rows):
        def step(carry, token):
            return model(carry[1], carry[0], *token), None

        return lax.scan(step, (x, cache), (rows, jnp.arange(len(rows))))[0]

    shape = jax.ShapeDtypeStruct((2, B, T, H, D), jnp.float32)
    cache = jq.zeros_like(shape, ROTATED, axis=-1)
    if model is in_a_list:
        cache = [jq.zeros_like(np.empty(shape.shape[1:], "f4"), ROTATED, axis=-1)] * 2
    rows, kernels = exact(normal(4, 2, B, 1, H, D)), 4 if model is in_a_list else 2
    assert_like_floats(decode, cache, normal(B, H, D), rows, kernels=kernels)


@pytest.mark.parametrize("name", ["dynamic_update_slice", "at", "where", "cond", "while"])
@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.sweep
def test_vmap_gives_each_sequence_a_position(name, is_outside, normal):
    def step(cache, q, row, at):
        cache = WRITES[name](cache[None], row[None], at)
        return attend(q[None], cache, cache, at), cache[0]

    cache = jq.quantize(normal(B, T, H, D), ROTATED, axis=-1)
    args = normal(B, H, D), exact(normal(B, 1, H, D)), np.int32([2, 9])
    if not is_outside:
        assert_like_floats(jax.vmap(step), cache, *args, kernels=2)
        return
    got = jax.jit(jax.vmap(jq.quantized(step, state_argnums=0)))(cache, *args)
    assert jax.tree.structure(got[1]) == jax.tree.structure(cache)
    assert_trees_close(as_floats(got), jax.vmap(step)(as_floats(cache), *args), 5e-5)


def test_a_cache_that_grows_from_nothing(normal):
    step = make_step(READS["repeat"], WRITES["concatenate"])
    _, *args = inputs(normal, (ROTATED, ROTATED))
    cache = dict.fromkeys("kv", jq.zeros_like(np.empty((B, 0, H, D), "f4"), ROTATED, axis=-1))
    for length in (1, 2):
        cache = assert_like_floats(step, cache, *args, kernels=2)
        assert cache["k"].shape == (B, length, H, D)


def test_a_16_bit_cache_that_is_widened_for_attention(normal):
    step = make_step(both(lambda a: repeated(a.astype(jnp.float32))))
    cache, q, k, v, at = inputs(normal)
    narrow = functools.partial(jax.tree.map, lambda a: a.astype(jnp.bfloat16))
    cache = {n: jq.quantize(a, ROTATED, axis=-1) for n, a in narrow(as_floats(cache)).items()}
    assert_like_floats(step, cache, q, *narrow((k, v)), at, kernels=2, tolerance=0.02)


@pytest.mark.parametrize("junk", [1e30, -3.4e38])
@pytest.mark.parametrize(
    "fmt", [*FORMATS[:4], Format("int8", group_size="channel"), Format("int4")], ids=str
)
@pytest.mark.sweep
def test_rows_that_are_masked_out_change_nothing(fmt, junk, backend, normal):
    step = jq.quantized(make_step(READS["repeat"]), state_argnums=0, backend=backend)
    # In a group that spans float32's range, `level * scale + offset` needs a fused multiply-add.
    step = jax.jit(step, compiler_options={"xla_backend_optimization_level": 2})
    k, v, (_, *args) = normal(B, T, H, D), normal(B, T, H, D), inputs(normal)
    results = []
    for _ in range(2):
        cache = {"k": jq.quantize(k, fmt, axis=-1), "v": jq.quantize(v, fmt, axis=-1)}
        results.append(step(cache, *args)[0])
        k, v = k.copy(), v.copy()
        k[:, 6], k[:, 7], k[:, 8:], v[:, 6:] = np.nan, np.inf, junk, junk * np.sign(v[:, 6:])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    "change",
    [
        lambda c: jnp.where(c > 0, c, jnp.tanh(c)),
        lambda c: c.at[:, 3].add(1.0),
        lambda c: lax.fori_loop(0, 3, lambda _, c: c + 1, c),
        lambda c: lax.cond(c[0, 0, 0, 0] < 9, lambda: c + 2, lambda: c),
    ],
)
def test_state_that_must_be_decoded_is_still_right(change, normal):
    def step(params, cache):
        return params, {"k": change(cache["k"])}

    cache = {"k": jq.quantize(normal(B, T, H, D), ROTATED, axis=-1)}
    with pytest.warns(UserWarning, match="comes back as floats"):
        _, new = jq.quantized(step, state_argnums=1)(0.0, cache)
    assert_close(new["k"], change(as_floats(cache)["k"]))
    with pytest.warns(UserWarning, match="comes back as floats"):
        assert "dequantized for" in jq.explain(step, 0.0, cache, state_argnums=1)


def test_explain_names_the_writes_and_the_kernels(normal):
    text = jq.explain(make_step(READS["repeat"]), *inputs(normal), state_argnums=0, backend="jnp")
    *lines, attention = [line.split(None, 2) for line in text.splitlines()[:-1]]
    assert attention[2] == "XLA, because the back end jnp was asked for by name"
    uses = [(path, use[:5]) for path, _, use in lines]
    assert uses == [("k", "write"), ("k", "jnp ("), ("v", "write"), ("v", "jnp (")]
    assert "transposed" in lines[-1][-1]
    assert text.endswith(f"All {2 * B * 2 * H * T * D:,} multiply-adds run on kernels.")


def test_which_results_come_back_packed(normal):
    cache = jq.quantize(normal(T, D), "int8", axis=-1)
    weights = jq.quantize(normal(D, D), Format("nf4", double_quant=True))

    def step(state):
        new = state["cache"].at[0].set(1.0)
        return new[3], new * 2, state | {"cache": new}

    state = {"cache": cache, "weights": weights, "count": jnp.int32(3)}
    row, doubled, new = jq.quantized(step, state_argnums=-1)(state)
    assert not is_quantized(row)
    assert not is_quantized(doubled)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    np.testing.assert_array_equal(new["weights"].codes, weights.codes)
    assert not any(map(is_quantized, jq.quantized(step)(state)[2].values()))
    assert is_quantized(jq.quantized(lambda s: step(s)[2]["cache"], state_argnums=0)(state))
    assert is_quantized(jq.quantized(lambda c: (c * 2, c), state_argnums=0)(cache)[1])


@pytest.mark.parametrize("name", ["dynamic_update_slice", "at", "where", "concatenate", "vmap"])
def test_a_write_that_cuts_a_group_names_an_axis_that_works(name, normal):
    cache = jq.quantize(normal(B, T, H, D), "int8", axis=1)
    with pytest.raises(ValueError, match=r"would cut its groups.*axis=-1"):
        jq.quantized(WRITES[name], state_argnums=0)(cache, normal(B, 1, H, D), np.int32(5))


@pytest.mark.parametrize("name", ["dynamic_update_slice", "at", "where", "concatenate"])
@pytest.mark.parametrize(
    ("fmt", "axis", "advice"),
    [
        (Format("int8", group_size="tensor"), -1, "Use 'channel'"),
        (Format("nf4", double_quant=True), -1, "Use double_quant=False"),
        (Format("nvfp4"), -1, "Use scale_dtype='bfloat16'"),
        (Format("int8"), (2, 3), "Use one axis"),
    ],
)
def test_shared_scales_are_refused_with_a_format_that_works(fmt, axis, advice, name, normal):
    cache = jq.quantize(normal(B, T, H, D), fmt, axis=axis)
    with pytest.raises(ValueError, match=advice):
        jq.quantized(WRITES[name], state_argnums=0)(cache, normal(B, 1, H, D), np.int32(5))


def test_other_mistakes(normal):
    cache, row = jq.quantize(normal(B, T, H, D), "int8", axis=-1), normal(B, 1, H, D)
    with pytest.raises(TypeError, match="state_argnums='cache'"):
        jq.quantized(update, state_argnums="cache")
    with pytest.raises(ValueError, match="Pass the state by position"):
        jq.quantized(update, state_argnums=0)(cache=cache, row=row, at=0)
    with pytest.warns(UserWarning, match="does nothing here"):
        jq.quantized(update, state_argnums=1)(cache, row, 0)
    write = jq.quantized(update, state_argnums=0)
    with pytest.raises(TypeError, match="A write to quantized state cannot be differentiated"):
        jax.grad(lambda row: jq.dequantize(write(cache, row, 0)).sum())(row)


@pytest.mark.parametrize("fmt", [*FORMATS, *reference.FORMATS, Format("nvfp4")], ids=str)
@pytest.mark.sweep
def test_zeros_like_is_what_quantize_makes_of_zeros(fmt):
    zeros = np.zeros((2, 70, 150), np.float16)
    got, want = jq.zeros_like(zeros + 1, fmt), jq.quantize(zeros, fmt)
    jax.tree.map(np.testing.assert_array_equal, got, want)
    assert not reference.decode(got).any()


@pytest.mark.parametrize("shape", [(1, 8192, 3, 64), (1, 3, 8192, 64)])
def test_an_empty_cache_is_small_and_is_never_float(shape):
    def make():
        return jq.zeros_like(jax.ShapeDtypeStruct(shape, jnp.float32), ROTATED, axis=-1)

    assert make().bits_per_weight == 8.5
    assert programs.temporary_bytes(make) < 10_000


def test_a_saved_cache_goes_on_as_before(tmp_path, normal):
    cache, *args = inputs(normal)
    step = jq.quantized(make_step(READS["repeat"]), state_argnums=0)
    jq.save(path := tmp_path / "cache.safetensors", cache := step(cache, *args)[1])
    jax.tree.map(np.testing.assert_array_equal, step(jq.load(path), *args), step(cache, *args))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its XLA repeats the write, on a copy")
@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("spec", ["bthd", "bhtd"])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_step_needs_under_a_tenth_of_the_cache(spec, is_stacked):
    def layer(x, write, read):
        cache = write(x[:, :, None] if spec == "bhtd" else x[:, None])
        return attend(x, read(cache), read(cache), 5, spec), cache

    def step(cache, x, at):
        corner = [at if axis == "t" else 0 for axis in spec]

        def body(i, carry):
            def write(row):
                return lax.dynamic_update_slice(carry[1], row[None], [i, *corner])

            return layer(carry[0], write, lambda cache: cache[i])

        if is_stacked:
            return lax.fori_loop(0, len(cache), body, (x, cache))
        return layer(x, lambda row: lax.dynamic_update_slice(cache, row, corner), lambda a: a)

    sizes = {"b": 1, "t": 4096, "h": H, "d": 2 * D}
    shape = [16] * is_stacked + [sizes[axis] for axis in spec]
    cache = jq.zeros_like(jax.ShapeDtypeStruct(shape, jnp.float32), ROTATED, axis=-1)
    run = jax.jit(jq.quantized(step, state_argnums=0), donate_argnums=0)
    memory = run.lower(cache, jnp.ones((1, H, 2 * D)), 5).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.nbytes / 10
