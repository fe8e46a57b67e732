#pragma once

#include <fmt/core.h>

#include <stdexcept>

#include "support/error_kind.h"

namespace treadle {

/// Any failure that input can cause. The message names the place and the cause in the user's terms.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, ErrorKind kind = ErrorKind::General)
      : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> text, Args&&... args) {
  throw Error(fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> text, Args&&... args) {
  throw Error(fmt::format(text, std::forward<Args>(args)...), kind);
}

/// Reports a broken invariant of Treadle itself.
template <class... Args>
[[noreturn]] void bug(fmt::format_string<Args...> text, Args&&... args) {
  throw Error("internal error (please report it): " + fmt::format(text, std::forward<Args>(args)...));
}

/// What to tell a user about any exception, those of the standard library included.
inline const char* message_of(const std::exception& error) {
  const bool is_memory = dynamic_cast<const std::bad_alloc*>(&error) || dynamic_cast<const std::length_error*>(&error);
  return is_memory ? "out of memory" : error.what();
}

/// Runs `work`, and puts `place` in front of any error that it raises.
template <class Work>
decltype(auto) at_place(const std::string& place, Work&& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", place, error.what());
  }
}

}  // namespace treadle
