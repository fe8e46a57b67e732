#pragma once

// What lets a model go on working in a forked child, whatever the parent's other threads were doing.

#include <cstdint>
#include <mutex>

namespace treadle {

/// A mutex for `owner` that no thread holds during a fork. Owners may share one, so hold only one at a time.
std::mutex& fork_safe_mutex(const void* owner);

/// Grows in the child of each fork, in which only the forking thread exists.
uint32_t fork_count();

}  // namespace treadle
