PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
BIN := .venv/bin

.PHONY: setup run serve test lint gpu-check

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

# Runs from the source tree, on the packages that $(PYTHON) already has.
gpu-check: export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: export TRITON_INTERPRET := 0
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check:
	$(PYTHON) -c "from samebits.backends.cuda.probe import obstacle; raise SystemExit(obstacle())"
	$(PYTHON) -m pytest tests/cuda $$($(PYTHON) -c "import xdist; print('-n 8')" 2>/dev/null)
	$(PYTHON) benchmarks/gpu.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --editable ".[dev]"
	touch $@
