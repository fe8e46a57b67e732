#pragma once

#include <unistd.h>

#include "support/error.h"
#include "tune/clock.h"

namespace treadle::cli {

/// One line on standard error that is rewritten as the work goes on, and erased at its end.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (is_shown_) std::fputs("\r\x1b[K", stderr);
  }

  void update(std::string_view phase, size_t done, size_t total) {
    if (watch_.seconds() < 0.2 || !isatty(STDERR_FILENO)) return;
    fmt::print(stderr, "\r\x1b[K{}{}", phase, total == 0 ? "..." : fmt::format(" {}/{}", done, total));
    is_shown_ = true;
  }

 private:
  tune::Stopwatch watch_;
  bool is_shown_ = false;
};

}  // namespace treadle::cli
