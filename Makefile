PYTHON ?= python3
VENV ?= .venv
# On an accelerator, add its build of JAX: make demo EXTRAS=dev,cuda
EXTRAS ?= dev

INSTALLED := $(VENV)/installed-$(EXTRAS)
PYTEST := $(VENV)/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -rs

.PHONY: demo test test-thorough test-short test-all lint docs install

demo: $(INSTALLED)
	$(VENV)/bin/tidar train --config smoke
	$(VENV)/bin/tidar bench decode --show

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not thorough"

test-thorough: $(INSTALLED)
	$(PYTEST) -m "thorough and not slow"

# What a new Python or JAX is likeliest to break.
test-short: $(INSTALLED)
	$(PYTEST) -m "not slow" tests/kernels tests/formats/test_stored.py \
	  tests/model/test_layout.py tests/model/test_sharding.py tests/engine/test_compilation_cache.py \
	  tests/engine/test_mesh.py tests/training/test_step.py

# Also the soaks, the large models, outside clients and, where it is installed, llama.cpp. Needs npm.
test-all: $(INSTALLED)
	$(VENV)/bin/python -m pip install --quiet --editable ".[$(EXTRAS),clients]"
	cd tests/clients && npm install --silent --ignore-scripts --no-package-lock --no-audit --no-fund
	$(PYTEST)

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
