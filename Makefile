PYTHON ?= python3
# The release that the published figures were measured with. foveate itself takes any from 2.11.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/.hf
	$(BIN)/foveate compare

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.hf
	$(BIN)/foveate bench

# One stamp for each installed extra.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@
