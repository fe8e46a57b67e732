#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace treadle {

/// `text` in double quotes, with quotes, backslashes and control characters escaped.
std::string quote(std::string_view text);

/// Joins `show(item)` for each item.
template <class Items, class Show>
std::string join(const Items& items, const Show& show, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += show(item);
    first = false;
  }
  return text;
}

template <class Items>
std::string join(const Items& items) {
  return join(items, [](const auto& item) { return item; });
}

/// The first of `wanted`, `wanted_2`, `wanted_3` and so on that `accepts` does.
template <class Accepts>
std::string unique_name(const std::string& wanted, Accepts accepts) {
  std::string name = wanted;
  for (int suffix = 2; !accepts(name); ++suffix) name = wanted + "_" + std::to_string(suffix);
  return name;
}

/// A list of numbers as "(2, 3)".
std::string str(std::span<const int64_t> numbers);

/// Run-time messages are templates in which each "{}" stands for a number. This protects text that goes into one.
std::string escape_braces(std::string_view text);

/// Fills in such a template. `values` holds one number per "{}".
std::string fill_message(std::string_view text, const int64_t* values);
/// The same, with each "{}" replaced by what `next` returns.
std::string fill_message(std::string_view text, const std::function<std::string()>& next);

}  // namespace treadle
