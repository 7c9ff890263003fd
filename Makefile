# Each target creates the environment if it is missing, and installs the extra that it needs.
PYTHON ?= python3
VENV ?= .venv
# More requirements for a new environment, such as PINS=jax==0.10.2
PINS ?=
ARGS ?=

BIN := $(abspath $(VENV))/bin
NATIVE := jaxquant/kernels/native
ASAN := build/asan

.PHONY: demo test test-slow test-asan lint bench

demo: $(VENV)/installed-examples
	@$(BIN)/python -m jaxquant.examples.demo $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

test-slow: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -m slow $(ARGS)

# Runs the native kernel's tests on a copy of the package whose kernel has the sanitizers. Needs GCC.
test-asan: $(VENV)/installed-test
	rm -rf $(ASAN) && mkdir -p $(ASAN) && cp -R jaxquant tests pyproject.toml $(ASAN)
	rm -f $(ASAN)/$(NATIVE)/*.so
	g++ -std=c++17 -O1 -g1 -shared -fPIC -fno-strict-aliasing -Wall -Wextra -Wshadow -Werror \
	    -fsanitize=address,undefined -fno-sanitize-recover=all \
	    -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')" \
	    $(NATIVE)/*.cc -o $(ASAN)/$(NATIVE)/_kernel.so
	cd $(ASAN) && ASAN_OPTIONS=detect_leaks=0 \
	    LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	    $(BIN)/python -m pytest -q -n 2 --capture=sys --require-native tests/kernels tests/ops/test_matmul.py \
	    -k 'native and not temporaries' $(ARGS)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-bench
	@$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxquant needs Python 3.11 or later; set PYTHON.")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

# On a machine with no C++ compiler, Zig's from PyPI builds the native kernel.
ifeq ($(shell uname -m)$(shell command -v $(firstword $(CXX))),x86_64)
ZIG = $$($(BIN)/python -c 'import ziglang; print(ziglang.__path__[0])')/zig
GET_COMPILER = $(BIN)/pip install -q ziglang && export CC="$(ZIG) cc -mcpu=baseline" CXX="$(ZIG) c++ -mcpu=baseline" ;
endif

$(VENV)/installed-%: pyproject.toml setup.py $(wildcard $(NATIVE)/*.cc $(NATIVE)/*.h) | $(VENV)/pyvenv.cfg
	@echo "Installing jaxquant[$*] into $(VENV) and building its kernel, which takes a minute or two."
	@$(GET_COMPILER) $(BIN)/pip install -q -e '.[$*]' $(PINS)
	@touch $@
