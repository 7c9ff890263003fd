import importlib.util

# These tests need the environment of `make test-peers`.
collect_ignore_glob = [] if importlib.util.find_spec("peft") else ["test_*.py"]
