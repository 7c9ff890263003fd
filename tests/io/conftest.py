import pytest

from jaxquant.io import tensor, unread


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes small weights be read in several pieces, as large ones are."""
    monkeypatch.setattr(unread, "_PIECE_WEIGHTS", 1100)
    monkeypatch.setattr(tensor, "_PIECE_BYTES", 200)


@pytest.fixture
def nothing_is_read(monkeypatch):
    """Fails the test if a tensor larger than a table of scales is read."""
    read = tensor.Tensor.read

    def guarded(self):
        assert self.nbytes <= 256, "a tensor was read before the file had been checked"
        return read(self)

    monkeypatch.setattr(tensor.Tensor, "read", guarded)
