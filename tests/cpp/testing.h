#pragma once

#include <gmock/gmock.h>

#include <functional>

#include "ir/parser.h"
#include "ir/printer.h"
#include "support/error.h"

namespace treadle {

using ::testing::HasSubstr;

/// The message of the `Error` that `work` raises.
inline std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// A kernel's text as the printer would lay it out.
inline std::string reprinted(std::string_view text) { return str(parse_kernel(text)); }

}  // namespace treadle
