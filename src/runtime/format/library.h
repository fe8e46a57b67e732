#pragma once

#include <string_view>

#include "runtime/abi.h"

namespace treadle {

/// Generated code, loaded from the bytes of a shared object.
class Library {
 public:
  explicit Library(std::string_view shared_object);
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library();

  abi::Entry entry() const { return entry_; }

 private:
  void* handle_ = nullptr;
  abi::Entry entry_ = nullptr;
};

}  // namespace treadle
