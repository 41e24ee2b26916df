PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: compare test lint bench gpu-check

compare: .venv/installed
	$(BIN)/modalign compare

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m scripts.benchmark $(ARGS)

gpu-check: .venv/installed-dev .venv/installed-bench
	$(BIN)/python -c "from modalign.hardware import *; print(describe_hardware(choose_device('cuda')))"
	$(BIN)/pytest -q tests -k cuda
	$(BIN)/python -m scripts.benchmark --device cuda --random-weights

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ .venv/installed
