PYTHON ?= python3
NEWER_PYTHON ?= python3.12
BIN := .venv/bin
CXX_SOURCES := $(sort $(shell find npujax -name '*.cc' -o -name '*.h'))
# These show clang-tidy XLA's headers, and vector.h for each instruction set. One set serves the rest.
TIDIED_AS_BUILT := npujax/_cpu/entry.cc npujax/_cpu/matrix.cc
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist loadgroup
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
# Most tests run tiny programs once. These flags compile those several times as fast, to slower code.
UNOPTIMIZED := XLA_FLAGS='--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1'
ON_FOUR_DEVICES := JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4
STAND_IN_TESTS := -p npujax.torch $(wildcard tests/stand_in/test_*.py) npujax/torch/__init__.py
FOUR_DEVICE_TESTS := tests/ops/on_four_devices.py tests/to_jax/on_four_devices.py
DISPATCH_TESTS := tests/dispatch tests/ops/test_contract.py tests/ops/test_nesting.py
SANITIZED := .venv/build-sanitized
SANITIZER_FLAGS := -O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

# Where there is a compiler, kernels that fail to build are an error and not a silent fallback.
export NPUJAX_REQUIRE_KERNELS ?= $(if $(shell command -v $(firstword $(CXX))),1,0)

.PHONY: demo finetune chat port test test-all test-slow test-optimized test-devices test-stand-in test-frameworks install-vllm test-vllm bench-vllm test-opinfo build-sanitized test-sanitized test-newest test-dispatch-newest lint docs bench gpu-check notebooks constraints

demo: .venv/examples.installed
	$(BIN)/python examples/train.py $(ARGS)

finetune: .venv/finetune.installed
	$(BIN)/python examples/finetune.py $(ARGS)

chat: .venv/finetune.installed
	@$(BIN)/python examples/generate.py $(ARGS)

port: .venv/port.installed
	$(BIN)/python examples/port.py $(ARGS)

test: .venv/dev.installed
	$(UNOPTIMIZED) $(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/dev.installed
	$(UNOPTIMIZED) $(BIN)/python $(PYTEST) -m "slow and not optimized" $(ARGS)

test-optimized: .venv/dev.installed
	$(BIN)/python $(PYTEST) -m optimized $(ARGS)

test-devices: .venv/dev.installed
	$(UNOPTIMIZED) $(ON_FOUR_DEVICES) $(BIN)/python $(PYTEST) $(FOUR_DEVICE_TESTS) $(ARGS)

test-stand-in: .venv/dev.installed
	$(UNOPTIMIZED) JAX_PLATFORMS=cpu $(BIN)/python $(PYTEST) $(STAND_IN_TESTS) $(ARGS)

test-frameworks: .venv/frameworks.installed
	$(UNOPTIMIZED) $(BIN)/python $(PYTEST) tests/test_stand_in_frameworks.py $(ARGS)

install-vllm: .venv-vllm/installed

# Its environment lacks what `tests/conftest.py` imports. CI leaves out the tests that are slow.
test-vllm: .venv-vllm/installed
	$(UNOPTIMIZED) JAX_PLATFORMS=cpu .venv-vllm/bin/python -m pytest -q -p npujax.torch \
		--confcutdir tests/serving $(wildcard tests/serving/test_*.py) $(ARGS)

bench-vllm: .venv-vllm/installed
	.venv-vllm/bin/python -m benchmarks.serving $(ARGS)

# All of PyTorch's samples of its operators, through `to_jax`. `make test-slow` runs two of each.
test-opinfo: .venv/dev.installed
	$(UNOPTIMIZED) $(BIN)/python -m tests.to_jax.opinfo $(ARGS)

build-sanitized: .venv/dev.installed
	PATH="$(CURDIR)/$(BIN):$$PATH" cmake -G Ninja -B $(SANITIZED) --log-level=WARNING \
		-DCMAKE_CXX_COMPILER=g++ -DCMAKE_CXX_FLAGS='$(SANITIZER_FLAGS)' -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python
	MAKEFLAGS= $(BIN)/cmake --build $(SANITIZED) -- --quiet

# The sanitizer's runtime must load before Python, and before the C++ library whose `throw` it wraps.
test-sanitized: build-sanitized
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(UNOPTIMIZED) ASAN_OPTIONS=detect_leaks=0 NPUJAX_TEST_BUILD=$(SANITIZED) \
		$(BIN)/python $(PYTEST) --capture=sys -m 'kernel and edges' $(ARGS)

test-all: test test-slow test-optimized test-devices test-stand-in test-sanitized test-frameworks test-vllm

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	printf '%s\n' $(TIDIED_AS_BUILT) | xargs -P 4 -n 1 $(BIN)/clang-tidy --quiet -p .venv/build
	printf '%s\n' $(filter-out $(TIDIED_AS_BUILT),$(filter %.cc,$(CXX_SOURCES))) | \
		xargs -P 4 -I {} $(BIN)/clang-tidy --quiet {} -- -std=c++17 -I. -Wall -Wextra -march=native

# The pages link to one another, and to examples and tests, as they lie in the repository.
docs: .venv/dev.installed
	rm -rf runs/manual && mkdir -p runs/manual/tests
	cp -R README.md CHANGELOG.md LICENSE docs examples notebooks runs/manual
	cp -R tests/stand_in tests/gpu runs/manual/tests
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

# These three need JAX releases that Python 3.11 does not get, and so environments of their own.
test-newest: .venv-newest/bin/pip
	.venv-newest/bin/python $(PIP_INSTALL) --upgrade jax jaxlib optax flax --editable '.[dev,build]'
	.venv-newest/bin/python $(PYTEST) $(ARGS)
	$(ON_FOUR_DEVICES) .venv-newest/bin/python $(PYTEST) $(FOUR_DEVICE_TESTS) $(ARGS)
	JAX_PLATFORMS=cpu .venv-newest/bin/python $(PYTEST) $(STAND_IN_TESTS) $(ARGS)

# The kernels that were built for .venv load in every later JAX, so npujax is run from the clone.
test-dispatch-newest: .venv/dev.installed .venv-dispatch/installed
	NPUJAX_TEST_BUILD=.venv/build .venv-dispatch/bin/python $(PYTEST) -m "not slow" $(DISPATCH_TESTS) $(ARGS)

# It needs no card, and none of the CPU's kernels, so npujax is not built but run from the clone.
gpu-check: .venv-gpu/installed
	JAX_PLATFORMS=cpu NPUJAX_REQUIRE_KERNELS=0 .venv-gpu/bin/python $(PYTEST) tests/gpu $(ARGS)

# vLLM needs older releases of transformers and NumPy than the rest, and so its own environment.
.venv-vllm/packages: requirements-vllm.txt constraints.txt tests/serving/empty_torchvision.py
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python $(PIP_INSTALL) --constraint constraints.txt expecttest jax optax pytest torch tqdm
	.venv-vllm/bin/python $(PIP_INSTALL) --no-deps --only-binary :all: --requirement $<
	cp tests/serving/empty_torchvision.py "$$(echo .venv-vllm/lib/*/site-packages)/torchvision.py"
	touch $@

# The kernels are built where .venv's are, and so only once for both.
.venv-vllm/installed: pyproject.toml CMakeLists.txt $(CXX_SOURCES) .venv/build-tools .venv-vllm/packages
	PATH="$(CURDIR)/$(BIN):$$PATH" SKBUILD_BUILD_DIR=.venv/build $(BIN)/python $(PIP_INSTALL) \
		--no-deps --no-build-isolation --ignore-installed --prefix .venv-vllm --editable .
	touch $@

.venv-%/installed: requirements-%-check.txt | .venv-%/bin/pip
	.venv-$*/bin/python $(PIP_INSTALL) --no-deps --requirement $<
	touch $@

.PRECIOUS: .venv-%/bin/pip
.venv-%/bin/pip:
	@$(NEWER_PYTHON) -c 'import sys; assert sys.version_info >= (3, 12)' || { echo "This needs Python 3.12 or later: name it with NEWER_PYTHON="; exit 1; }
	$(NEWER_PYTHON) -m venv .venv-$*

# Runs the notebooks and stores their outputs.
notebooks: .venv/dev.installed
	$(BIN)/jupyter-execute --inplace --timeout 600 notebooks/*.ipynb

# Pins the newest releases. Commit the result only once `make test-all gpu-check` passes with it.
constraints: .venv/dev.installed
	$(BIN)/uv pip compile pyproject.toml --extra frameworks --extra build --universal --python-version 3.11 \
		--upgrade --no-annotate --custom-compile-command 'make constraints' --quiet -o constraints.txt
	$(BIN)/uv pip compile pyproject.toml --extra gpu-check --python-version 3.12 \
		--no-emit-package nvidia-cublas --no-emit-package nvidia-cuda-nvrtc \
		--upgrade --no-annotate --custom-compile-command 'make constraints' --quiet -o requirements-gpu-check.txt
	$(BIN)/uv pip compile pyproject.toml --extra dispatch-check --python-version 3.12 \
		--upgrade --no-annotate --custom-compile-command 'make constraints' --quiet -o requirements-dispatch-check.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("npujax needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The build tools are installed here, pinned like the rest, so that a rebuild compiles only what changed.
.venv/build-tools: constraints.txt | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt cmake jaxlib ninja scikit-build-core setuptools
	touch $@

# The stem is the name of an extra in pyproject.toml.
.venv/%.installed: pyproject.toml CMakeLists.txt $(CXX_SOURCES) .venv/build-tools
	PATH="$(CURDIR)/$(BIN):$$PATH" SKBUILD_BUILD_DIR=.venv/build $(BIN)/python $(PIP_INSTALL) \
		--constraint constraints.txt --no-build-isolation --editable '.[$*]'
	touch $@
