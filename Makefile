PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
BUILT := .venv/built
BUILD_REQUIREMENTS := .venv/build-requirements
OLDEST := .venv/oldest
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# Packages are installed without bytecode, so each process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test test-oldest bench bench-models kernels gpu lint clean

# The kernels need no torch, so they build while it installs.
setup:
	@$(MAKE) --no-print-directory -s -j2 $(INSTALLED) $(BUILT)

$(BIN)/ninja:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade ninja pybind11 setuptools

$(INSTALLED): pyproject.toml | $(BIN)/ninja
	CXX=none $(BIN)/pip install --no-compile -e '.[dev]'
	touch $@

# Kept apart from .venv's packages, because torch requires another version of cuda-toolkit.
$(BUILD_REQUIREMENTS): | $(BIN)/ninja
	$(BIN)/python -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'], sep='\n')" \
		| $(BIN)/pip install -q --no-compile --target $@ -r /dev/stdin

$(BUILT): setup.py $(shell find csrc -type f) | $(BUILD_REQUIREMENTS)
	MAKEFLAGS= PYTHONPATH=$(BUILD_REQUIREMENTS) $(BIN)/python setup.py -q build_ext --inplace
	touch $@

test: setup
	$(PYTEST) $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

bench-models: setup
	$(BIN)/python -m benchmarks.models $(ARGS)

# The oldest releases that axattn supports. They share the rest of .venv, and most CUDA libraries.
$(OLDEST)/triton: | $(BIN)/ninja
	$(BIN)/pip install -q --no-deps --no-compile --target $@ triton==3.6.0

$(OLDEST)/torch: | $(BIN)/ninja
	$(BIN)/pip install -q --no-deps --no-compile --target $@ torch==2.11.0 torchvision==0.26.0 \
		nvidia-curand==10.4.0.35

test-oldest: setup $(OLDEST)/torch
	LD_LIBRARY_PATH=$$(printf %s: $(CURDIR)/.venv/lib/*/site-packages/nvidia/*/lib)$$LD_LIBRARY_PATH \
	PYTHONPATH=$(OLDEST)/torch $(PYTEST) -m "not gpu" $(ARGS)

kernels: setup $(OLDEST)/triton
	PATH=$$PATH:$(CURDIR)/$(BUILD_REQUIREMENTS)/nvidia/cu13/bin $(BIN)/python -m benchmarks.compile_report $(ARGS)
	PYTHONPATH=$(OLDEST)/triton $(BIN)/python -m benchmarks.compile_report --no-cuda $(ARGS)

# With the machine's own Python, not .venv.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf .venv build dist *.egg-info axattn/*.so
