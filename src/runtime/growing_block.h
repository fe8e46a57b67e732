#pragma once

#include "support/bytes.h"

namespace treadle {

/// Memory that keeps its contents as it grows. A large block grows by moving its pages, so it is never held twice.
class GrowingBlock {
 public:
  GrowingBlock() = default;
  GrowingBlock(const GrowingBlock&) = delete;
  GrowingBlock& operator=(const GrowingBlock&) = delete;
  ~GrowingBlock();

  char* data() const { return pages_ ? pages_ : small_.data(); }
  /// If it fails, the block is as it was.
  void reserve(int64_t size);

 private:
  Bytes small_;
  char* pages_ = nullptr;
  int64_t mapped_ = 0;
};

}  // namespace treadle
