#include "support/bytes.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "support/error.h"

namespace treadle {
namespace {

constexpr int64_t kHugePage = 2 << 20;

std::shared_ptr<char> allocate_huge(int64_t size) {
  const size_t mapped = size + kHugePage;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  char* start = static_cast<char*>(base) + (-reinterpret_cast<uintptr_t>(base) % kHugePage);
  madvise(start, size, MADV_HUGEPAGE);
  return {start, [base, mapped](char*) { munmap(base, mapped); }};
}

}  // namespace

Bytes Bytes::allocate(int64_t size) {
  std::shared_ptr<char> data;
  if (size >= kHugePage) {
    data = allocate_huge(size);
  } else if (size >= 0) {
    data.reset(static_cast<char*>(std::aligned_alloc(kAlignment, round_up(size + 1, kAlignment))), std::free);
  }
  if (!data) fail("out of memory: cannot allocate {} bytes", size);
  return {std::move(data), size};
}

Bytes Bytes::zeros(int64_t size) {
  Bytes bytes = allocate(size);
  // Fresh pages are zero already.
  if (size < kHugePage) std::fill_n(bytes.data(), size, 0);
  return bytes;
}

Bytes Bytes::copy(std::string_view bytes) {
  Bytes out = allocate(std::ssize(bytes));
  std::ranges::copy(bytes, out.data());
  return out;
}

Bytes Bytes::share(std::string_view part) const {
  return {std::shared_ptr<char>(data_, data() + (part.data() - data())), std::ssize(part)};
}

}  // namespace treadle
