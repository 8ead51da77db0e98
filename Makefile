# Each target sets up what it needs in .venv. On a TPU machine add EXTRAS=tpu.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),xla,export)
JOBS ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
PYTEST := pytest -n $(JOBS) --dist worksteal
PYENV_ROOT ?= $(HOME)/.pyenv
PYENV_PYTHON = $(firstword $(wildcard $(PYENV_ROOT)/versions/$(VERSION).*/bin/python))

.PHONY: install demo lint test test-full test-slow test-newest test-oldest bench accuracy learning bundle

install: $(VENV)/.has-onnx

demo: install
	$(BIN)/python examples/demo.py $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/$(PYTEST) $(ARGS)

test-full: test test-slow test-newest test-oldest

test-slow: $(VENV)/.has-dev $(VENV)/.has-deepspeed
	$(BIN)/$(PYTEST) -m slow $(ARGS)

# The quick tests at both ends of what setup.py allows, each in a new environment. There is no XLA,
# which would fix torch's version. The second install keeps the versions of the first.
test-newest: VERSION = 3.13
test-newest: RESOLUTION = highest
test-oldest: VERSION = 3.10
test-oldest: RESOLUTION = lowest-direct
test-newest test-oldest: test-%: $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(or $(PYENV_PYTHON),$(VERSION)) $(VENV)-$*
	$(INSTALL) --python $(VENV)-$* --resolution $(RESOLUTION) --editable ".[onnx,parquet]"
	$(INSTALL) --python $(VENV)-$* --editable ".[dev]"
	$(VENV)-$*/bin/$(PYTEST) --ignore tests/test_install.py $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

accuracy: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

learning: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks.learning $(ARGS)

bundle: $(BIN)/uv
	$(BIN)/python offline/build.py $(ARGS)

# uv breaks things in its minor releases, so raise this limit only after `make test-full`.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check "uv<0.15"

$(VENV)/.has-%: setup.py | $(BIN)/uv
	$(INSTALL) --python $(VENV) --editable ".[$(EXTRAS),$*]"
	touch $@
