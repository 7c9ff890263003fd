# Each target creates the environment if it is missing, and installs the extra that it needs.
PYTHON ?= python3
VENV ?= .venv
# More requirements for a new environment, such as PINS=jax==0.10.2
PINS ?=
ARGS ?=
# Where the tests keep the programs that they compile. It is safe to delete.
CACHE ?= build/compiled
# Where gpu-check writes its results.
OUT ?= build/gpu-check

BIN := $(abspath $(VENV))/bin
NATIVE := jaxquant/native
ASAN := build/asan
ARM := build/arm
LLAMA_CPP := build/llama-cpp
# The checks that are left out make the unrolled loops several times slower to compile. Under
# sanitizers, GCC takes empty optionals in XLA's headers for uninitialized.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -Wno-maybe-uninitialized \
    -fno-sanitize-address-use-after-scope -fno-sanitize=null,alignment,vptr,object-size
STRICT = -std=c++17 -fno-strict-aliasing -Wall -Wextra -Wshadow -Werror \
    -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"
NATIVE_TESTS := --require-native tests/kernels tests/ops/test_matmul.py \
    tests/transform/test_experts.py tests/transform/test_convolutions.py
# Those that take the kernel through its paths, and not those of recognising attention.
ATTENTION_TESTS := --require-native tests/transform/test_attention.py --case-stride=3 \
    -k 'written_attention or float64 or given or finite or cache or bfloat16'
PLAIN_LOOP_TESTS := $(addprefix tests/optim/test_native_step.py::,test_a_step_against_float64 \
    test_the_norm_against_float64) tests/transform/test_low_precision.py::test_rounding_in_groups \
    tests/rounding/test_beam_search.py tests/llm/test_blockwise_attention.py

.PHONY: demo test test-sweeps test-core test-interpreted test-slow test-peers test-asan test-arm
.PHONY: test-llama-cpp test-transformers lint bench notebooks compile compile-gpu compile-tpu gpu-check

demo: $(VENV)/installed-examples
	@$(BIN)/python -m jaxquant.examples.demo $(ARGS)

# Tests spend their time compiling small programs that run once. Spreading that or NumPy's products
# over threads does not pay, and in the quick runs neither does optimizing the machine code.
ONE_THREAD := --xla_cpu_parallel_codegen_split_count=1
OPTIMIZED := OPENBLAS_NUM_THREADS=1 XLA_FLAGS="$(ONE_THREAD)"
QUICK := OPENBLAS_NUM_THREADS=1 XLA_FLAGS="$(ONE_THREAD) --xla_backend_optimization_level=0"
CACHED := $(BIN)/python -m pytest -q --compilation-cache=$(abspath $(CACHE))
# Neighbouring tests share programs, so a worker takes them in order, until the other has none left.
PYTEST := $(CACHED) -n 2 --dist worksteal
SAMPLE := --sweep-stride=24

test: $(VENV)/installed-test
	$(QUICK) $(PYTEST) $(SAMPLE) $(ARGS)

test-sweeps: $(VENV)/installed-test
	$(OPTIMIZED) $(PYTEST) -m 'sweep and not slow and not interpreted' $(ARGS)

# Needs no Flax, so a new environment gets the newest JAX even while Flax lags behind it.
test-core: $(VENV)/installed-test-core
	$(OPTIMIZED) $(PYTEST) $(SAMPLE) tests/formats tests/rounding tests/kernels tests/ops tests/transform \
	    tests/optim/test_adamw.py --ignore tests/transform/test_frameworks.py \
	    --ignore tests/transform/test_state_in_models.py $(ARGS)

# The kernels' suite, in Pallas's interpreters.
test-interpreted: $(VENV)/installed-test
	$(QUICK) $(PYTEST) -m interpreted $(ARGS)

test-slow: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -m slow $(ARGS)

# PyTorch and its libraries take several gigabytes, so they have an environment of their own.
# AutoAWQ asks for an old transformers, which the part of it that the tests use does not need.
test-peers:
	$(MAKE) $(VENV)-peers/installed-peers VENV=$(VENV)-peers
	$(VENV)-peers/bin/pip install -q --no-deps autoawq
	$(VENV)-peers/bin/python -m pytest -q -m slow tests/peers $(ARGS)

# transformers must not look for kernels or models on the hub.
test-transformers: $(VENV)/installed-test-transformers
	HF_HUB_OFFLINE=1 $(QUICK) $(CACHED) -m slow tests/peers/test_transformers.py \
	    tests/peers/test_decoder.py $(ARGS)

# llama.cpp runs the GGUF files that jaxquant writes. Needs micromamba.
test-llama-cpp: $(VENV)/installed-test $(LLAMA_CPP)/bin/llama-debug
	PATH="$(abspath $(LLAMA_CPP))/bin:$$PATH" $(QUICK) $(CACHED) -m slow --require-llama-cpp \
	    tests/llm/test_in_llama_cpp.py $(ARGS)

$(LLAMA_CPP)/bin/llama-debug:
	micromamba create -q -y -p $(abspath $(LLAMA_CPP)) -c conda-forge --override-channels 'llama.cpp=9222=cpu*'

# The AVX-512 kernels take minutes to compile with sanitizers. On a CPU that cannot run them, they are
# only checked for warnings, and their namespaces stand for that of AVX2.
ifeq ($(shell grep -sqw avx2 /proc/cpuinfo && ! grep -qw avx512f /proc/cpuinfo && echo yes),yes)
UNRUNNABLE := avx512.cc avx512_vnni.cc
endif
SANITIZED := $(filter-out $(UNRUNNABLE),$(notdir $(wildcard $(NATIVE)/*.cc)))
SANITIZED_PYTEST = cd $(ASAN) && ASAN_OPTIONS=detect_leaks=0 \
    LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
    $(QUICK) $(PYTEST) --capture=sys

# Runs the native kernel's tests on a copy of the package whose kernel has the sanitizers. Needs GCC.
test-asan: $(VENV)/installed-test
	rm -rf $(ASAN) && mkdir -p $(ASAN) && cp -R jaxquant harness tests pyproject.toml $(ASAN)
	rm -f $(ASAN)/$(NATIVE)/*.so
	cd $(ASAN)/$(NATIVE) && echo $(UNRUNNABLE) | xargs -r -P 2 -n 1 g++ -fsyntax-only $(STRICT)
	cd $(ASAN)/$(NATIVE) && echo $(SANITIZED) | xargs -P 2 -n 1 g++ -c -O1 -g1 -fPIC $(SANITIZERS) \
	    $(STRICT) $(UNRUNNABLE:%.cc=-D%=avx2)
	cd $(ASAN)/$(NATIVE) && g++ -shared $(SANITIZERS) *.o -o _kernel.so
	$(SANITIZED_PYTEST) $(NATIVE_TESTS) $(PLAIN_LOOP_TESTS) -k 'native and not temporaries' $(ARGS)
	$(SANITIZED_PYTEST) $(ATTENTION_TESTS) $(ARGS)

# Runs the same tests on the NEON kernel, in an emulator. Needs Debian's g++-aarch64-linux-gnu and
# qemu-user. A Cortex-A76 has dot products, and a Cortex-A53 must be refused. The emulator is called
# from the host, which a sharded product cannot do.
test-arm: $(VENV)/installed-test $(ARM)/call
	$(QUICK) $(PYTEST) $(NATIVE_TESTS) -k 'native and not (temporaries or shard or test_native.py or test_attention_call.py or test_dispatch.py)' \
	    --emulate 'qemu-aarch64 -cpu cortex-a76 $(ARM)/call' $(ARGS)
	$(QUICK) $(PYTEST) $(ATTENTION_TESTS) --emulate 'qemu-aarch64 -cpu cortex-a76 $(ARM)/call' $(ARGS)
	$(QUICK) $(PYTEST) -n 0 tests/kernels/test_native.py -k a_cpu_without \
	    --emulate 'qemu-aarch64 -cpu cortex-a53 $(ARM)/call'

$(ARM)/call: harness/emulated_call.cc $(wildcard $(NATIVE)/*.cc $(NATIVE)/*.h) | $(VENV)/installed-test
	mkdir -p $(ARM)
	aarch64-linux-gnu-g++ -O3 -static -pthread $(STRICT) -I $(NATIVE) -o $@ $< \
	    $(addprefix $(NATIVE)/,call.cc attention_call.cc bfloat16_unit.cc neon.cc parallel.cc)
	aarch64-linux-gnu-g++ -fsyntax-only $(STRICT) $(addprefix $(NATIVE)/,adam.cc attention_gradient_call.cc \
	    beam_search.cc grouped_int8.cc squares.cc stop.cc)

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/installed-bench
	@$(BIN)/python -m benchmarks $(ARGS)

# At a small size. ARGS=--refresh runs them whole, and writes their outputs.
notebooks: $(VENV)/installed-notebooks
	$(BIN)/python -m checks.notebooks $(ARGS)

# Compiles the kernels with the real compilers, and needs no device. Linux and Python 3.12 or later.
compile: compile-gpu compile-tpu

compile-gpu: $(VENV)-cuda/installed
	$(VENV)-cuda/bin/python -m checks.compile_gpu $(ARGS)

# libtpu would ask a cloud's metadata server about itself, so it gets no network.
compile-tpu: $(VENV)-tpu/installed
	unshare --map-root-user --net $(VENV)-tpu/bin/python -m checks.compile_tpu

# Installs nothing: PYTHON must have JAX for CUDA, and what jaxquant[test] needs.
gpu-check:
	$(PYTHON) -m checks.on_gpu --out "$(OUT)" $(ARGS)

# A plugin changes what JAX starts up, so each has an environment of its own.
REQUIREMENTS_cuda := 'jax[cuda13-local]' nvidia-cuda-nvcc nvidia-cuda-nvdisasm
REQUIREMENTS_tpu := 'jax[tpu]'
$(VENV)-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(REQUIREMENTS_$*) absl-py optax safetensors tqdm $(PINS)
	@touch $@

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxquant needs Python 3.11 or later; set PYTHON.")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

# On a machine with no C++ compiler, Zig's from PyPI builds the native kernel.
ifeq ($(shell uname -s)$(shell command -v $(firstword $(CXX))),Linux)
ZIG = $$($(BIN)/python -c 'import ziglang; print(ziglang.__path__[0])')/zig
GET_COMPILER = $(BIN)/pip install -q ziglang && export CC="$(ZIG) cc -mcpu=baseline" CXX="$(ZIG) c++ -mcpu=baseline" ;
endif

$(VENV)/built: pyproject.toml setup.py $(wildcard $(NATIVE)/*.cc $(NATIVE)/*.h) | $(VENV)/pyvenv.cfg
	@echo "Installing jaxquant into $(VENV) and building its kernel, which takes a minute or two."
	@$(GET_COMPILER) $(BIN)/pip install -q --no-deps -e .
	@touch $@

# pip finds jaxquant installed, and adds only what the extra needs.
$(VENV)/installed-%: $(VENV)/built
	@$(BIN)/pip install -q 'jaxquant[$*]' $(PINS)
	@touch $@
