PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo demo-images demo-rl test test-quick test-all census lint format install gpu-check gpu-kit gpu-compile

demo: $(INSTALLED)
	$(BIN)/python examples/demo/demo.py

demo-images: $(INSTALLED)
	$(BIN)/python examples/demo/demo_images.py

demo-rl: $(INSTALLED)
	$(BIN)/python examples/demo/demo_rl.py

# The tests start many processes, each of which would compile the source again if the environment forbade bytecode.
TEST_PYTHON := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python
PYTEST := $(TEST_PYTHON) -m pytest -n 2 --dist worksteal

test: lint
	$(PYTEST) -m 'not exhaustive'

test-quick: $(INSTALLED)
	$(PYTEST) -m 'not exhaustive' @tests/quick.txt

test-all: lint
	$(PYTEST)
	$(MAKE) census

census: $(INSTALLED)
	$(TEST_PYTHON) -m benchmarks.census --forget all
	$(TEST_PYTHON) -m benchmarks.census --forget all --images

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck -x .ci/run tests/functional_tests/*.sh

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# With a kit and a PYTHON that has torch, nothing is installed. Otherwise the check runs in the project's environment.
KIT ?= gpu-kit
USES_KIT = $(if $(wildcard $(KIT)/*.whl),$(shell $(PYTHON) -c 'import importlib.util as u; print("yes" if u.find_spec("torch") else "")'))

gpu-check:
	$(if $(USES_KIT),,$(MAKE) install)
	$(if $(USES_KIT),$(PYTHON) -m benchmarks.gpu.check --kit $(KIT),$(BIN)/python -m benchmarks.gpu.check) $(ARGS)

gpu-kit:
	$(PYTHON) -m benchmarks.gpu.kit $(KIT) $(KIT_PYTHON:%=--python %) $(KIT_MACHINE:%=--machine %)

# Compiling needs a CUDA build of torch but no GPU, so it gets an environment of its own, with the oldest torch.
CUDA_VENV ?= .venv-cuda

gpu-compile: $(CUDA_VENV)/.installed
	$(CUDA_VENV)/bin/python -m benchmarks.gpu.compile_for_h100 $(ARGS)

$(CUDA_VENV)/.installed: pyproject.toml
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet 'torch==2.11.*' --editable .
	touch $@

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
