#include "support/text.h"

#include <fmt/core.h>

namespace treadle {

std::string quote(std::string_view text) {
  std::string out = "\"";
  for (char c : text) {
    if (c == '"' || c == '\\') {
      out += {'\\', c};
    } else if (static_cast<unsigned char>(c) < ' ') {
      out += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      out += c;
    }
  }
  return out + '"';
}

std::string str(std::span<const int64_t> numbers) {
  return "(" + join(numbers, [](int64_t n) { return std::to_string(n); }) + ")";
}

std::string escape_braces(std::string_view text) {
  std::string out;
  for (char c : text) out.append(c == '{' ? 2 : 1, c);
  return out;
}

std::string fill_message(std::string_view text, const int64_t* values) {
  return fill_message(text, [&] { return std::to_string(*values++); });
}

std::string fill_message(std::string_view text, const std::function<std::string()>& next) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) == "{}") {
      out += next();
      ++i;
    } else {
      out += text[i];
      if (text.substr(i, 2) == "{{") ++i;
    }
  }
  return out;
}

}  // namespace treadle
