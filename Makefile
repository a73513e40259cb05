PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench notebooks

demo: .venv/examples.installed
	$(BIN)/python examples/train.py $(ARGS)

test: .venv/dev.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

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
