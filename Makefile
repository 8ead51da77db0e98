# Each target sets up what it needs in .venv. On a TPU machine add EXTRAS=tpu.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),xla,export)
JOBS ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: install demo lint test test-full bench accuracy bundle

install: $(VENV)/.has-onnx $(VENV)/.has-lm

demo: $(VENV)/.has-lm
	$(BIN)/python examples/demo.py $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint $(VENV)/.has-lm
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

test-full: lint $(VENV)/.has-lm $(VENV)/.has-deepspeed
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m "" $(ARGS)

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

accuracy: $(VENV)/.has-bench $(VENV)/.has-lm
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

bundle: $(BIN)/uv
	$(BIN)/python offline/build.py $(ARGS)

# uv breaks things in its minor releases, so raise this limit only after `make test-full`.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check "uv<0.15"

$(VENV)/.has-%: setup.py | $(BIN)/uv
	$(INSTALL) --editable ".[$(EXTRAS),$*]"
	touch $@
