#pragma once

#include <unistd.h>

#include <chrono>

#include "support/error.h"

namespace treadle {

/// One line on standard error, if that is a terminal. It is rewritten as the work goes on, and erased at its end.
class ProgressLine {
 public:
  /// Work that takes less than `delay` shows nothing.
  explicit ProgressLine(std::chrono::milliseconds delay = std::chrono::milliseconds(200))
      : due_(Clock::now() + delay) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (is_shown_) std::fputs("\r\x1b[K", stderr);
  }

  void update(std::string_view phase, size_t done, size_t total) {
    if (Clock::now() < due_ || !isatty(STDERR_FILENO)) return;
    const std::string count = total == 0 ? "..." : fmt::format(" {}/{}", done, total);
    std::fputs(fmt::format("\r\x1b[K{}{}", phase, count).c_str(), stderr);
    is_shown_ = true;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point due_;
  bool is_shown_ = false;
};

}  // namespace treadle
