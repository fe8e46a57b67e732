#include "support/work_split.h"

#include <algorithm>

#include "support/bytes.h"

namespace treadle {
namespace {

/// With this many pieces for each thread, one piece more or less hardly matters.
constexpr int64_t kManyPieces = 6;
/// The same for the tasks of a product, where another block costs another pass over the weights.
constexpr int64_t kManyTasks = 8;

int64_t blocks_for_tasks(int64_t fewest, int64_t tasks_per_block, int64_t threads) {
  const int64_t tasks = fewest * tasks_per_block;
  if (tasks % threads == 0 || tasks >= threads * kManyTasks) return fewest;
  if (fewest >= threads) return round_up(fewest, threads);
  // Two tasks for each thread, or if one block gives that many already, two blocks.
  const int64_t wanted = tasks_per_block < threads ? ceil_divide(2 * threads, tasks_per_block) : 2;
  return std::max(fewest, std::min(wanted, threads));
}

}  // namespace

int64_t count_blocks(Split split, const Blocking& blocking, int64_t threads) {
  const auto [items, largest_block, tasks_per_block] = blocking;
  const int64_t fewest = ceil_divide(items, largest_block);
  if (split == Split::Nested) return fewest < threads ? fewest : std::min(round_up(fewest, threads), items);
  if (split == Split::ByBlock && items >= threads * kManyPieces) return std::min(round_up(fewest, threads), items);
  return std::min(blocks_for_tasks(fewest, tasks_per_block, threads), items);
}

bool is_uneven(int64_t tasks, int64_t threads) { return tasks % threads != 0 && tasks < threads * kManyPieces; }

}  // namespace treadle
