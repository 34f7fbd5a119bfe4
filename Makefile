# `make test PYTHON=python3.13` picks the interpreter. Each one gets an environment of its own.
PYTHON ?= python3
VENV ?= .venv$(if $(filter python3,$(PYTHON)),,-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2] + sys.abiflags)'))
BIN := $(VENV)/bin
PYTEST_ARGS ?= -n 3

.PHONY: demo demo-trial test test-quick test-long test-all lint bytecode bench soak clean

demo: $(VENV)/.product
	@echo "Edit plugins/hello.py while this runs: change it, break it, delete it. Ctrl-C stops."
	@$(BIN)/hotplug serve --app-dir examples/greeter app:main

demo-trial: $(VENV)/.product
	@$(BIN)/python examples/trial/shop.py

test: lint bytecode $(VENV)/.optional
	$(BIN)/python -m pytest -m "not long and not slow" $(PYTEST_ARGS)

# Only the tests that start no process, and no lint.
test-quick: $(VENV)/.test $(VENV)/.optional
	$(BIN)/python -m pytest -m "not process and not long" $(PYTEST_ARGS)

test-long: bytecode $(VENV)/.test $(VENV)/.optional
	$(BIN)/python -m pytest -m "long and not slow" $(PYTEST_ARGS)

# Also needs the system programs that .ci/run installs.
test-all: test test-long $(VENV)/.slow
	$(BIN)/python -m pytest -m slow

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again.
bytecode: $(VENV)/.product
	@$(BIN)/python -m compileall -q hotplug

# `make bench ONLY="calls reloads"` runs some.
bench: bytecode $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ONLY)

# Ten minutes. `make soak SOAK_ARGS="--seconds 60 --seed 7"` changes that.
soak: bytecode $(VENV)/.test
	$(BIN)/python soak/run.py $(SOAK_ARGS)

clean:
	rm -rf .venv .venv-* .mypy_cache .pytest_cache .ruff_cache .hypothesis .import_linter_cache

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.optional: $(VENV)/.product requirements/optional.txt
	@$(BIN)/python -m pip install --quiet --only-binary :all: -r requirements/optional.txt 2>/dev/null \
		|| echo "requirements/optional.txt has no wheel for this Python; its tests will be skipped."
	@touch $@

$(VENV)/.%: $(VENV)/.product $(wildcard requirements/*.txt)
	$(BIN)/python -m pip install --quiet $(addprefix --requirement ,$(wildcard requirements/$**.txt))
	@touch $@
