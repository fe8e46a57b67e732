#include "schedule/choices.h"

#include <algorithm>

namespace treadle {

std::string Choices::pick_named(const std::string& name, std::vector<std::string> options, const std::string& usual) {
  if (std::ranges::count(options, usual) == 0) options.push_back(usual);
  if (options.size() > 1 && std::ranges::count(knobs, name, &Knob::name) == 0) knobs.push_back({name, options, usual});
  const auto found = wanted.find(name);
  return found != wanted.end() && std::ranges::count(options, found->second) > 0 ? found->second : usual;
}

int64_t Choices::pick(const std::string& name, const std::vector<int64_t>& options, int64_t usual) {
  std::vector<std::string> names;
  for (const int64_t option : options) names.push_back(std::to_string(option));
  return std::stoll(pick_named(name, std::move(names), std::to_string(usual)));
}

int64_t Choices::scale(const std::string& name, const std::vector<int64_t>& percentages, int64_t usual) {
  return std::max<int64_t>(usual * pick(name + "_percent", percentages, 100) / 100, 1);
}

}  // namespace treadle
