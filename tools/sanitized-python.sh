#!/usr/bin/env bash
# Runs .venv's Python with the package that `make sanitized` built.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
(cd "$root/python" && find treadle -type f ! -name '*.so' ! -name '*.pyc' -exec cp --parents -t "$root/build-asan/python" {} +)
clang=$(sed -n 's/^CMAKE_CXX_COMPILER:[A-Z]*=//p' "$root/build-asan/CMakeCache.txt")
runtime=$("$clang" -print-file-name="libclang_rt.asan-$(uname -m).so")
# Python never frees all of its memory, so leaks are left to the C++ tests and test_endurance.py.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=4:malloc_context_size=0
# The LLVM in PoCL gives the thread that first calls it a signal stack from the heap. AddressSanitizer would take that
# stack for its own, and abort when it fails to unmap it at the thread's end.
ASAN_OPTIONS+=:use_sigaltstack=0
export UBSAN_OPTIONS=print_stacktrace=1
LD_PRELOAD="$runtime libstdc++.so.6" PYTHONPATH="$root/build-asan/python" exec "$root/.venv/bin/python" "$@"
