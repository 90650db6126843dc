# Needs only python3 and make: each target first installs what it uses into .venv.
PYTHON ?= python3
BIN := .venv/bin
MARKS ?= not slow

.PHONY: demo test test-all lint package lowest bench
.PRECIOUS: .venv/installed-%

demo: .venv/installed-demo
	$(BIN)/python -m benchmarks.demo

# Two test processes share the cores, so idle BLAS threads must not spin. Their many subprocesses need bytecode.
test: .venv/installed-dev
	OPENBLAS_THREAD_TIMEOUT=4 PYTHONDONTWRITEBYTECODE= PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -n 2 --dist worksteal -m "$(MARKS)"

test-all:
	$(MAKE) test MARKS=

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package:
	PYTHON=$(PYTHON) bash .ci/package

# The test tools come second, at any version that leaves the lowest dependencies in place.
lowest: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear build/lowest
	$(BIN)/uv pip install --quiet --python build/lowest --resolution lowest-direct --editable ".[plot,s3]"
	$(BIN)/uv pip install --quiet --python build/lowest --editable ".[dev]"
	PATH="$(CURDIR)/build/lowest/bin:$$PATH" build/lowest/bin/pytest -n 2 $(TESTS)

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
