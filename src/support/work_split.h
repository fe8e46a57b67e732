#pragma once

// How work is divided among threads. A kernel says what it has to do, and asks the runtime, which knows the threads.

#include <cstdint>

namespace treadle {

/// Items, such as rows, that are to be cut into blocks of nearly equal size.
struct Blocking {
  int64_t items = 0;
  int64_t largest_block = 1;    ///< The most items that fit the cache together.
  int64_t tasks_per_block = 1;  ///< How many parallel tasks each block gives, such as one for each panel of columns.
};

/// How the threads share the blocks. Saved models hold these numbers, so new ones go at the end.
enum class Split : uint8_t {
  Tasks,    ///< Any thread may take any task of any block.
  ByBlock,  ///< As `Tasks`, but with enough items, each thread gets whole blocks, so it keeps their data in its cache.
  Nested,   ///< Each block has parallel loops of its own, which use the threads if the blocks are too few.
};

/// As few blocks as the cache allows, unless more are needed to give each thread an equal share.
int64_t count_blocks(Split split, const Blocking& blocking, int64_t threads);

/// Whether this many equal tasks would leave some threads idle for a good part of the time.
bool is_uneven(int64_t tasks, int64_t threads);

}  // namespace treadle
