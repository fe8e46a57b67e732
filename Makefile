# Each target sets up what it needs: system packages, .venv, and the build.

PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES = $(shell find src python tests -name '*.cpp' -o -name '*.h')
# The linters of the same release as the LLVM in use.
LLVM_BIN = $(shell sed -n 's|^LLVM_DIR:[A-Z]*=\(.*\)/lib/cmake/llvm|\1/bin|p' build/CMakeCache.txt)

# Trust the system's certificates, as pip does.
export UV_SYSTEM_CERTS ?= 1
export HF_HUB_DISABLE_TELEMETRY := 1
export ORT_DISABLE_TELEMETRY := 1

.PHONY: build demo test lint format bench zoo clean
.NOTPARALLEL:
.SECONDARY:

build: build/build.ninja
	cmake --build build --target treadle _runtime _compiler
	@ln -sf ../../build/treadle $(BIN)/treadle
	@$(BIN)/python tools/link_package.py

demo: build .venv/demo.done
	$(BIN)/python examples/demo.py

test: build .venv/test.done
	cmake --build build --target treadle_tests
	build/tests/cpp/treadle_tests --gtest_brief=1
	$(BIN)/pytest -q -n auto --dist loadfile

lint: build/build.ninja .venv/lint.done
	tools/install-packages.sh lint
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

# A peer that does not install shows as such in the tables.
bench: build .venv/test.done .venv/bench.done
	-$(BIN)/uv pip install --quiet --python $(BIN)/python --group openvino
	-$(BIN)/uv pip install --quiet --python $(BIN)/python --group tvm
	$(BIN)/python bench/run.py

zoo: build .venv/test.done
	$(BIN)/python bench/zoo.py

clean:
	rm -rf build python/treadle/*.so

.venv/system.done: tools/install-packages.sh
	tools/install-packages.sh
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	@touch $@

# One of pyproject.toml's dependency groups. uv keeps its downloads, so another clone does not repeat them.
.venv/%.done: pyproject.toml .venv/system.done
	$(BIN)/uv pip install --quiet --python $(BIN)/python --group $*
	@touch $@

build/build.ninja: .venv/build.done
	cmake -S . -B build -G Ninja -DTREADLE_TESTS=ON -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	@touch $@
