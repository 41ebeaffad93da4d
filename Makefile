PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: install demo test quick-test lint benchmark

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

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

benchmark: install
	$(BIN)/python -m benchmarks
