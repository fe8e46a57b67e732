#include "runtime/machine.h"

#include <fmt/core.h>
#include <glob.h>
#include <sched.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <map>
#include <set>

#include "runtime/threads/affinity.h"
#include "support/file.h"
#include "support/fork_guard.h"

namespace treadle {
namespace {

/// The quota on one cgroup. Both versions write something other than a positive number for "none".
std::optional<int64_t> quota_of(const std::string& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return (quota + period - 1) / period;
}

std::optional<int64_t> memory_limit_of(const std::string& folder) {
  int64_t limit = 0;
  if (!(std::ifstream(folder + "/memory.max") >> limit)) std::ifstream(folder + "/memory.limit_in_bytes") >> limit;
  return limit > 0 ? std::optional(limit) : std::nullopt;
}

/// The least that `limit_of` gives for the process's cgroup of this controller, and those above it.
std::optional<int64_t> tightest(const std::string& membership, const std::string& root, const std::string& controller,
                                std::optional<int64_t> (*limit_of)(const std::string&)) {
  std::optional<int64_t> least;
  std::ifstream lines(membership);
  for (std::string id, controllers, path;
       std::getline(lines, id, ':') && std::getline(lines, controllers, ':') && std::getline(lines, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    // A container may see its own cgroup as the root, under a path that does not exist for it, so go all the way up.
    while (true) {
      if (const auto limit = limit_of(fmt::format("{}/{}{}", root, controllers, path)))
        least = std::min(*limit, least.value_or(*limit));
      const size_t slash = path.rfind('/');
      if (slash == std::string::npos) break;
      path.resize(slash);
    }
  }
  return least;
}

constexpr const char* kCpuFolder = "/sys/devices/system/cpu";

int count_cores(const std::vector<int>& cpus, const std::string& root) {
  std::set<std::string> cores;
  for (const int cpu : cpus) {
    std::string siblings = std::to_string(cpu);
    std::ifstream(fmt::format("{}/cpu{}/topology/thread_siblings_list", root, cpu)) >> siblings;
    cores.insert(siblings);
  }
  return static_cast<int>(cores.size());
}

Cores within_quota(int cores) {
  const int quota = cgroup_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup").value_or(INT_MAX);
  return {std::clamp(cores, 1, quota), quota < cores};
}

/// A CPU's folder has a link with the name of its node, unless the system knows of no nodes.
std::string node_of(const std::string& folder) {
  glob_t found{};
  const bool has_node =
      glob((folder + "/node[0-9]*").c_str(), 0, nullptr, &found) == 0;  // NOLINT(concurrency-mt-unsafe)
  std::string name = has_node ? found.gl_pathv[0] + folder.size() : "";
  globfree(&found);
  return name;
}

}  // namespace

std::vector<NumaNode> numa_nodes(const std::vector<int>& cpus, int near, const std::string& root) {
  std::map<std::string, std::vector<int>> by_name;
  for (const int cpu : cpus) by_name[node_of(fmt::format("{}/cpu{}", root, cpu))].push_back(cpu);
  std::vector<NumaNode> nodes;
  for (const auto& [name, own] : by_name)
    nodes.insert(std::ranges::count(own, near) > 0 ? nodes.begin() : nodes.end(), {own, count_cores(own, root)});
  return nodes;
}

std::optional<int> cgroup_cpu_quota(const std::string& membership, const std::string& root) {
  return tightest(membership, root, "cpu", quota_of);
}

std::optional<int64_t> cgroup_memory_limit(const std::string& membership, const std::string& root) {
  return tightest(membership, root, "memory", memory_limit_of);
}

int64_t usable_memory() {
  const ForkGuard guard;
  static const int64_t bytes = [] {
    struct sysinfo system{};
    const auto all = sysinfo(&system) == 0
                         ? static_cast<int64_t>((system.totalram + system.totalswap) * system.mem_unit)
                         : INT64_MAX;
    return std::min(all, cgroup_memory_limit("/proc/self/cgroup", "/sys/fs/cgroup").value_or(all));
  }();
  return bytes;
}

Cores usable_cores() {
  std::vector<NumaNode> nodes = numa_nodes(allowed_cpus(), sched_getcpu(), kCpuFolder);
  int count = 0;
  for (const NumaNode& node : nodes) count += node.cores;
  Cores cores = within_quota(count);
  cores.nodes = std::move(nodes);
  return cores;
}

int usable_cpus() { return within_quota(count_cores(allowed_cpus(), kCpuFolder)).count; }

bool is_checking_mode() { return environment("TREADLE_POISON") == "1"; }

}  // namespace treadle
