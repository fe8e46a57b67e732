# Each target sets up what it needs: system packages, .venv, and the build.

PYTHON ?= python3
PREFIX ?= /usr/local
BIN := .venv/bin
CXX_SOURCES = $(shell find include src python tests examples bench -name '*.cu*' -o -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
# The linters and the Clang of the same release as the LLVM in use.
LLVM_BIN = $(shell sed -n 's|^LLVM_DIR:[A-Z]*=\(.*\)/lib/cmake/llvm|\1/bin|p' build/CMakeCache.txt)

WITH_CLANG = -DCMAKE_C_COMPILER=$(LLVM_BIN)/clang -DCMAKE_CXX_COMPILER=$(LLVM_BIN)/clang++
RUNTIME_ONLY := -G Ninja -DTREADLE_COMPILER=OFF -DTREADLE_TESTS=ON
INSTALLED := treadle treadle_compiler treadle_runtime treadle_runtime_static
FUZZERS ?= onnx tdl npy ir
SECONDS_EACH ?= 600
GPU_TESTS := cuda cuda_torch features kernels runtime schedules sorting
KIT_PYTHON ?= python3.12
EMULATED_CUDA := CUDA_HOME="$(CURDIR)/build/tests/cuda" LD_LIBRARY_PATH="$(CURDIR)/build/tests/cuda"

# Trust the system's certificates, as pip does.
export UV_SYSTEM_CERTS ?= 1
export HF_HUB_DISABLE_TELEMETRY := 1
export ORT_DISABLE_TELEMETRY := 1
# Some containers set this. Each of the tests' many processes would then compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build install wheel demo test test-all test-bounds test-gpu test-packages test-sanitizers test-threads fuzz sanitized lint format docs bench bench-wide bench-gpu gpu-kit zoo clean
.NOTPARALLEL:
.SECONDARY:

build: build/build.ninja
	cmake --build build --target treadle _runtime _compiler
	@ln -sf ../../build/treadle $(BIN)/treadle
	@$(BIN)/python tools/link_package.py

demo: build .venv/demo.done
	$(BIN)/python examples/demo.py

install: build/build.ninja
	cmake --build build --target $(INSTALLED)
	cmake --install build --prefix "$(PREFIX)"

wheel: .venv/wheel.done
	tools/install-packages.sh wheel
	rm -rf build-wheel/dist
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build-wheel/dist . \
	  -C build-dir=build-wheel -C cmake.define.TREADLE_STATIC_LLVM=ON
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --wheel-dir dist build-wheel/dist/*.whl

# `make test` leaves out the slow tests, and takes a fixed sample of each long suite.
test: PYTEST_OPTIONS := --quick
test-all: build/programs/done
test test-all: build .venv/test.done
	tools/install-packages.sh test
	cmake build
	cmake --build build
ifeq ($(shell uname -m),x86_64)
	cmake -S . -B build-aarch64 $(RUNTIME_ONLY) --toolchain cmake/aarch64.cmake
	cmake --build build-aarch64
endif
	build/tests/cpp/treadle_tests --gtest_brief=1
	build/tests/runtime/runtime_tests --gtest_brief=1
	$(BIN)/pytest -q -n auto --dist loadfile $(PYTEST_OPTIONS)
	$(EMULATED_CUDA) TREADLE_TEST_GPU=cuda $(BIN)/pytest -q -n auto $(PYTEST_OPTIONS) -k cuda $(GPU_TESTS:%=tests/python/gpu/test_gpu_%.py)

# The demo, with the oldest release of each dependency that pyproject.toml allows, and nothing else.
test-bounds: build
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/oldest
	$(BIN)/uv pip install --quiet --python build/oldest --resolution lowest-direct -r pyproject.toml --group demo
	build/oldest/bin/python tools/link_package.py
	build/oldest/bin/python examples/demo.py

# The tests that `make test` runs on OpenCL, on an NVIDIA GPU. With EMULATED=1 they need none.
test-gpu: build .venv/test.done
	cmake build
	cmake --build build
	$(if $(EMULATED),$(EMULATED_CUDA)) TREADLE_TEST_GPU=cuda $(BIN)/pytest -q -n 2 -k cuda

test-packages: wheel .venv/test.done
	$(BIN)/pytest -q tests/packages

sanitized: build .venv/test.done
	tools/install-packages.sh sanitizers
	cmake -S . -B build-asan -G Ninja -DTREADLE_TESTS=ON $(WITH_CLANG) -DTREADLE_SANITIZE=address,undefined \
	  -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	cmake --build build-asan --target treadle _runtime _compiler treadle_tests runtime_tests $(FUZZERS:%=fuzz_%)

# Run `make test` first: some tests use the plain libraries.
# With pytest's default capture, a sanitizer's report would be lost with the process that it ends.
test-sanitizers: sanitized
	build-asan/tests/cpp/treadle_tests --gtest_brief=1
	build-asan/tests/runtime/runtime_tests --gtest_brief=1
	tools/sanitized-python.sh -m pytest -q -n auto --dist loadfile --capture=sys

test-threads: build/build.ninja
	tools/install-packages.sh sanitizers
	cmake -S . -B build-tsan $(RUNTIME_ONLY) $(WITH_CLANG) -DTREADLE_SANITIZE=thread
	cmake --build build-tsan --target runtime_tests
	build-tsan/tests/runtime/runtime_tests --gtest_brief=1

fuzz: sanitized
	$(BIN)/python tests/fuzz/seeds.py build-asan/corpus
	for name in $(FUZZERS); do \
	  build-asan/tests/fuzz/fuzz_$$name -max_total_time=$(SECONDS_EACH) -timeout=30 -max_len=32768 \
	    -artifact_prefix=build-asan/$$name- build-asan/corpus/$$name || exit 1; \
	done

lint: build/build.ninja .venv/lint.done
	tools/install-packages.sh lint
	cmake build
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(LLVM_BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/python tools/tidy.py $(LLVM_BIN)/clang-tidy

format: build/build.ninja .venv/lint.done
	tools/install-packages.sh lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(LLVM_BIN)/clang-format -i $(CXX_SOURCES)

# The manual, as a site in build-docs.
docs: .venv/docs.done
	$(BIN)/mkdocs build

# A peer that does not install shows as such in the tables.
bench: build .venv/test.done .venv/bench.done build/programs/done
	tools/install-packages.sh test
	-$(BIN)/uv pip install --quiet --python $(BIN)/python --group openvino
	-$(BIN)/uv pip install --quiet --python $(BIN)/python --group nncf
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group generation --no-binary llama-cpp-python
	$(BIN)/python bench/run.py

bench-wide: build .venv/test.done
	-$(BIN)/uv pip install --quiet --python $(BIN)/python --group openvino
	$(BIN)/python bench/wide.py

bench-gpu: build .venv/nvcc.done
	$(BIN)/python bench/gpu.py

# A folder that checks and times Treadle on a GPU machine. It has Treadle for Python 3.12, with LLVM linked in.
gpu-kit: .venv/system.done
	tools/install-packages.sh wheel
	$(BIN)/uv venv --quiet --allow-existing --python $(KIT_PYTHON) build-kit/venv
	$(BIN)/uv pip install --quiet --python build-kit/venv --group build
	$(BIN)/uv pip install --quiet --python build-kit/venv --group kit --target build-kit/packages
	cmake -S . -B build-kit -G Ninja -DTREADLE_STATIC_LLVM=ON -DPython_EXECUTABLE="$(CURDIR)/build-kit/venv/bin/python"
	cmake --build build-kit --target _runtime _compiler
	$(BIN)/python tools/pack_gpu_kit.py build-kit dist/gpu-kit

zoo: build .venv/test.done
	tools/install-packages.sh test
	$(BIN)/python bench/zoo.py

clean:
	rm -rf build build-* dist python/treadle/*.so

.venv/system.done: tools/install-packages.sh
	tools/install-packages.sh
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	@touch $@

# One of pyproject.toml's dependency groups. uv keeps its downloads, so another clone does not repeat them.
.venv/%.done: pyproject.toml .venv/system.done
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group $*
	@touch $@

# The environment of the libraries that are tested with Treadle in place of ONNX Runtime.
build/programs/done: pyproject.toml .venv/system.done
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python build/programs
	$(BIN)/uv pip install --quiet --python build/programs --group programs
	build/programs/bin/python tools/link_package.py
	@touch $@

build/build.ninja: .venv/build.done
	cmake -S . -B build -G Ninja -DTREADLE_TESTS=ON -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	@touch $@
