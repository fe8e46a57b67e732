#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that are missing. An argument adds those for lint, test, wheel or sanitizers.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "This system has no apt-get, so the libraries that docs/install.md lists are taken to be installed." >&2
  exit 0
fi

installed() { [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }
available() { [ -n "$(apt-cache madison "$1")" ]; }
apt_get() { $([ "$(id -u)" = 0 ] || echo sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"; }
newest_llvm() {
  for version in 22 21 20 19; do
    if "$1" "liblld-$version-dev"; then echo "$version" && return; fi
  done
}

llvm=$(newest_llvm installed)
if [ -z "$llvm" ]; then
  apt_get update
  llvm=$(newest_llvm available)
fi
if [ -z "$llvm" ]; then
  echo "Treadle needs LLVM 19 to 22, which this release does not package. Use Debian 12, Ubuntu 24.04 or newer." >&2
  exit 1
fi

wanted=(g++ cmake ninja-build ccache python3-dev python3-venv "llvm-$llvm-dev" "liblld-$llvm-dev" "lld-$llvm"
  zlib1g-dev libzstd-dev libfmt-dev libcli11-dev libprotozero-dev libxxhash-dev opencl-c-headers
  nlohmann-json3-dev libgtest-dev libgmock-dev)
case "${1:-}-$(uname -m)" in
  lint-*) wanted+=("clang-format-$llvm" "clang-tidy-$llvm") ;;
  test-x86_64) wanted+=(qemu-user g++-aarch64-linux-gnu) ;&
  test-*) wanted+=(pkg-config pocl-opencl-icd ocl-icd-libopencl1 oclgrind) ;;
  wheel-*) wanted+=("libpolly-$llvm-dev") ;;
  sanitizers-*) wanted+=("clang-$llvm" "libclang-rt-$llvm-dev") ;;
esac

missing=()
for package in "${wanted[@]}"; do installed "$package" || missing+=("$package"); done
if [ ${#missing[@]} -gt 0 ]; then
  echo "Installing ${missing[*]}"
  apt_get update
  apt_get install -y --no-install-recommends "${missing[@]}"
fi
