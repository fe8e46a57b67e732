#pragma once

// How much of the machine this process may use.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace treadle {

/// The tightest CPU quota, in whole CPUs rounded up, on a process's cgroup or any cgroup above it. `membership` is a
/// file in the format of /proc/self/cgroup, and `root` is where cgroups (version 1 or 2) are mounted.
std::optional<int> cgroup_cpu_quota(const std::string& membership, const std::string& root);

/// The same for memory, in bytes.
std::optional<int64_t> cgroup_memory_limit(const std::string& membership, const std::string& root);

/// The machine's memory and swap, within the cgroup's limit. A process that touches more is killed.
int64_t usable_memory();

struct NumaNode {
  std::vector<int> cpus;
  int cores = 0;  ///< Two hardware threads of a core share its vector units, so they count once.
};

/// The nodes that have any of `cpus`, starting with that of the CPU `near`. `root` is like /sys/devices/system/cpu.
std::vector<NumaNode> numa_nodes(const std::vector<int>& cpus, int near, const std::string& root);

/// The physical cores in the process's affinity mask.
struct Cores {
  int count = 1;             ///< How many threads they can keep busy, within the cgroup's quota.
  bool is_rationed = false;  ///< Whether it is the quota that sets that.
  std::vector<NumaNode> nodes;
};
Cores usable_cores();
/// Its `count`, without the search for each CPU's node.
int usable_cpus();

/// Whether TREADLE_POISON=1 asks for the checking mode, which driver/poison.h describes.
bool is_checking_mode();

}  // namespace treadle
