PYTHON ?= python3
VENV ?= .venv
# On an accelerator, add its build of JAX: make demo EXTRAS=dev,cuda
EXTRAS ?= dev

INSTALLED := $(VENV)/installed-$(EXTRAS)

.PHONY: demo test lint docs install

demo: $(INSTALLED)
	$(VENV)/bin/tidar train --config smoke
	$(VENV)/bin/tidar bench decode --show

test: $(INSTALLED)
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(INSTALLED)
	$(VENV)/bin/python docs/generate.py

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(wildcard tidar_jax/kernels/cpu/*.*)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@
