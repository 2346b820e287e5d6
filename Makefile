PYTHON ?= python3
BIN := .venv/bin
# Also: losses bridge replay envs datasets
BENCHMARKS ?= estimators
# The slowest tests. CI runs them too, with `make test SKIP=`.
SKIP ?= tests/agents/test_agents.py tests/test_experiments.py tests/training/test_mesh.py

.PHONY: demo test lint bench

demo: .venv/.demo
	$(BIN)/python -m experiments.demo

test: lint
	$(BIN)/pytest -n 2 --dist loadfile $(addprefix --ignore=,$(SKIP))

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	for name in $(BENCHMARKS); do $(BIN)/python -m experiments.benchmarks.$$name || exit; done

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jrl needs Python 3.11 or newer")'
	$(PYTHON) -m venv .venv

.venv/.demo: EXTRAS := torch,experiments
.venv/.dev: EXTRAS := torch,experiments,datasets,gymnax,pettingzoo,tensorboard,dev
.venv/.demo .venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
