PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# `make` builds only the instruction sets that this CPU runs, the best last. Without AVX-512 it adds
# the 512-bit lane layout in a form that the tests can run.
has = $(shell grep -qsw $(1) /proc/cpuinfo && echo $(2))
RUNNABLE_SETS := baseline $(call has,avx2,avx2) $(call has,avx512vl,avx512)
export KSTGP_FAST_BUILD_SETS ?= $(RUNNABLE_SETS) $(if $(filter avx512,$(RUNNABLE_SETS)),,generic512)

.PHONY: demo test bench build lint format clean
.PHONY: test-versions test-sanitize test-clang test-no-openmp test-neon test-install

# The demo takes the whole build if there is one, and otherwise makes only what it needs.
demo:
	@$(MAKE) --no-print-directory -j2 $(VENV)/$(if $(wildcard $(VENV)/package.stamp),package,demo).stamp
	$(BIN)/kstgp-fast demo $(ARGS)

# This runs a part of each long sweep. ARGS=--slow runs everything.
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
	PYTHON=$(abspath $(BIN)/python) RUNNABLE_SETS="$(RUNNABLE_SETS)" tools/variant.sh $(@:test-%=%) $(ARGS)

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
	rm -rf build dist kstgp_fast/*.so $(addprefix $(VENV)/,$(addsuffix .stamp,kernels package demo-kernels demo))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/build-tools.stamp: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt setuptools pybind11
	touch $@

$(VENV)/requirements-%.stamp: requirements-%.txt | $(VENV)/build-tools.stamp
	$(BIN)/python -m pip install --quiet --no-compile -r $<
	touch $@

$(NEWEST_TORCH) $(OLDEST_TRITON): | $(VENV)/build-tools.stamp
	$(BIN)/python -m pip install --quiet --no-compile --upgrade --target $@.part $(subst -,==,$(@F))
	mv $@.part $@

# The kernels need no torch, so under `make -j` they compile while it installs.
$(VENV)/kernels.stamp $(VENV)/demo-kernels.stamp: setup.py $(wildcard native_build/*.py) \
		$(filter csrc/%,$(NATIVE_SOURCES)) | $(VENV)/build-tools.stamp
	$(BIN)/python setup.py --quiet build_ext
	touch $@

$(VENV)/package.stamp: $(VENV)/requirements-dev.stamp $(VENV)/kernels.stamp
$(VENV)/demo.stamp: $(VENV)/requirements-demo.stamp $(VENV)/demo-kernels.stamp
$(VENV)/demo.stamp: export KSTGP_FAST_BUILD_SETS = $(lastword $(RUNNABLE_SETS))
$(VENV)/demo.stamp: export KSTGP_FAST_CUDA = 0
$(VENV)/package.stamp $(VENV)/demo.stamp: pyproject.toml
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@
