# Needs only python3 and make: each target first installs what it uses into .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench
.PRECIOUS: .venv/installed-%

demo: .venv/installed-demo
	$(BIN)/python -m benchmarks.demo

test: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks rows --size quick
	$(BIN)/python -m benchmarks workers --size quick
	$(BIN)/python -m benchmarks primal-dual --size quick
	$(BIN)/python -m benchmarks accuracy --size quick

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
