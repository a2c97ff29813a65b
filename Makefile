PYTHON ?= python3
BIN := .venv/bin
# Compiling modules as they are imported is minutes quicker than compiling all that is installed.
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: gpu-check demo test test-slow test-asan lint docs

demo: .venv/.examples
	$(BIN)/python -m worldnets demo

test: .venv/.test
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

test-slow: .venv/.test .venv/.peers
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "slow $(if $(SKIP),and not $(SKIP))"

# The native kernels under AddressSanitizer. Python itself is not built with it, hence the preload.
test-asan: .venv/.test
	CXX="c++ -fsanitize=address -g" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest -q --capture=sys -m "not slow" tests/accel

# Installs nothing, so that it runs without a network. The machine's own torch comes before .venv's.
gpu-check:
	$(shell $(PYTHON) -c "import torch" 2>/dev/null && echo $(PYTHON) || echo $(BIN)/python) benchmarks/gpu_check.py

lint: .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.docs
	$(BIN)/python -m mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra: `make .venv/.peers` installs the `peers` extra.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) torch
	$(PIP) --editable ".[$*]"
	touch $@
