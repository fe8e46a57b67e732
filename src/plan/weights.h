#pragma once

#include <map>
#include <variant>

#include "ir/job.h"
#include "kernels/implementation.h"

namespace treadle {

/// The layout of a model's weights: constants as they are, and what preparations make of them, in order of first use.
class Weights {
 public:
  using Constant = std::shared_ptr<const Tensor>;
  /// A constant, or the offset of an earlier preparation's result.
  using Operand = std::variant<Constant, int64_t>;

  /// Each returns an offset in bytes. Equal requests share one.
  int64_t add(const Constant& constant);
  /// `operands` has an entry for each of the kernel's buffers: a null constant for the result.
  int64_t add(const Preparation& preparation, const std::vector<Operand>& operands);

  int64_t size() const { return size_; }
  /// The offsets at which to cut them into pieces that other models may share. Each large entry is one.
  std::vector<int64_t> piece_starts() const;
  void fill(char* destination, const Evaluator& evaluate) const;

 private:
  struct Entry {
    int64_t offset = 0;
    std::optional<Kernel> kernel;  ///< Without one, the entry is its only operand.
    std::vector<Operand> operands;
  };

  int64_t add(Entry entry, int64_t bytes);

  std::vector<Entry> entries_;
  std::map<std::pair<std::string, std::vector<Operand>>, int64_t> offsets_;
  int64_t size_ = 0;
};

}  // namespace treadle
