PYTHON ?= python3
KAFKA_PORT ?= 9092
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: demo test lint soak kafka bench quality

demo: .venv/installed
	$(BIN)/ftrl-stream demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -ra

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/installed-dev
	NUMBA_BOUNDSCHECK=1 FTRL_FUZZ_SECONDS=300 $(BIN)/pytest -m "" -k fuzz --timeout 3600
	$(BIN)/pytest -m soak -k "not fuzz" --timeout 3600

kafka: .venv/installed
	exec $(BIN)/python -m tests.broker $(KAFKA_PORT)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks $(BENCH)

quality: .venv/installed-dev
	$(BIN)/python -m benchmarks.quality $(QUALITY)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	@touch $@ .venv/installed
