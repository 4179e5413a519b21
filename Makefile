PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# Development builds add the 512-bit lane layout in a form that any CPU can test.
export KSTGP_FAST_GENERIC512 := 1

.PHONY: demo test bench build lint format clean
.PHONY: test-sanitize test-clang test-no-openmp test-neon test-install

demo: build
	$(BIN)/kstgp-fast demo $(ARGS)

# ARGS=--slow adds the slow sweeps.
test: build
	$(BIN)/python -m pytest -n auto --dist worksteal tests bench --benchmark-disable $(ARGS)

bench: build $(VENV)/requirements-bench.stamp
	$(BIN)/python -m bench $(ARGS)

build: $(VENV)/package.stamp

# Checks that are too slow for CI, or need more tools: see docs/architecture.md.
test-sanitize test-clang test-no-openmp: $(VENV)/requirements-dev.stamp
	PYTHON=$(abspath $(BIN)/python) tools/variant.sh $(@:test-%=%) $(ARGS)

test-neon: build
	KSTGP_FAST_NEON=1 $(BIN)/python -m pytest --slow -k cpu-neon $(ARGS)

test-install:
	PYTHON=$(PYTHON) tools/check_install.sh $(ARGS)

lint: $(VENV)/requirements-dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(NATIVE_SOURCES)

format: $(VENV)/requirements-dev.stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist kstgp_fast/*.so $(VENV)/package.stamp

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/requirements-%.stamp: requirements-%.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(VENV)/package.stamp: $(VENV)/requirements-dev.stamp setup.py pyproject.toml \
		$(wildcard native_build/*.py) $(filter csrc/%,$(NATIVE_SOURCES))
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
