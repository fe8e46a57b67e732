#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "support/limits.h"

namespace treadle {

/// Every buffer that Treadle allocates starts on a cache line.
constexpr int64_t kAlignment = 64;

constexpr int64_t ceil_divide(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_divide(n, step) * step; }

/// A shared run of bytes: heap memory, a mapped file, or a part of either.
class Bytes {
 public:
  Bytes() = default;
  Bytes(std::shared_ptr<char> data, int64_t size) : data_(std::move(data)), size_(size) {}

  /// Aligned and uninitialised; on huge pages when big enough. Running out of memory is an `Error`.
  static Bytes allocate(int64_t size);
  static Bytes zeros(int64_t size);
  static Bytes copy(std::string_view bytes);

  char* data() const { return data_.get(); }
  int64_t size() const { return size_; }
  std::string_view view() const { return {data(), static_cast<size_t>(size_)}; }

  /// A part that keeps the whole alive. `part` must lie within `view()`.
  Bytes share(std::string_view part) const;

  template <class Deleter>
  bool has_deleter() const {
    return std::get_deleter<Deleter>(data_) != nullptr;
  }

 private:
  std::shared_ptr<char> data_;
  int64_t size_ = 0;
};

}  // namespace treadle
