#include "codegen/gpu/toolkit.h"

#include <glob.h>

#include <algorithm>
#include <charconv>
#include <tuple>

#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// The last path that fits a pattern, or none.
std::string find_path(const std::string& home, const std::string& pattern) {
  std::string escaped;
  for (const char c : home)
    escaped += std::string(std::string_view("\\*?[]{},").find(c) != std::string_view::npos, '\\') + c;
  glob_t found{};
  const bool any = glob((escaped + pattern).c_str(), GLOB_BRACE, nullptr, &found) == 0;
  std::string path = any ? found.gl_pathv[found.gl_pathc - 1] : "";
  globfree(&found);
  return path;
}

std::string folder_with(const std::string& home, const std::string& header) {
  const std::string path = find_path(home, "/{include,include/cccl}/" + header);
  return path.empty() ? "" : path.substr(0, path.size() - header.size() - 1);
}

/// From a name that ends as in ".so.13.2".
int version_of(const std::string& library) {
  int major = 0;
  int minor = 0;
  const char* end = library.data() + library.size();
  const char* dot = std::from_chars(library.data() + library.rfind(".so.") + 4, end, major).ptr;
  if (dot != end) std::from_chars(dot + 1, end, minor);
  return (major * 1000) + (minor * 10);
}

Toolkit parts_in(const std::string& home) {
  Toolkit parts{home, find_path(home, "/{lib,lib64}/libnvrtc.so.1[2-9]"),
                find_path(home, "/{lib,lib64}/libnvrtc-builtins.so.*")};
  if (!parts.builtins.empty()) parts.version = version_of(parts.builtins);
  parts.headers = folder_with(home, "cuda_fp16.h");
  parts.cub = folder_with(home, "cub/block/block_scan.cuh");
  return parts;
}

}  // namespace

Toolkit find_toolkit(const std::vector<std::string>& chosen, const std::vector<std::string>& others,
                     int driver_version) {
  std::vector<Toolkit> all;
  for (const auto* homes : {&chosen, &others}) std::ranges::transform(*homes, std::back_inserter(all), parts_in);
  const auto merit = [&](const Toolkit& toolkit) {
    const bool is_chosen = std::ranges::count(chosen, toolkit.home) > 0;
    const bool suits_driver = driver_version == 0 || toolkit.version <= driver_version;
    const bool is_whole = !toolkit.headers.empty() && !toolkit.cub.empty();
    return std::tuple(!toolkit.nvrtc.empty(), is_chosen, is_chosen || suits_driver, is_chosen || is_whole);
  };
  const auto best = std::ranges::max_element(all, {}, merit);
  if (best == all.end() || best->nvrtc.empty()) {
    fail(
        "compiling for CUDA needs NVRTC 12 or later, which is not in {}; install treadle[cuda], or set CUDA_HOME to a "
        "toolkit",
        join(all, [](const Toolkit& toolkit) { return toolkit.home; }));
  }
  Toolkit found = *best;
  for (const Toolkit& other : all) {
    if (found.headers.empty()) found.headers = other.headers;
    if (found.cub.empty()) found.cub = other.cub;
  }
  return found;
}

}  // namespace treadle
