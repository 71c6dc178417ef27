PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
BIN := .venv/bin

.PHONY: setup run serve test lint

setup: .venv/installed

run: .venv/installed
	$(BIN)/samebits generate $(MODEL) "$(PROMPT)" --temperature 0 --max-tokens 200

serve: .venv/installed
	$(BIN)/samebits serve $(MODEL)

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable ".[dev]"
	touch $@
