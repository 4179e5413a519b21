PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# On a CPU without AVX-512, development builds add the 512-bit lane layout in a form that it can test.
export KSTGP_FAST_GENERIC512 ?= $(shell grep -qs avx512f /proc/cpuinfo && echo 0 || echo 1)

.PHONY: demo test bench build lint format clean
.PHONY: test-versions test-sanitize test-clang test-no-openmp test-neon test-install

demo: build
	$(BIN)/kstgp-fast demo $(ARGS)

# ARGS=--slow adds the slow sweeps.
test: build
	$(BIN)/python -m pytest -n auto --dist worksteal tests bench --benchmark-disable $(ARGS)

# Other releases of torch and Triton lie in folders of their own, which shadow those in .venv.
NEWEST_TORCH := $(VENV)/torch-2.14.1
OLDEST_TRITON := $(VENV)/triton-3.6.0
COMPILER_TESTS := $(addprefix tests/backends/triton/test_compiled.py::, \
	test_what_depends_on_the_compilers_version \
	test_a_remembered_kernel_gets_the_launch_that_triton_would_make)

test-versions: build $(NEWEST_TORCH) $(OLDEST_TRITON)
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(BIN)/python -m pytest -n auto --slow $(COMPILER_TESTS) $(ARGS)
	PYTHONPATH=$(abspath $(NEWEST_TORCH)) $(BIN)/python -m pytest -n auto --dist worksteal --slow \
		$(COMPILER_TESTS) tests/ops tests/nn tests/neighbours tests/cli/test_info.py $(ARGS)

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
	rm -rf build dist kstgp_fast/*.so $(VENV)/kernels.stamp $(VENV)/package.stamp

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/build-tools.stamp: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt setuptools pybind11
	touch $@

$(VENV)/requirements-%.stamp: requirements-%.txt | $(VENV)/build-tools.stamp
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(NEWEST_TORCH) $(OLDEST_TRITON): | $(VENV)/build-tools.stamp
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --target $@.part $(subst -,==,$(@F))
	mv $@.part $@

# The kernels need no torch, so under `make -j` they compile while it installs.
$(VENV)/kernels.stamp: setup.py $(wildcard native_build/*.py) $(filter csrc/%,$(NATIVE_SOURCES)) \
		| $(VENV)/build-tools.stamp
	$(BIN)/python setup.py --quiet build_ext
	touch $@

$(VENV)/package.stamp: $(VENV)/requirements-dev.stamp $(VENV)/kernels.stamp pyproject.toml
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
