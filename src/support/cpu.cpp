#include "support/cpu.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include <fstream>
#include <utility>

#include "support/fork_guard.h"

namespace treadle {

bool host_can_run(std::string_view name) {
#ifdef __x86_64__
  const bool v3 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool v4 = v3 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return (name == "x86-64-v3" && v3) || (name == "x86-64-v4" && v4);
#elif defined(__aarch64__)
  return name == "aarch64-linux";
#else
  return false;
#endif
}

bool host_has_feature(std::string feature) {
#ifdef __aarch64__
  if (feature == "dotprod") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (feature == "fullfp16") return getauxval(AT_HWCAP) & HWCAP_ASIMDHP;
  if (feature == "neon") return true;
#elif defined(__x86_64__)
  // An emulator answers these truly, while /proc/cpuinfo describes its host.
  if (feature == "avx512vnni") return __builtin_cpu_supports("avx512vnni");
  if (feature == "avx512bf16") return __builtin_cpu_supports("avx512bf16");
  if (feature == "avxvnni") return __builtin_cpu_supports("avxvnni");
#endif
  constexpr std::pair<std::string_view, std::string_view> kLinuxNames[] = {
      {"sse3", "pni"}, {"bmi", "bmi1"}, {"lzcnt", "abm"}, {"pclmul", "pclmulqdq"}, {"sha", "shani"}};
  const auto is_separator = [](char c) { return c == '_' || c == '-' || c == '.'; };
  std::erase_if(feature, is_separator);
  for (const auto& [llvm_name, linux_name] : kLinuxNames) {
    if (feature == llvm_name) feature = linux_name;
  }
  const ForkGuard guard;
  static const std::string listed = [&] {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
      std::erase_if(line, is_separator);
      if (line.starts_with("flags") || line.starts_with("Features")) return line + " ";
    }
    return std::string();
  }();
  return listed.find(" " + feature + " ") != std::string::npos;
}

}  // namespace treadle
