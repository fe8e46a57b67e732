#pragma once

// How much of the machine this process may use.

#include <cstdint>
#include <optional>
#include <string>

namespace treadle {

/// The tightest CPU quota, in whole CPUs rounded up, on a process's cgroup or any cgroup above it. `membership` is a
/// file in the format of /proc/self/cgroup, and `root` is where cgroups (version 1 or 2) are mounted.
std::optional<int> cgroup_cpu_quota(const std::string& membership, const std::string& root);

/// The same for memory, in bytes.
std::optional<int64_t> cgroup_memory_limit(const std::string& membership, const std::string& root);

/// The machine's memory and swap, within the cgroup's limit. A process that touches more is killed.
int64_t usable_memory();

/// How many threads this process can keep busy: the physical cores in its affinity mask, within its cgroup's quota.
int usable_cpus();

/// Whether TREADLE_POISON=1 asks for the checking mode, which driver/poison.h describes.
bool is_checking_mode();

}  // namespace treadle
