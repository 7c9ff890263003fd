import huggingface_hub.constants  # noqa: F401  # It finds its cache now, before `programs` moves that.
import pytest

from jaxquant import cli
from tests.llm import tiny_model


@pytest.fixture(autouse=True)
def programs(tmp_path_factory, monkeypatch):
    """Where `run` and `chat` keep compiled programs, in place of the user's own folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.mktemp("home") / "cache"))
    return cache / "jaxquant" / "programs"


@pytest.fixture
def floats(tmp_path):
    return tiny_model.write(tmp_path / "floats", **tiny_model.UNTIED_LLAMA3)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        cli.main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run
