#pragma once

// What the CPU of this machine can do.

#include <string>
#include <string_view>

namespace treadle {

/// Whether this machine can run code compiled for the named target.
bool host_can_run(std::string_view name);
/// Whether this CPU has a feature, by LLVM's name for it.
bool host_has_feature(std::string feature);

}  // namespace treadle
