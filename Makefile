# TORCH picks another torch build, as in: make test TORCH="'torch<2.16' --index-url https://download.pytorch.org/whl/cpu"
PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin

.PHONY: demo test test-fast lint bench gpu

demo: .venv/installed
	$(BIN)/monai-geoaug demo $(if $(DATA),--data "$(DATA)")

test: .venv/installed-test
	$(BIN)/python -m pytest -n $(JOBS)

test-fast: .venv/installed-test
	$(BIN)/python -m pytest -n $(JOBS) -m "not slow"

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks.speed

gpu: .venv/installed-test
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python -m benchmarks.gpu

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(if $(TORCH),$(BIN)/pip install --quiet $(TORCH))
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
