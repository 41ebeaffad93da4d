PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: install demo test quick-test test-lowest lint docs benchmark

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev,benchmarks]"
	touch $@

demo: install
	$(BIN)/hf-dgsam demo

test: install
	$(BIN)/pytest -n 2 --dist worksteal

quick-test: install
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# The oldest releases that pyproject.toml allows, in an environment of their own.
test-lowest: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable ".[dev]"
	.venv-lowest/bin/pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict --site-dir site

docs: install
	$(BIN)/mkdocs serve

benchmark: install
	$(BIN)/python -m benchmarks
