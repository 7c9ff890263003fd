import functools
import math
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness import reference
from harness.reference import FORMATS, assert_close

NESTED = jq.Format("nf4", double_quant=16)
WIDE_GROUPS = jq.Format("int4", group_size=128)


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 4), ("data", "model"), axis_types=(axis_type,) * 2)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param)


def slow(*values):
    """A case for `make test-slow`. Together, these take minutes to compile."""
    return pytest.param(*values, marks=pytest.mark.slow)


def zeros(shape, fmt):
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract(shape, fmt))


def abstract(shape, fmt="int4", **options):
    quantize = functools.partial(jq.quantize, format=fmt, **options)
    return jax.eval_shape(quantize, jax.ShapeDtypeStruct(shape, jnp.float32))


def assert_placed(tree, shardings):
    for leaf, sharding in zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim), (leaf.sharding, sharding)


def assert_same_leaves(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)


def largest_gather(compiled):
    """The most elements that any one all-gather gives a device."""
    lines = re.findall(r"= (.*?) all-gather[a-z-]*\(", compiled.as_text())
    shapes = re.findall(r"\w\[([\d,]+)\]", " ".join(lines))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


@pytest.mark.parametrize(
    ("q", "spec", "codes", "scales"),
    [
        (((256, 8),), P(None, "model"), P("model", None), P("model", None)),
        (((256, 8),), P("model"), P(None, "model"), P(None, "model")),
        (((256, 8),), P(), P(None, None), P(None, None)),
        (((512, 3),), P(("data", "model")), P(None, ("data", "model")), P(None, ("data", "model"))),
        (((256, 8), FORMATS[9]), P("model", "data"), P("data", "model"), P("data", None)),
        (((256, 8), FORMATS[4]), P("model", "data"), P("data", "model"), P(None, None)),
        (((1152, 8), WIDE_GROUPS), P("model", "data"), P("data", "model"), P("data", None)),
        # Two groups and two devices, but the groups hold 128 and 64 weights.
        (((192, 8), WIDE_GROUPS), P("data"), P(None, "data"), P(None, None)),
    ],
)
def test_specs_follow_the_axes_into_the_leaves(q, spec, codes, scales):
    mesh = make_mesh()
    got = jq.shardings(abstract(*q), NamedSharding(mesh, spec))
    assert (got.codes, got.scales) == (NamedSharding(mesh, codes), NamedSharding(mesh, scales))
    with jax.set_mesh(mesh):
        got = jq.shardings(abstract(*q), spec)
    assert (got.codes, got.scales) == (codes, scales)


def test_second_level_blocks_follow_the_stack_only():
    got = jq.shardings(abstract((2, 256, 8), FORMATS[10]), P("data", None, "model"))
    assert got.codes == got.scales == got.offsets == P("data", "model", None)
    assert got.block_scales == got.centre == P("data", None)


@pytest.mark.parametrize(
    ("shape", "axis", "spec", "codes"),
    [
        ((576, 8), 0, P("model", "data"), P("data", None)),
        ((576, 8), 0, P(("data", "model")), P(None, "data")),
        ((100, 8), 0, P("model", "data"), P("data", None)),
        ((256, 6), 0, P("data", "model"), P(None, "data")),
        ((8, 64, 8), (0, 1), P("data", "model"), P(None, "data")),
    ],
)
def test_replicating_the_codes_warns(shape, axis, spec, codes):
    tree = {"layers": [{"up": abstract(shape, axis=axis)}]}
    with pytest.warns(UserWarning, match="codes of 'layers/0/up' are replicated.*model") as caught:
        got = jq.shardings(tree, NamedSharding(make_mesh(), spec))
    assert got["layers"][0]["up"].codes.spec == codes
    assert [warning.filename for warning in caught] == [__file__]


def test_a_spec_is_fitted_to_the_mesh_of_the_leaf():
    q = zeros((1152, 8), WIDE_GROUPS)
    assert jq.shardings(q, P("model")).scales == P(None, "model")
    q = jax.device_put(q, NamedSharding(make_mesh(), P()))
    assert jq.shardings(q, P("model")).scales == P(None, None)


def test_a_prefix_of_every_kind_of_sharding(normal):
    q, bias = jq.quantize(normal(256, 8), "int8"), normal(8)
    tree = {"block": {"w": q, "b": bias, "absent": None}, "one": q, "free": [q, bias], "none": {}}
    rows, device = (
        NamedSharding(make_mesh(), P("model")),
        jax.device_put(0, jax.devices()[3]).sharding,
    )
    got = jq.shardings(tree, {"block": rows, "one": device, "free": None, "none": rows})
    placed = jax.device_put(tree, got)
    assert_same_leaves(placed, tree)
    assert placed["block"]["w"].codes.addressable_shards[0].data.shape == (8, 64)
    assert placed["block"]["b"].sharding == rows
    assert {leaf.sharding for leaf in jax.tree.leaves(placed["one"])} == {device}

    del tree["one"], got["one"]
    out = jax.jit(lambda tree: tree, in_shardings=(got,))(tree)
    assert_placed(out["block"], got["block"])


def test_memory_kinds_are_kept(normal):
    w, host = normal(256, 8), NamedSharding(make_mesh(), P("model"), memory_kind="pinned_host")
    want = jq.quantize(w, "int8")
    moved = jax.device_put(want, jq.shardings(want, host))
    for q in moved, jq.quantize(jax.device_put(w, host), "int8"):
        assert {leaf.sharding.memory_kind for leaf in jax.tree.leaves(q)} == {"pinned_host"}
        assert_same_leaves(q, want)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"a": {"w": P()}}, ValueError, "no sharding for 'a/b'"),
        ({"a": {"w": [P()], "b": P()}}, ValueError, "no sharding for 'a/w'"),
        ({"a": P(), "c": P()}, ValueError, r"\['c'\], which qparams lacks"),
        ({"a": {"w": P(None, None, "model"), "b": P()}}, ValueError, "'a/w'.*more entries"),
        (P(None, "model"), ValueError, "'a/b'.*more entries"),
        ({"a": {"w": "model", "b": P()}}, TypeError, "'a/w' is 'model'; use a NamedSharding"),
    ],
)
def test_errors_name_the_leaf(given, error, message):
    with pytest.raises(error, match=message):
        jq.shardings({"a": {"w": abstract((64, 8)), "b": np.ones(8)}}, given)


def per_shard(fn, q, spec, out_spec=None):
    specs = (jq.shardings(q, spec),)
    out_spec = spec if out_spec is None else out_spec
    return jax.jit(jax.shard_map(fn, mesh=make_mesh(), in_specs=specs, out_specs=out_spec))(q)


@pytest.mark.parametrize(
    ("shape", "fmt", "spec"),
    [
        ((512, 8), FORMATS[1], P("model", "data")),
        slow((512, 8), FORMATS[11], P("model", "data")),
        slow((2, 256, 16), NESTED, P("data")),
        slow((256, 8), FORMATS[7], P("model", "data")),  # All its scales are in one block.
    ],
)
def test_shards_that_stand_alone_under_shard_map(shape, fmt, spec, normal):
    q = jq.quantize(normal(*shape), fmt)
    assert_close(per_shard(jq.dequantize, q, spec), reference.decode(q))


@pytest.mark.parametrize(
    "use",
    [jq.dequantize, lambda q: jnp.ones(q.shape[1]) @ q, lambda q: jq.dequantize(q.T)],
    ids=["dequantize", "matmul", "T"],
)
@pytest.mark.parametrize(
    ("shape", "fmt", "spec"),
    [
        ((1, 256, 12), NESTED, P(None, None, "model")),
        ((1, 256, 16), NESTED, P(None, "model")),
        ((1, 192, 8), WIDE_GROUPS, P(None, "data")),
        ((1, 64, 8), "int8", P(None, "model")),
    ],
)
def test_shards_that_do_not_stand_alone_raise(shape, fmt, spec, use):
    with pytest.raises(ValueError, match="call `shard_map` inside"):
        per_shard(use, zeros(shape, fmt), spec)


LAYOUTS = [
    ((1536, 16), 0, P("model", "data")),
    ((2, 384, 64), 1, P("data", None, "model")),
    ((32, 96, 8), (0, 1), P(("data", "model"))),
]


@pytest.mark.parametrize(
    ("fmt", "layout"),
    [(f, LAYOUTS[i % 3]) if i == 3 else slow(f, LAYOUTS[i % 3]) for i, f in enumerate(FORMATS)],
    ids=str,
)
def test_quantize_keeps_the_sharding_and_the_values(fmt, layout, mesh, normal):
    shape, axis, spec = layout
    quantize = functools.partial(jq.quantize, format=fmt, axis=axis)
    w, sharding = normal(*shape), NamedSharding(mesh, spec)
    want, sharded = quantize(w), jax.device_put(w, sharding)
    compiled = jax.jit(quantize).lower(sharded).compile()
    for q in quantize(sharded), compiled(sharded):
        assert_same_leaves(q, want)
        assert_placed(q, jq.shardings(want, sharding))
    assert largest_gather(compiled) <= want.scales.size


def test_an_empty_array(mesh):
    w = jax.device_put(np.zeros((64, 0), np.float32), NamedSharding(mesh, P("data")))
    assert jq.dequantize(jq.quantize(w, "int8")).shape == (64, 0)


def test_the_check_sees_a_gathered_weight(normal):
    mesh = make_mesh()
    w = jax.device_put(normal(256, 8), NamedSharding(mesh, P("model")))
    gather = jax.jit(jnp.negative, out_shardings=NamedSharding(mesh, P()))
    assert largest_gather(gather.lower(w).compile()) == w.size


@pytest.mark.parametrize(
    ("depth", "fmt", "warns"),
    [slow(1152, WIDE_GROUPS, False), slow(576, "int4", True), (100, "int8", True)],
)
def test_quantize_where_the_groups_do_not_divide(depth, fmt, warns, mesh, normal):
    w, sharding = normal(depth, 8), NamedSharding(mesh, P("model", "data"))
    want, sharded = jq.quantize(w, fmt), jax.device_put(w, sharding)
    with warnings.catch_warnings(record=True, action="always") as caught:
        q = jq.quantize(sharded, fmt)
    assert [warning.filename for warning in caught] == [__file__] * warns
    with warnings.catch_warnings(action="ignore"):
        shardings = jq.shardings(want, sharding)
    assert_same_leaves(q, want)
    assert_placed(q, shardings)
    rounded = jq.fake_quantize(sharded, fmt)
    assert_close(rounded, reference.decode(want))
    assert_placed(rounded, sharding)


@pytest.mark.slow
def test_a_mesh_with_both_kinds_of_axes(normal):
    mesh = jax.make_mesh((2, 4), ("data", "model"), axis_types=(AxisType.Auto, AxisType.Explicit))
    w, sharding = normal(256, 16), NamedSharding(mesh, P("model", "data"))
    want, q = jq.quantize(w, NESTED), jq.quantize(jax.device_put(w, sharding), NESTED)
    assert_same_leaves(q, want)
    assert_placed(q, jq.shardings(want, sharding))
    assert_close(jq.dequantize(q), reference.decode(want))


@pytest.mark.parametrize("axis_type", [slow(AxisType.Auto), AxisType.Explicit], ids=str)
def test_quantize_under_vmap_and_shard_map(axis_type, normal):
    mesh = make_mesh(axis_type)
    w, sharding = normal(2, 256, 16), NamedSharding(mesh, P("data", "model"))
    want, sharded = jq.quantize(w, NESTED), jax.device_put(w, sharding)
    quantize = functools.partial(jq.quantize, format=NESTED)
    assert_same_leaves(jax.vmap(quantize)(sharded), want)
    by_matrix = jax.shard_map(
        quantize, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
    )
    with jax.set_mesh(mesh):
        assert_same_leaves(jax.jit(by_matrix)(sharded), want)


@pytest.mark.parametrize(
    ("fmt", "layout"),
    [slow(FORMATS[3], LAYOUTS[0]), slow(FORMATS[10], LAYOUTS[1]), (FORMATS[11], LAYOUTS[2])],
    ids=str,
)
def test_what_takes_a_sharded_array(fmt, layout, mesh, normal):
    shape, axis, spec = layout
    w, sharding = normal(*shape), NamedSharding(mesh, spec)
    whole, sharded = jq.quantize(w, fmt, axis=axis), jax.device_put(w, sharding)
    q, want = jax.device_put(whole, jq.shardings(whole, sharding)), reference.decode(whole)

    def loss(w):
        rounded = jq.fake_quantize(w, fmt, axis=axis)
        return jnp.square(rounded).sum() / 2

    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(loss))(sharded)
    for values in jq.dequantize(q), gradient:
        assert_close(values, want)
        assert_placed(values, sharding)
    assert_close(reference.decode(q.T), want.T)
    for floats in w, sharded:
        assert f"{reference.relative_error(want, w):.2%}" in jq.report(floats, q)
