#pragma once

#include <functional>
#include <span>

#include "runtime/format/signature.h"
#include "support/tensor.h"

namespace treadle {

/// An argument of a callback. A scalar is a view with no dimensions.
struct CallbackArgument {
  TensorView view;
  bool is_scalar = false;
  bool is_writable = false;
};

/// Returns the bits of a value of `result`, unless that is `DType::Pointer`. Worker threads may call it, several at
/// once. What it throws reaches the model's caller.
using Callback = std::function<uint64_t(std::span<const CallbackArgument> arguments, DType result)>;

/// The user's functions that a model calls, found and loaded.
class Externals {
 public:
  Externals(const std::vector<External>& externals, std::vector<Callback> callbacks);

  void* address(int64_t number) const { return addresses_[number]; }
  /// See `abi::Table::callback`.
  void call_back(int64_t number, const int64_t* words, void* result) const;

 private:
  std::vector<Callback> callbacks_;
  std::vector<void*> addresses_;
  std::vector<std::shared_ptr<void>> libraries_;
};

}  // namespace treadle
