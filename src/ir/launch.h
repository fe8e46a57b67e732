#pragma once

#include <array>

#include "ir/stmt.h"

namespace treadle {

/// A function for a GPU, as lowering leaves it. Every thread of a block runs the body. A nest of thread loops in it is
/// shared out among them, and they meet at explicit barriers, which are never inside such a nest.
struct Launch {
  Kernel kernel;
  Expr block;   ///< The variable for the block's number.
  Expr thread;  ///< And for the thread's, in which x counts fastest.
  int64_t most_blocks = 0;
  std::array<int64_t, 3> threads = {1, 1, 1};
  std::vector<Buffer> shared;
  /// If the body has checks, one of the kernel's buffers. The first thread to fail one sets the int32 at its start to
  /// the message's place in `messages`, from 1, and leaves the details in the int64s from the second on.
  Buffer failure;
  std::vector<std::string> messages;

  int64_t thread_count() const { return threads[0] * threads[1] * threads[2]; }
};

}  // namespace treadle
