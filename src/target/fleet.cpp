#include "target/fleet.h"

#include <algorithm>

#include "support/error.h"
#include "support/text.h"
#include "target/target.h"

namespace treadle {

std::vector<std::string> fleet_of(std::string_view list) {
  std::vector<std::string> names;
  for (size_t begin = 0; begin <= list.size();) {
    const size_t end = std::min(list.find(',', begin), list.size());
    const std::string name(list.substr(begin, end - begin));
    begin = end + 1;
    const Target target = find_target(name);
    if (!names.empty() && target.device != find_target(names[0]).device)
      fail("the targets of one model differ only in their CPUs, but {} and {} differ in their GPUs", quote(names[0]),
           quote(name));
    if (std::ranges::none_of(names, [&](const std::string& known) { return str(find_target(known)) == str(target); }))
      names.push_back(name);
  }
  std::ranges::stable_sort(names, std::greater(), [](const std::string& name) {
    const Target target = find_target(name);
    return std::pair(target.vector_bytes, target.extensions.size());
  });
  return names;
}

}  // namespace treadle
