# Each target makes .venv and installs into it, once. PYTHON=… uses an existing environment instead.
ifdef PYTHON
RUNTIME :=
DEV :=
else
PYTHON := .venv/bin/python
RUNTIME := .venv/runtime.installed
DEV := .venv/dev.installed
endif

.PHONY: demo test lint

demo: $(RUNTIME)
	$(PYTHON) -m enformer_mm demo

test: $(DEV)
	$(PYTHON) -m pytest -n 2 --dist worksteal

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

.venv/bin/python:
	python$(shell cat .python-version) -m venv .venv

.venv/runtime.installed: pyproject.toml $(wildcard requirements/*.txt) | .venv/bin/python
	$(PYTHON) -m pip install --editable .
	touch $@

.venv/dev.installed: pyproject.toml $(wildcard requirements/*.txt) | .venv/bin/python
	$(PYTHON) -m pip install --editable ".[dev]"
	touch $@ .venv/runtime.installed
