#pragma once

// Fitting printed IR into a width.

#include <string>
#include <string_view>

namespace treadle {

/// Breaks each line that is longer than `width`, outside as many brackets as it can. A quoted string is never broken.
std::string wrap_code(std::string_view text, size_t width);

/// Puts "..." for what brackets hold, from the innermost outward, until the text fits. Failing that, it cuts the end.
std::string shorten_code(std::string_view text, size_t width);

}  // namespace treadle
