#pragma once

#include <algorithm>
#include <cstring>

#include "support/bytes.h"
#include "support/error.h"

namespace treadle {

/// Each target defines this. It may refuse the bytes with an `Error`, unless that is an internal one.
void fuzz(const Bytes& bytes);

}  // namespace treadle

// NOLINTNEXTLINE(readability-identifier-naming, misc-definitions-in-headers): libFuzzer's entry, once in each target.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  // A block of exactly this size, so that the sanitizer sees a read one past its end.
  const treadle::Bytes bytes(std::shared_ptr<char>(new char[size], std::default_delete<char[]>()),
                             static_cast<int64_t>(size));
  std::memcpy(bytes.data(), data, size);
  try {
    treadle::fuzz(bytes);
  } catch (const treadle::Error& error) {
    // libFuzzer watches strstr, and would learn to put these words into names.
    if (std::ranges::search(std::string_view(error.what()), std::string_view("internal error (please report it)")))
      throw;
  }
  return 0;
}
