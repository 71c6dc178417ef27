PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue?
BIN := .venv/bin

# Most of what is installed is never imported, so bytecode is made on first use, and then kept.
INSTALL := $(BIN)/pip install --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run serve test test-rest test-all quick test-random fuzz faults lint install-check arm-check gpu-check

setup: .venv/installed

run: .venv/installed
	$(BIN)/samebits generate $(MODEL) "$(PROMPT)" --temperature 0 --max-tokens 200 </dev/null

serve: .venv/installed
	$(BIN)/samebits serve $(MODEL)

# The suite checks the CPU, and CUDA in the interpreter. gpu-check is for a GPU.
SUITES := test test-rest quick test-random fuzz faults
$(SUITES): export CUDA_VISIBLE_DEVICES :=
# Each core has a process of its own, which PyTorch's and NumPy's idle threads would spin against.
$(SUITES): export OMP_NUM_THREADS := 1

PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal --durations 40

# Ray runs only in network namespaces. A user namespace lets anybody make and leave those.
UNSHARE := unshare --user --map-root-user --net
SEALED = $(shell $(UNSHARE) true 2>/dev/null && echo $(UNSHARE))

test: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) --ignore tests/cluster -m "not full"

test-all: test test-rest

# The cases that `test` leaves out. The cluster's tests mostly wait, so they run beside the others.
test-rest: .venv/installed-dev
	$(SEALED) $(BIN)/pytest tests/cluster > .venv/cluster.log 2>&1 & cluster=$$!; \
	$(BIN)/pytest $(PARALLEL) --ignore tests/cluster -m full; others=$$?; \
	wait $$cluster; cluster=$$?; cat .venv/cluster.log; test $$others = 0 && test $$cluster = 0

# The scheduler, the engine, and the promise: goldens, and each feature against its oracle.
QUICK := backends/test_shapes.py chat/test_reply.py engine/test_core.py models/test_features.py \
	promise/test_golden_bits.py promise/test_schedules.py scheduling test_options.py text
quick: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) $(addprefix tests/,$(QUICK)) -m "not slow and not full" --exitfirst

test-random: .venv/installed-dev
	$(BIN)/pytest tests/promise/test_schedules.py tests/text tests/chat --hypothesis-profile random

fuzz: .venv/installed-dev
	FUZZ_SECONDS=$${FUZZ_SECONDS:-600} $(BIN)/pytest tests/fuzz -rP

faults: .venv/installed-dev
	$(BIN)/python tests/faults.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install-check: .venv/installed
	$(BIN)/python tests/installs.py

# Needs micromamba, and Debian's qemu-user and libc6-arm64-cross. QEMU shows the host's CPU in
# /proc, so Numba is told which one it has.
ARM := build/arm
arm-check: export NUMBA_CPU_NAME := neoverse-n1
arm-check: export NUMBA_CPU_FEATURES := +neon,+dotprod
arm-check: $(ARM)/installed
	PYTHONPATH=src:tests:$(ARM)/packages qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu \
		$(ARM)/bin/python3.11 tests/arm.py

$(ARM)/installed: pyproject.toml | .venv/installed
	micromamba create -y -p $(CURDIR)/$(ARM) -c conda-forge --platform linux-aarch64 python=3.11 libstdcxx
	$(BIN)/pip install --upgrade --target $(ARM)/packages --python-version 3.11 --only-binary :all: \
		$(foreach libc,2014 _2_27 _2_28 _2_31 _2_34,--platform manylinux$(libc)_aarch64) .
	touch $@

# Runs from the source tree, on the packages that $(PYTHON) already has. The most basic part comes
# first, and each can be run alone. REHEARSE=1 puts the interpreter in a GPU's place.
GPU_PARTS := gpu-operations gpu-models gpu-promise gpu-speed
.PHONY: $(GPU_PARTS) gpu-found gpu-described
gpu-check: SHELL := bash
gpu-check:
	@set -o pipefail; timeout $(if $(REHEARSE),0,600) $(MAKE) --keep-going gpu-described $(GPU_PARTS) 2>&1 | \
	tee gpu-check.log || { echo "The check failed or took over ten minutes. Please send us gpu-check.log."; exit 1; }
gpu-%: export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-%: export TRITON_INTERPRET := $(or $(REHEARSE),0)
gpu-%: export HF_HUB_OFFLINE := 1

# Most of the time goes to compiling, so each core takes its own few tests.
LIMITED := timeout 470
CUDA_TESTS := tests/backends/cuda
on_all_cores = found=$$($(PYTHON) -m pytest --collect-only $(1)) || { echo "$$found"; exit 1; }; \
	printf '%s\n' "$$found" | grep :: | \
	$(LIMITED) xargs -d '\n' -n $(2) -P $$(getconf _NPROCESSORS_ONLN) $(PYTHON) -m pytest

gpu-described:
	-nvidia-smi
	-git describe --always --dirty
	-$(PYTHON) -c "import sys, torch, triton; print(sys.version, torch.__version__, triton.__version__)"

gpu-found:
	$(PYTHON) -c "from samebits.backends.cuda.runtime.probe import obstacle; raise SystemExit(obstacle())"

gpu-operations: gpu-found
	$(call on_all_cores,tests/ops $(CUDA_TESTS)/test_kernels.py $(CUDA_TESTS)/test_engine.py -k cuda,24)

gpu-models: gpu-found
	$(call on_all_cores,$(CUDA_TESTS)/test_models.py $(CUDA_TESTS)/test_kinds.py,6)

gpu-promise: gpu-found
	$(call on_all_cores,$(CUDA_TESTS)/test_schedules.py,3)

gpu-speed: gpu-found
	$(LIMITED) $(PYTHON) benchmarks/gpu.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@
