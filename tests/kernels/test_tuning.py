"""The trial that a kernel must pass under `auto`, and the winners that `jaxquant tune` stores."""

import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxquant as jq
from harness.reference import assert_close, decode
from jaxquant import cli
from jaxquant.kernels import dispatch, portable, trial
from jaxquant.kernels.native import library


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXQUANT_TUNING", str(path := tmp_path / "cache" / "tuning.json"))
    trial._verdict.cache_clear()
    yield path
    trial._verdict.cache_clear()
    trial._warned.clear()
    jax.clear_caches()


@pytest.fixture
def tune(tmp_path, capsys):
    def run(*flags):
        weights = {"up.weight": np.ones((128, 256), np.float32), "embed.weight": np.ones((9, 256))}
        safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
        cli.main(["tune", str(tmp_path), "--rows", "16", *flags])
        return capsys.readouterr().out

    return run


def does_not_compile(*_):
    raise RuntimeError("ptxas is too old\nand more")


def is_wrong(operands, product, device, *_):
    return portable.run(operands, product, device).at[0, 0].set(50)


def gives_nan(operands, product, device, *_):
    return portable.run(operands, product, device).at[-1, -1].set(jnp.nan)


@pytest.mark.parametrize(
    ("device", "fault", "message"),
    [
        ("sm_90", does_not_compile, "RuntimeError: ptxas is too old"),
        ("sm_80", is_wrong, "differs from the jnp path's"),
        ("v5e", gives_nan, "differs from the jnp path's"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_replaced(
    device, fault, message, interpret, normal, monkeypatch
):
    monkeypatch.setattr(dispatch.load(interpret(device)), "run", fault)
    x, q = normal(3, 256), jq.quantize(normal(256, 128), "int4")
    with pytest.warns(UserWarning, match=f"failed a trial.*{message}") as warnings:
        y = jax.jit(jax.vmap(lambda x: x @ q))(x)
    assert len(warnings) == 1
    assert_close(y, x @ decode(q))
    other = jq.quantize(normal(384, 256), "nf4")  # Another kind fails with no more warnings.
    assert "failed a trial on this device" in jq.explain(normal(4, 384), other)


@pytest.mark.parametrize("device", ["sm_90", "v5e"])
@pytest.mark.interpreted
def test_a_sound_kernel_passes_its_trial(device, interpret, normal):
    name, q = interpret(device), jq.quantize(normal(256, 128), "nf4")
    assert jq.explain(normal(3, 256), q).startswith(name)
    assert trial._verdict.cache_info().currsize == 1


def test_a_trial_takes_the_tile_of_the_real_product(interpret, monkeypatch):
    def record(operands, product, device, tile):
        tiles.append(tile)
        return portable.run(operands, product, device)

    tiles = []
    monkeypatch.setattr(dispatch.load(interpret("sm_90")), "run", record)
    q = jax.eval_shape(lambda: jq.quantize(jnp.ones((4096, 8192)), "int4"))
    assert "128 x 256 x 128 tiles" in jq.explain(jax.ShapeDtypeStruct((2048, 4096), "bfloat16"), q)
    assert [(t.rows, t.panels * t.warpgroups, t.inner, t.splits) for t in tiles] == [
        (128, 4, 128, 1)
    ]


def slowed(run):
    def sleep(y):
        time.sleep(0.003)
        return y

    def slow(*args):
        y = run(*args)
        return jax.pure_callback(sleep, jax.ShapeDtypeStruct(y.shape, y.dtype), y)

    return slow


def test_auto_follows_the_winner_on_its_own_device_and_version(
    tune, store, native, normal, monkeypatch
):
    x, q, backend = normal(20, 256), jq.quantize(normal(256, 128), "int4"), dispatch.load("native")
    with monkeypatch.context() as patch:
        patch.setattr(backend, "run", slowed(backend.run))
        (row,) = [line for line in tune().splitlines() if "int4" in line]
    assert row.startswith("| int4/64, 256 x 128 | 16 | float |") and row.endswith("| jnp |")
    assert "`jaxquant tune` found it the fastest" in jq.explain(x, q)
    assert library.TARGET not in jax.jit(jq.matmul).lower(x, q).as_text()
    assert jq.explain(x[:1], q).startswith("native")
    store.write_text(store.read_text().replace(f"JAX {jax.__version__}", "JAX 0.1"))
    assert jq.explain(x, q).startswith("native")


def test_a_wrong_kernel_is_reported_and_never_wins(tune, store, native, capsys, monkeypatch):
    monkeypatch.setattr(dispatch.load("native"), "run", is_wrong)
    with pytest.raises(SystemExit, match="Some kernels failed"):
        tune()
    assert "FAILED: native, Format('int4'" in capsys.readouterr().out
    (found,) = json.loads(store.read_text()).values()
    assert [winner["backend"] for winner in found.values()] == ["jnp"]


@pytest.mark.interpreted
def test_a_tuned_tile_is_used(tune, store, interpret, normal):
    interpret("sm_90")
    tune("--dtype", "float16")
    ((setting, found),) = json.loads(store.read_text()).items()
    x, q = normal(16, 256).astype(np.float16), jq.quantize(normal(256, 128), "int4")
    for tile in (None, "no split"):
        winner = {"backend": "pallas_gpu", "tile": tile}
        store.write_text(json.dumps({setting: dict.fromkeys(found, winner)}))
        assert ("split 2 ways" in jq.explain(x, q)) == (tile is None)
    assert_close(x @ q, x @ decode(q), 2e-3)


@pytest.mark.parametrize("text", ["", "[]", '{"a": {"b": {"backend": "cuda"}}}', '{"a": {"b": 3}}'])
def test_a_damaged_store_is_ignored_with_a_warning(text, store, native, normal):
    store.parent.mkdir()
    store.write_text(text)
    x, q = normal(20, 256), jq.quantize(normal(256, 128), "int4")
    with pytest.warns(UserWarning, match=r"tuning\.json is damaged, and is ignored"):
        assert jq.explain(x, q).startswith("native")
    assert_close(x @ q, x @ decode(q))
