import importlib.util


def pytest_ignore_collect(collection_path):
    """These tests need the environment of `make test-peers`, or of `make test-transformers`."""
    needed = "compressed_tensors" if collection_path.name == "test_transformers.py" else "peft"
    return None if importlib.util.find_spec(needed) else True
