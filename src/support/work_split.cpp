#include "support/work_split.h"

#include <algorithm>

#include "support/bytes.h"

namespace treadle {
namespace {

/// With this many pieces for each thread, one piece more or less hardly matters.
constexpr int64_t kManyPieces = 6;
/// The same for the tasks of a product, where another block costs another pass over the weights.
constexpr int64_t kManyTasks = 8;

int64_t blocks_for_tasks(int64_t fewest, const Blocking& blocking, int64_t threads) {
  const int64_t tasks = fewest * blocking.tasks_per_block;
  if (tasks % threads == 0 || tasks >= threads * kManyTasks) return fewest;
  if (fewest >= threads) return round_up(fewest, threads);
  // The time until the last thread ends, in items. A task's pass over its weights counts as half of one.
  const auto time = [&](int64_t blocks) {
    return ceil_divide(blocks * blocking.tasks_per_block, threads) * ((2 * ceil_divide(blocking.items, blocks)) + 1);
  };
  int64_t best = fewest;
  for (int64_t blocks = fewest + 1; blocks <= std::min(threads, blocking.items); ++blocks) {
    if (time(blocks) < time(best)) best = blocks;
  }
  return best;
}

/// The fewest blocks, from `fewest` on, among which the threads divide evenly, or that divide evenly among them.
int64_t even_blocks(int64_t fewest, int64_t threads) {
  if (fewest == 0 || fewest >= threads) return round_up(fewest, threads);
  int64_t blocks = fewest;
  while (threads % blocks != 0) ++blocks;
  return blocks;
}

}  // namespace

int64_t count_blocks(Split split, const Blocking& blocking, int64_t threads) {
  const int64_t items = blocking.items;
  const int64_t fewest = ceil_divide(items, blocking.largest_block);
  if (split == Split::Nested) return std::min(even_blocks(fewest, threads), items);
  if (split == Split::ByBlock && items >= threads * kManyPieces) return std::min(round_up(fewest, threads), items);
  return std::min(blocks_for_tasks(fewest, blocking, threads), items);
}

bool is_uneven(int64_t tasks, int64_t threads) {
  if (tasks > 1 && threads % tasks == 0) return false;
  return tasks % threads != 0 && tasks < threads * kManyPieces;
}

}  // namespace treadle
