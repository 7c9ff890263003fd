import collections
import contextlib
import functools
import gc
import tracemalloc
import weakref

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from harness.reference import assert_close, decode
from jaxquant import io
from tests.io.trees import DATA, Adapter, State, assert_identical, every_kind_of_leaf

NARROW = "int2", "uint4", "int4", "float4_e2m1fn", "float8_e5m2", "float8_e8m0fnu", "bfloat16"


@pytest.fixture
def round_trip(path):
    def round_trip(tree, **options):
        io.save(path, tree)
        return io.load(path, **options)

    return round_trip


@pytest.fixture
def qparams(normal):
    return {
        "up": jq.quantize(normal(128, 16), jq.Format("nf4", group_size=32, double_quant=8)),
        "stack": [jq.quantize(normal(2, 128, 8), jq.Format("int4", offset="int")), None],
        "bias": jnp.asarray(normal(16, 12), jnp.bfloat16),
    }


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 4), ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def test_a_loaded_weight_multiplies_on_every_back_end(qparams, round_trip, normal, kernel):
    x, q = normal(3, 128), round_trip(qparams)["up"]
    assert_close(jq.matmul(x, q, backend=kernel), x @ decode(qparams["up"]), 1e-3)


@pytest.mark.parametrize(
    ("shape", "axis"), [((), None), ((0, 3), 0), ((5, 0), 0), ((4, 0, 3), (0, 1)), ((67, 7), 1)]
)
def test_any_shape_and_its_transpose(shape, axis, round_trip):
    q = jq.quantize(np.ones(shape, np.float16), "int3", axis=axis)
    assert_identical(round_trip([q, q.T]), [q, q.T])


@pytest.mark.parametrize("dtype", [*NARROW, "float16", "int8", "uint32"])
def test_every_bit_of_a_dtype_survives(dtype, round_trip, path):
    dtype = jnp.dtype(dtype)
    bits = min(8, jax.dtypes.itemsize_bits(dtype))
    a = jnp.asarray(np.arange(2**bits, dtype=np.uint8).view(dtype))
    tree = [a, a[0], a[:0]]
    assert_identical(round_trip(tree), tree)
    assert safetensors.numpy.load_file(path)["0"].tobytes() == bytes(range(2**bits))


def test_numpy_arrays_keep_their_values(round_trip):
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    tree = [a.T, a[:, ::2], a.astype(">f4"), np.float64(1 / 3), np.array([1 / 3 + 1j])]
    for got, want in zip(round_trip(tree, like=tree), tree, strict=True):
        assert got.dtype.name == want.dtype.name
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("tree", [None, {}, [()], 3, "text", float("nan"), np.ones(2, "f4")])
def test_any_root(tree, round_trip):
    assert_identical(round_trip(tree), tree)


def test_no_two_paths_collide(qparams, path):
    keys = "a.b", "a/b", "a/b#1", "größe/层", "", "__metadata__", "q/codes", "l/0", 'a"\\\n'
    tree = {key: jnp.full(2, i, jnp.int32) for i, key in enumerate(keys)}
    tree |= {"a": {"b": jnp.ones(3)}, "q": qparams["up"], "l": [jnp.zeros(1)]}
    tree["mixed"] = collections.OrderedDict({1: jnp.ones(4), "1": jnp.ones(5)})
    io.save(str(path), tree)
    assert_identical(io.load(str(path)), tree)


def test_like_may_be_abstract(round_trip, qparams):
    tree = every_kind_of_leaf() | qparams | {"rbg": jax.random.key(1, impl="rbg")}
    del tree["scalars"]
    tree["custom"] = tree["custom"][:2]
    assert_identical(round_trip(tree, like=jax.eval_shape(lambda: tree)), tree)


def test_like_may_be_the_float_tree(round_trip, qparams):
    assert_identical(round_trip(qparams, like=jax.eval_shape(jq.dequantize, qparams)), qparams)


def test_children_are_matched_by_name(round_trip):
    got = round_trip({"mean": jnp.ones(2), "step": jnp.int32(7)}, like=State(0, jnp.zeros(2)))
    assert_identical(got, State(jnp.int32(7), jnp.ones(2)))


def test_a_node_without_names_comes_back_as_a_tuple(round_trip):
    tree = jax.tree_util.Partial(jnp.add, jnp.ones(2))
    assert_identical(round_trip(tree), ((jnp.ones(2),), {}))
    np.testing.assert_array_equal(round_trip(tree, like=tree)(1), [2, 2])


def test_an_equinox_module(round_trip, normal):
    eqx = pytest.importorskip("equinox")
    make, x = functools.partial(eqx.nn.MLP, 32, 4, 32, 1, jax.nn.gelu), normal(32)
    model = jq.quantize_params(lambda m, x: m(x), make(key=jax.random.key(0)), x, format="int8")
    assert isinstance(model.layers[0].weight, jq.QArray)
    like = eqx.filter_eval_shape(make, key=jax.random.key(1))
    assert_identical(round_trip(model, like=like), model)


def test_nnx_state(round_trip, nnx):
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.state(nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)))

    state = make(0)
    assert_identical(round_trip(state, like=jax.eval_shape(lambda: make(1))), state)
    plain = round_trip(state)["layers"][0]["kernel"]["value"]
    np.testing.assert_array_equal(plain, state["layers"][0]["kernel"][...])


@pytest.fixture
def nnx(allow_rank_promotion):
    return pytest.importorskip("flax.nnx")


def tied_layers(nnx, seed):
    """The first two share a kernel, and the third is the second."""
    first, second = (nnx.Linear(64, 64, rngs=nnx.Rngs(seed + i)) for i in range(2))
    second.kernel = first.kernel
    return nnx.Sequential(first, second, second)


@pytest.mark.parametrize("kind", ["model", "nnx.eval_shape", "jax.eval_shape"])
def test_what_nnx_shares_is_stored_once_and_comes_back_tied(kind, nnx, round_trip, path, normal):
    model, make = tied_layers(nnx, 0), functools.partial(tied_layers, nnx, 5)
    abstract = {"nnx.eval_shape": nnx.eval_shape, "jax.eval_shape": jax.eval_shape}
    got = round_trip(model, like=abstract[kind](make) if kind in abstract else make())
    assert sorted(a.shape for a in safetensors.numpy.load_file(path).values()) == [
        (64,),
        (64,),
        (64, 64),
    ]
    assert got.layers[0].kernel is got.layers[1].kernel
    assert got.layers[1] is got.layers[2]
    x = normal(2, 64)
    gradient = nnx.grad(lambda m: m(x).sum())
    assert_identical(gradient(got), gradient(model))


def test_a_shared_qarray_is_read_once_without_like(nnx, round_trip, normal):
    shared = nnx.Param(q := jq.quantize(normal(64, 8), "int4"))
    got = round_trip({"a": shared, "b": [shared]})
    assert_identical(got, {"a": {"value": q}, "b": [{"value": q}]})
    assert got["a"]["value"].codes is got["b"][0]["value"].codes


@pytest.mark.parametrize("second", [1.0, 2.0])
def test_copies_in_a_file_are_tied_as_in_like_only_if_equal(second, nnx, round_trip):
    like = [nnx.Param(jnp.zeros(2))] * 2
    got = round_trip([nnx.Param(jnp.ones(2)), nnx.Param(jnp.full(2, second))], like=like)
    assert (got[0] is got[1]) == (second == 1)
    np.testing.assert_array_equal([got[0][...], got[1][...]], [[1, 1], [second, second]])


def test_a_committed_file_with_a_shared_node():
    got = io.load(DATA / "version3" / "shared.safetensors")
    assert_identical(got, {"a": {"value": jnp.arange(3)}, "b": [{"value": jnp.arange(3)}]})


def test_a_committed_file_with_integer_scales(tmp_path):
    """It holds the Q4_K and the Q6_K tensor of mixed.gguf, which the gguf package decodes here."""
    got = io.load(DATA / "version4" / "integer_scales.safetensors")
    tensors = {t.tensor_type.name: t for t in gguf.GGUFReader(DATA / "mixed.gguf").tensors}
    for kind in ("Q4_K", "Q6_K"):
        want = gguf.quants.dequantize(tensors[kind].data, tensors[kind].tensor_type)
        np.testing.assert_array_equal(jq.dequantize(got[kind]), want)
    io.save(path := tmp_path / "again.safetensors", got)
    assert b'\\"version\\":4' in path.read_bytes()


def test_three_steps_save_load_and_three_more_are_six_steps(round_trip, normal):
    tx = jq.optim.adamw(1e-2, loss_scale="dynamic", rounding="stochastic", moments="int8")
    params = {"w": Adapter(jnp.asarray(normal(64, 64), jnp.bfloat16), None, 8.0), "frozen": None}

    @jax.jit
    def three_steps(run):
        def step(run, _):
            params, state = run
            updates, state = tx.update(jax.tree.map(jnp.sin, params), state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, run, length=3)[0]

    half = three_steps((params, tx.init(params)))
    resumed = round_trip(half, like=(params, jax.eval_shape(tx.init, params)))
    assert_identical(three_steps(resumed), three_steps(half))


@pytest.mark.parametrize("given", ["floats", "mapped", "specs", "mapped specs"])
def test_it_loads_onto_shardings(given, qparams, round_trip, mesh, small_pieces):
    specs = {"up": P("y", "x"), "stack": [P("x", None, "y"), None], "bias": P(None, "y")}
    named = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    with jax.set_mesh(mesh):
        shardings = specs if "specs" in given else named
        if "mapped" in given:
            shardings = jq.shardings(qparams, shardings)
    with jax.set_mesh(mesh) if "specs" in given else contextlib.nullcontext():
        got = round_trip(qparams, shardings=shardings)
    assert_identical(got, qparams)
    shards = [a.addressable_shards[5].data.shape for a in jax.tree.leaves(got)]
    assert shards == [(16, 3), (1, 2, 32), (1, 2, 2), (1, 2, 2), (8, 8), (8, 1), (8,), (1,)]
    assert_identical(round_trip(got), qparams)


def test_one_sharding_serves_a_whole_tree(round_trip, qparams):
    tree, device = every_kind_of_leaf() | qparams, jax.devices()[-1]
    got = round_trip(tree, like=tree, shardings=SingleDeviceSharding(device))
    assert_identical(got, tree)
    arrays = [a for a in jax.tree.leaves(got) if isinstance(a, jax.Array)]
    assert len(arrays) > 20
    assert all(a.devices() == {device} for a in arrays)


@pytest.mark.parametrize("spec", [None, P(None, ("x", "y"))])
def test_loading_holds_no_second_copy(spec, path, mesh):
    io.save(path, np.ones((2048, 4096), np.float32))
    tracemalloc.start()
    try:
        got = io.load(path, shardings=None if spec is None else NamedSharding(mesh, spec))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # NumPy's memory is still held only if XLA adopted it, and did not copy it.
    assert got.nbytes <= held <= peak < 1.25 * got.nbytes


def test_loaded_arrays_outlive_their_file_and_can_be_donated(round_trip, path):
    got = round_trip(jnp.arange(5000))
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(jax.jit(jnp.negative, donate_argnums=0)(got), -np.arange(5000))


@pytest.mark.parametrize("sharded", [False, True])
def test_orbax_round_trips_the_same_trees(sharded, qparams, tmp_path, mesh):
    files = [file for file in sorted((DATA / "version1").iterdir()) if file.stem != "tree"]
    tree = {"model": qparams, "adapter": Adapter(jnp.ones((4, 2)), None, 2.0)}
    if sharded:
        tree = jax.device_put(tree, jq.shardings(tree, NamedSharding(mesh, P("x"))))
    else:
        tree["elements"] = [case["weight"] for file in files for case in io.load(file)]
    like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), tree)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", tree)
        checkpointer.wait_until_finished()
        got = checkpointer.restore(tmp_path / "orbax", like)
    assert_identical(got, tree)
    assert got["model"]["up"].codes.sharding == tree["model"]["up"].codes.sharding


def test_saved_and_loaded_arrays_are_freed_without_the_garbage_collector(tmp_path):
    path, saved = tmp_path / "tree.safetensors", {"w": np.ones(4, np.float32)}
    gc.disable()
    try:
        jq.save(path, saved)
        loaded = jq.load(path, like=saved)
        references = [weakref.ref(tree.pop("w")) for tree in (saved, dict(loaded))]
        del loaded
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
