"""Resuming, reuse, and what is held in memory."""

import pickle
import shutil
import zlib
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant.calibration import measure, sequential, store, workdir
from jaxquant.calibration.matrices import release_pages

FORMATS = ["int4", "int8"]


def model(params, ids):
    def layer(x, w):
        return x + jnp.tanh(x @ w["up"]) @ w["down"], None

    return jax.lax.scan(layer, params["table"][ids], params["layers"])[0] @ params["table"].T


def draw(normal, depth=3):
    layers = {"up": normal(depth, 32, 128) / 6, "down": normal(depth, 128, 32) / 30}
    return {"table": normal(64, 32) / 3, "layers": layers}


@pytest.fixture
def compress(normal, tmp_path):
    batches = [((np.arange(256) * step) % 64,) for step in (1, 5)]
    usual = {"fn": model, "params": draw(normal), "calibration": batches, "bits": 6.5}
    usual |= {"formats": FORMATS, "workdir": tmp_path / "work"}
    return lambda **changes: jq.compress(**usual | changes)


class StoppedError(Exception):
    pass


@pytest.fixture
def work(monkeypatch):
    """Lists each segment that is measured and each matrix that is rounded, up to a limit."""

    class Work(list):
        limit = None

    done = Work()

    def count(owner, name, kind):
        original = getattr(owner, name)

        def counted(*args, **options):
            if len(done) == done.limit:
                raise StoppedError
            done.append(kind)
            return original(*args, **options)

        monkeypatch.setattr(owner, name, counted)

    count(measure._Measuring, "_run_segment", "measured")
    count(sequential, "round_matrix", "rounded")
    return done


def test_a_run_that_is_stopped_anywhere_goes_on_and_gives_the_same_bytes(compress, work, tmp_path):
    want = compress(workdir=None)
    total = len(work)
    assert work.count("measured") > 6
    for limit in range(1, total, 3):
        work.clear()
        work.limit = limit
        with pytest.raises(StoppedError):
            compress(workdir=tmp_path / str(limit))
        work.limit = None
        chex.assert_trees_all_equal(compress(workdir=tmp_path / str(limit)), want)
        assert len(work) <= total + 3


def test_what_does_not_fit_goes_to_files_and_changes_nothing(compress, monkeypatch):
    want = compress(workdir=None)
    monkeypatch.setattr(store, "_HELD_BYTES", 0)
    monkeypatch.setattr(store, "_LEAST_FILE_BYTES", 1)
    chex.assert_trees_all_equal(compress(workdir=None), want)


def test_another_budget_reuses_the_measurements(compress, work):
    first = compress()
    work.clear()
    chex.assert_trees_all_equal(compress(), first)
    assert not work
    other = compress(bits=9)
    assert set(work) == {"rounded"}
    chex.assert_trees_all_equal(other, compress(bits=9, workdir=None))


@pytest.mark.parametrize("change", ["weight", "data", "constant", "distance", "menu", "code"])
def test_nothing_else_is_reused(change, compress, work, normal, monkeypatch):
    params, shift, ids = draw(normal), np.zeros((1, 64), np.float32), np.arange(256) % 64
    factor, options = 1.0, {"params": params, "calibration": [(ids,)]}

    def run():
        def distance(a, b):
            return jnp.square(a - b).mean() * factor

        return compress(fn=lambda *args: model(*args) + shift, distance=distance, **options)

    run()
    work.clear()
    run()
    assert not work
    if change == "code":
        monkeypatch.setattr(workdir, "_software", lambda: b"another")
    options["formats"] = FORMATS[:: -1 if change == "menu" else 1]
    factor += change == "distance"
    params["layers"]["down"][-1, -1, -1] += change == "weight"
    ids[-1] -= change == "data"
    shift = shift + np.float32(change == "constant")
    run()
    assert "measured" in work


@pytest.mark.parametrize("damage", ["changed", "cut", "deleted"])
def test_a_damaged_workdir_is_not_trusted(damage, compress, work, tmp_path):
    want, work.limit = compress(workdir=None), len(work) + 7
    with pytest.raises(StoppedError):
        compress()
    work.limit = None
    file = max((tmp_path / "work").glob("*/measured/[0-9]*"))
    file.write_bytes(file.read_bytes()[::-1] if damage == "changed" else b"")
    if damage == "deleted":
        file.unlink()
    chex.assert_trees_all_equal(compress(), want)


def test_a_strangers_workdir_runs_no_code(compress, tmp_path):
    class Removal:
        def __reduce__(self):
            return shutil.rmtree, (str(kept),)

    (kept := tmp_path / "kept").mkdir()
    compress()
    (file,) = (tmp_path / "work").glob("*/measured/checkpoint-*")
    contents = pickle.dumps(Removal())
    file.write_bytes(zlib.crc32(contents).to_bytes(4) + contents)
    with pytest.raises(ValueError, match="which jaxquant did not write"):
        compress()
    assert kept.exists()


def test_it_is_private_and_leaves_other_files_and_other_runs_alone(compress, tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "notes.txt").write_text("mine")
    compress()
    (own,) = folder.glob("jaxquant-*")
    assert own.stat().st_mode & 0o077 == 0
    with workdir._locked(own):
        with pytest.raises(OSError, match="Another run is using"):
            compress()
        workdir.remove_oldest(folder, kept=0)
        assert own.exists()
    workdir.remove_oldest(folder, kept=0)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_without_a_workdir_nothing_is_left(compress, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    compress(workdir=None)
    assert not list(tmp_path.iterdir())


def test_the_arrays_that_it_holds_do_not_grow_with_depth(compress, normal, monkeypatch):
    commit, held = store.Store.commit, []

    def count_and_commit(self, state):
        held.append(sum(a.nbytes for a in jax.live_arrays()))
        commit(self, state)

    def most_held(depth):
        held[:] = [sum(a.nbytes for a in jax.live_arrays())]
        compress(params=draw(normal, depth), workdir=None)
        return max(held) - held[0]

    monkeypatch.setattr(store, "_LEAST_FILE_BYTES", 256)
    monkeypatch.setattr(store.Store, "commit", count_and_commit)
    assert most_held(12) < 1.1 * most_held(3)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_changes_to_a_memory_map_are_not_lost(mode, tmp_path):
    np.save(file := tmp_path / "w.npy", np.zeros((64, 128), np.float32))
    w = np.load(file, mmap_mode=mode)
    w[...] = 1
    release_pages(w[3:])
    assert w.all()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
def test_a_full_disk_is_named(compress, monkeypatch):
    monkeypatch.setattr(store.Store, "_file_of", lambda *_: Path("/dev/full"))
    with pytest.raises(OSError, match=r"Calibration cannot write to .*work.*Make room"):
        compress()
