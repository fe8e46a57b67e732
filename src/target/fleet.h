#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace treadle {

/// The names in a list of targets that commas divide, each once. A target comes before any other that is a worse choice
/// for a CPU that can run both. An unknown name is an `Error`.
std::vector<std::string> fleet_of(std::string_view list);

}  // namespace treadle
