PYTHON ?= python3
NEWER_PYTHON ?= python3.12
BIN := .venv/bin

.PHONY: demo test test-newest lint bench gpu-check notebooks

demo: .venv/examples.installed
	$(BIN)/python examples/train.py $(ARGS)

test: .venv/dev.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

# These two need JAX releases that Python 3.11 does not get, and so environments of their own.
test-newest: .venv-newest/bin/pip
	.venv-newest/bin/python -m pip install --quiet --upgrade jax jaxlib optax flax --editable '.[dev]'
	.venv-newest/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

gpu-check: .venv-gpu/bin/pip
	.venv-gpu/bin/python -m pip install --quiet --editable '.[gpu-check]'
	JAX_PLATFORMS=cpu .venv-gpu/bin/python -m benchmarks.gpu_check

.venv-%/bin/pip:
	@$(NEWER_PYTHON) -c 'import sys; assert sys.version_info >= (3, 12)' || { echo "This needs Python 3.12 or later: name it with NEWER_PYTHON="; exit 1; }
	$(NEWER_PYTHON) -m venv .venv-$*

# Runs the notebooks and stores their outputs.
notebooks: .venv/dev.installed
	$(BIN)/jupyter-execute --inplace --timeout 600 notebooks/*.ipynb

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("npujax needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# The stem is the name of an extra in pyproject.toml.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
