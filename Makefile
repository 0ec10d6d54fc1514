# test, demo, bench, sweep, exhaustive and huge need a C compiler, make, and Python 3.11+ with its headers.
# Everything else goes into .venv. lint and format also need clang-format and clang-tidy 14.
# fuzz needs Clang and its runtime libraries, and test-oldest-torch needs micromamba.
# test-gpu and bench-gpu install nothing: they need nvcc, CMake, and PyTorch with NumPy in PYTHON.

PYTHON ?= python3
CLANG ?= clang
CLANG_FORMAT ?= clang-format
CLANG_TIDY ?= clang-tidy
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
WERROR ?= OFF
# A command to run the C tests under, as a CMake list: "qemu-x86_64;-cpu;Nehalem".
LAUNCHER ?=
# The labels of C tests to leave out, as a regular expression: "emulated|build".
WITHOUT ?=
# How long fuzz and fuzz-files run each fuzzer.
FUZZ_SECONDS ?= 600
# For test-gpu and bench-gpu, as a CMake list: "80;90". By default, those of the machine's GPUs.
ARCHITECTURES ?=
# Options for bench, such as --targets-only: see python -m bench --help.
BENCH ?=
# For bench, llama.cpp's source, whose ggml is then built for this processor. Without it micromamba,
# if there is one, installs conda-forge's, which on x86 may be built without AVX2.
LLAMA_CPP ?=
NATIVE_GGML := build/ggml-native/bin
CONDA_GGML := build/ggml/lib
# Or the folder of ggml's shared libraries.
GGML_LIBRARIES ?= $(if $(LLAMA_CPP),$(NATIVE_GGML),$(if $(shell command -v micromamba),$(CONDA_GGML)))

VENV := .venv
BIN := $(VENV)/bin
BUILD := build/make
C_FILES = $(shell find include src python tests examples bench \
    -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh' 2>/dev/null)
# Compiling all of torch and transformers takes minutes, so Python caches just what it imports.
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The package is used from python/, where the build below puts the extension.
IN_PLACE := --config-settings=wheel.cmake=false --config-settings=wheel.platlib=true \
    --config-settings=editable.mode=inplace --editable

# The longest files come first: see tests/python/conftest.py.
PYTEST = -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

OLDEST_TORCH := $(shell sed -n 's/^torch = \["torch>=\(.*\)"\]/\1/p' pyproject.toml)
OLDEST_ENV := build/torch-$(OLDEST_TORCH)

GPU_BUILD := build/gpu
GPU_PACKAGE := $(GPU_BUILD)/package/roundel
GPU_PYTHON = PYTHONPATH=$(dir $(GPU_PACKAGE))$$($(PYTHON) -c 'import ml_dtypes' 2>/dev/null || \
    echo :tests/cuda/fallback) $(PYTHON)

# These use the machine's own Python and CMake, even if there is a .venv.
test-gpu bench-gpu extension-gpu: export PATH := $(PATH)
# CMake looks for ninja on the path.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Through the environment, a path needs no quoting.
export MODEL

.PHONY: test test-c test-python demo bench exhaustive huge sweep lint lint-python lint-c format
.PHONY: fuzz fuzz-files snapshot docs lint-exported $(NATIVE_GGML)
.PHONY: test-oldest-torch oldest-torch
.PHONY: test-gpu bench-gpu extension extension-gpu configure clean
.NOTPARALLEL:
# For the make that CMake runs.
MAKEFLAGS += --no-print-directory

test: test-c test-python

test-c: configure
	$(BIN)/cmake --build $(BUILD) --parallel $(JOBS)
	$(BIN)/ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error \
	    $(if $(WITHOUT),--label-exclude '$(WITHOUT)')

test-python: extension $(VENV)/extra-test
	$(BIN)/python $(PYTEST)

test-oldest-torch: extension $(VENV)/extra-test oldest-torch
	$(OLDEST_ENV)/bin/python -c 'import torch; assert torch.__version__.startswith("$(OLDEST_TORCH).")'
	$(OLDEST_ENV)/bin/python $(PYTEST) @tests/python/oldest_torch.txt

oldest-torch: $(OLDEST_ENV)/created

# PyPI's torch needs 4 GB of CUDA libraries to load. What this environment lacks comes from .venv.
$(OLDEST_ENV)/created: | $(VENV)/created
	rm -rf $(@D)
	version=$$($(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")') && \
	    micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels \
	    --channel conda-forge python=$$version 'pytorch=$(OLDEST_TORCH).*=cpu*' && \
	    printf '%s\n' "$(CURDIR)/python" "$(CURDIR)/$(VENV)/lib/python$$version/site-packages" \
	    >$(@D)/lib/python$$version/site-packages/roundel.pth
	@touch $@

demo: extension
	@$(BIN)/python examples/demo.py $${MODEL:+"$$MODEL"}

bench: extension $(VENV)/extra-bench $(filter $(NATIVE_GGML) $(CONDA_GGML),$(GGML_LIBRARIES))
	GGML_LIBRARIES='$(GGML_LIBRARIES)' $(BIN)/python -m bench $(BENCH)

$(NATIVE_GGML): $(VENV)/created
	$(BIN)/cmake -S "$(LLAMA_CPP)" -B $(@D) -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
	    -DBUILD_SHARED_LIBS=ON -DLLAMA_BUILD_COMMON=OFF >/dev/null
	$(BIN)/cmake --build $(@D) --parallel $(JOBS) --target ggml-cpu llama

$(CONDA_GGML):
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels \
	    --channel conda-forge 'llama.cpp=*=cpu*'

# Records additions to what docs/reference/stability.md promises. It needs clang.
snapshot: extension $(VENV)/extra-test
	PYTHONPATH=tests/python $(BIN)/python -m stability

exhaustive: extension $(VENV)/extra-test
	$(BIN)/python -m pytest -m exhaustive

sweep: extension $(VENV)/extra-test
	$(BIN)/python -m pytest --numprocesses $(JOBS) -m sweep

# The corpora, and any input that fails, stay in build/fuzz/tests/fuzz.
fuzz: $(VENV)/created
	@$(BIN)/cmake -S . -B build/fuzz -G Ninja -DCMAKE_C_COMPILER=$(CLANG) -DRDL_TESTS=ON \
	    -DRDL_CUDA=OFF -DCMAKE_C_FLAGS_RELEASE=-O1 -DRDL_SANITIZE=address,undefined -DRDL_FUZZ=ON \
	    -DRDL_FUZZ_SECONDS=$(FUZZ_SECONDS) >/dev/null
	$(BIN)/cmake --build build/fuzz --parallel $(JOBS) --target fuzz

fuzz-files: extension $(VENV)/extra-test
	OMP_NUM_THREADS=1 PYTHONPATH=tests/python $(BIN)/python -m support.fuzz_files \
	    --seconds $(FUZZ_SECONDS)

# It needs 5 GB each of memory and disk. A failed test keeps its memory, so the first ends the run.
huge: extension $(VENV)/extra-test
	$(BIN)/python -m pytest -m huge --exitfirst tests/python/core/test_huge.py

test-gpu: extension-gpu
	cmake --build $(GPU_BUILD) --parallel $(JOBS) --target cuda_tests
	ctest --test-dir $(GPU_BUILD) --label-regex '^gpu$$' --output-on-failure --no-tests=error
	$(GPU_PYTHON) tests/cuda/run_on_gpu.py

bench-gpu: extension-gpu
	$(GPU_PYTHON) -m bench.gpu

docs: $(VENV)/extra-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

lint: docs lint-python lint-c lint-exported

# mypy reads the types of the packages that the tests and the site install.
lint-python: $(VENV)/extra-docs $(VENV)/extra-lint $(VENV)/extra-test
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

lint-c: configure
	@echo $(CLANG_FORMAT) --dry-run; $(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	$(CLANG_TIDY) --quiet examples/c/example.c -- -std=c11 -Iinclude
	sed -n 's/^ *"file": \(".*"\),*$$/\1/p' $(BUILD)/compile_commands.json | sort -u | \
	    xargs -n 1 -P $(JOBS) $(CLANG_TIDY) --quiet -p $(BUILD)

# This example includes the header of an exported model.
lint-exported: extension
	rm -rf $(BUILD)/exported
	$(BIN)/python -c 'import roundel, sys; roundel.Int8Model.load(sys.argv[1]).export_c(sys.argv[2])' \
	    tests/python/stability/stored/graph-v1/model.rdl $(BUILD)/exported
	$(CLANG_TIDY) --quiet examples/c/classify.c -- -std=c11 -Iinclude -I$(BUILD)/exported

format: $(VENV)/extra-lint
	$(BIN)/ruff format
	@echo $(CLANG_FORMAT) -i; $(CLANG_FORMAT) -i $(C_FILES)

extension: configure
	@$(BIN)/cmake --build $(BUILD) --parallel $(JOBS) --target roundel_python

# It gets a copy of the package, so that the extension in python/ stays as it was built.
extension-gpu:
	@$(PYTHON) cmake/check_python.py
	@found=$(if $(ARCHITECTURES),'$(ARCHITECTURES)',$$($(PYTHON) cmake/gpu_architectures.py)) && \
	    cmake -S . -B $(GPU_BUILD) -DRDL_CUDA=ON -DRDL_CUDA_ARCHITECTURES="$$found" \
	    -DRDL_TESTS=ON -DRDL_REQUIRE_GPU=ON -DRDL_PYTHON=ON \
	    -DRDL_PYTHON_PACKAGE="$(CURDIR)/$(GPU_PACKAGE)" \
	    -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" >/dev/null
	@rm -rf $(GPU_PACKAGE) && mkdir -p $(GPU_PACKAGE) && cp -R python/roundel/. $(GPU_PACKAGE)
	@rm -f $(GPU_PACKAGE)/*.so
	cmake --build $(GPU_BUILD) --parallel $(JOBS) --target roundel_python

configure: $(VENV)/installed
	@$(BIN)/cmake -S . -B $(BUILD) -G Ninja -DRDL_PYTHON=ON -DRDL_TESTS=ON -DRDL_WERROR=$(WERROR) \
	    -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" -DCMAKE_TEST_LAUNCHER="$(LAUNCHER)" >/dev/null

$(VENV)/created:
	@$(PYTHON) cmake/check_python.py
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) 'cmake>=3.29' ninja
	@touch $@

$(VENV)/installed: $(VENV)/created pyproject.toml
	$(PIP_INSTALL) $(IN_PLACE) .
	@touch $@

$(VENV)/extra-%: $(VENV)/installed
	$(PIP_INSTALL) $(IN_PLACE) '.[$*]'
	@touch $@

clean:
	rm -rf build python/roundel/*.so
