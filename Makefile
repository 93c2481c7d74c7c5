# Each target sets up what it needs, in .venv and build/. It takes Python 3.11 or later and a C++20 compiler;
# the GPU back end is built where nvcc is found.

PYTHON ?= python3
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Explain in two sentences what a mixture of experts is.
# ON, OFF or AUTO.
CUDA ?= AUTO
# ON builds for AMD's cards, with ROCm.
HIP ?= OFF
# native, all, or one target such as sm_80.
TARGETS ?= native
WERROR ?= OFF
# A GoogleTest filter for test-sanitized.
SANITIZED ?= *
JOBS ?= $(shell nproc)

# They reach the command through the environment, so neither make nor the shell reads anything into them.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

BUILD := build/make
INSTALL := .venv/bin/uv pip install --python .venv/bin/python --constraints constraints.txt
NATIVE := $(shell find cmake include src python/bindings -type f)
CXX_FILES := $(filter %.h %.cpp %.cuh %.cu,$(NATIVE) $(shell find examples/cpp tests/cpp tests/emulated -type f))
# The stamp's name holds the options, so that changing one rebuilds.
BUILT := .venv/built-cuda-$(CUDA)-hip-$(HIP)-$(TARGETS)-werror-$(WERROR).stamp
# vLLM needs its own PyTorch, so its environment links to .venv's Turnout.
LINK_INTO_VLLM = ln -sf "$(CURDIR)"/.venv/lib/python*/site-packages/*turnout* .venv/vllm/lib/python*/site-packages/

.PHONY: run build test test-cpp test-sanitized test-install test-python test-oldest test-slow slow-python slow-vllm test-gpu test-vllm test-targets test-rocm lint format

run: build
	.venv/bin/turnout generate -- "$$MODEL" "$$PROMPT"

build: $(BUILT) .venv/run.stamp

test: test-cpp test-python

# In the package's own build folder, so that the library compiles once.
test-cpp: build
	.venv/bin/cmake -S . -B $(BUILD) -DTURNOUT_TESTS=ON
	.venv/bin/cmake --build $(BUILD) --target turnout_tests
	.venv/bin/ctest --test-dir $(BUILD) --output-on-failure

test-sanitized: test-cpp
	.venv/bin/cmake --build $(BUILD) --target turnout_sanitized_tests
	$(BUILD)/tests/cpp/turnout_sanitized_tests --gtest_brief=1 --gtest_filter='$(SANITIZED)'

# After test-cpp, which works in the same folder.
test-install: test-cpp
	.venv/bin/cmake --install $(BUILD) --component cpp --prefix $(BUILD)/installed
	.venv/bin/cmake -S examples/cpp -B $(BUILD)/example -DCMAKE_PREFIX_PATH="$(CURDIR)/$(BUILD)/installed"
	.venv/bin/cmake --build $(BUILD)/example
	$(BUILD)/example/layer

test-python: build .venv/test.stamp
	.venv/bin/python -m pytest -q

# The oldest transformers that Turnout supports, ahead of .venv's own on the path. Slow tests run too.
test-oldest: build .venv/test.stamp .venv/oldest.stamp
	PYTHONPATH="$(CURDIR)/.venv/oldest" .venv/bin/python -m pytest -q -m '' -k 'not near_fp32' \
	  $(addprefix tests/models/test_,releases.py generation.py stock_attention.py adapters.py) \
	  tests/serve/test_parsing.py tests/serve/test_prompts.py

# What CI leaves out. Its parts share the cores, where spinning OpenMP threads would crawl.
test-slow: build .venv/clients.stamp .venv/vllm.stamp .venv/oldest.stamp
	OMP_WAIT_POLICY=passive $(MAKE) -k -j$(JOBS) --output-sync slow-python slow-vllm test-oldest

slow-python: build .venv/clients.stamp
	.venv/bin/python -m pytest -q -m slow --ignore-glob='tests/engines/test_vllm_*.py'

slow-vllm: $(BUILT) .venv/vllm.stamp
	$(LINK_INTO_VLLM)
	.venv/vllm/bin/python -m pytest -q -m slow tests/engines/test_vllm_*.py

test-gpu: build .venv/test.stamp
	@.venv/bin/turnout explain granite-1b --device cuda >/dev/null  # fails where every test would be skipped
	.venv/bin/python -m pytest -q -m 'gpu and not slow'

# `make test` skips these.
test-vllm: $(BUILT) .venv/vllm.stamp
	$(LINK_INTO_VLLM)
	.venv/vllm/bin/python -m pytest -q tests/engines/test_vllm_*.py

# Compiles for the other cards. It takes nvcc and clang++-22.
test-targets: .venv/run.stamp
	.ci/targets $(JOBS)

# Links the package with a real ROCm runtime. It takes micromamba.
test-rocm: .venv/run.stamp
	.ci/rocm $(WERROR)

lint: .venv/lint.stamp python/turnout/_native.pyi
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy
	@.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	@printf '%s\n' $(filter %.cpp %.cu,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 .ci/tidy

format: .venv/lint.stamp
	.venv/bin/ruff format
	@.venv/bin/clang-format -i $(CXX_FILES)

# The build generates the stub, and mypy looks for it beside the package's sources.
python/turnout/_native.pyi: $(BUILT)
	cp $(BUILD)/python/bindings/_native.pyi $@

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt uv

# The build needs no PyTorch, so `make -j` compiles while that downloads.
.venv/tools.stamp: pyproject.toml constraints.txt | .venv/bin/uv
	$(INSTALL) --group build
	@touch $@

.venv/run.stamp: .venv/tools.stamp
	$(INSTALL) --requirements pyproject.toml --extra transformers
	@touch $@

.venv/test.stamp: .venv/run.stamp
	$(INSTALL) --requirements pyproject.toml --extra test
	@touch $@

.venv/oldest.stamp: pyproject.toml | .venv/bin/uv
	rm -rf .venv/oldest
	.venv/bin/uv pip install --python .venv/bin/python --target .venv/oldest --no-deps --resolution lowest \
	  "$$(grep -o 'transformers>=[0-9.]*' pyproject.toml)"
	@touch $@

.venv/clients.stamp: .venv/test.stamp
	$(INSTALL) --group clients
	@touch $@

# Only on a GPU does vLLM need all its dependencies.
.venv/vllm.stamp: tests/engines/requirements.txt | .venv/bin/uv
	rm -rf .venv/vllm
	.venv/bin/uv venv --python .venv/bin/python .venv/vllm
	.venv/bin/uv pip install --python .venv/vllm/bin/python --requirements $< \
	  $$(nvidia-smi -L >/dev/null 2>&1 || echo --no-deps)
	@touch $@

.venv/lint.stamp: .venv/test.stamp
	$(INSTALL) --group lint
	@touch $@

# pip, unlike uv, shows the compiler's progress.
$(BUILT): .venv/tools.stamp CMakeLists.txt $(NATIVE)
	@rm -f .venv/built-*.stamp
	.venv/bin/python -m pip install --verbose --no-deps --no-build-isolation --editable . \
	  -Cbuild-dir=$(BUILD) -Ccmake.define.TURNOUT_TESTS=OFF \
	  -Ccmake.define.TURNOUT_CUDA=$(CUDA) -Ccmake.define.TURNOUT_HIP=$(HIP) \
	  -Ccmake.define.TURNOUT_TARGETS=$(TARGETS) -Ccmake.define.TURNOUT_WERROR=$(WERROR)
	@touch $@
