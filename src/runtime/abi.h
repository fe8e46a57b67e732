#pragma once

// The contract between generated code and the runtime. Saved models depend on it, so the table only ever grows at its
// end, and `kAbiVersion` grows with it.

#include <cstdint>

namespace treadle::abi {

constexpr uint32_t kAbiVersion = 5;
/// From this version on, an entry's `weights` holds the address of each piece of them. Before, they were one piece.
constexpr uint32_t kFirstWithPieces = 5;
constexpr const char* kEntryName = "treadle_main";
/// Of a launch: CUDA's limit on the first axis of a grid, which is the only one used.
constexpr int64_t kMostBlocks = INT32_MAX;

struct Context;

/// Zero is success. After any other status the cause is in the context.
using Status = int32_t;

/// Runs iterations [begin, end) of a parallel loop.
using Task = Status (*)(Context* context, const void* closure, int64_t begin, int64_t end);

/// `dims` holds the dimensions of all inputs, one input after another. Since version 4, the tensors of a state come
/// before the other inputs and outputs.
using Entry = Status (*)(Context* context, const void* const* inputs, const int64_t* dims, const void* weights);

enum ArgumentKind : uint8_t { kScalar, kView, kWritableView };
enum Direction : uint8_t { kToDevice, kToHost, kOnDevice };

/// Functions that return memory return null on failure, with the cause in the context.
struct Table {
  /// Runs `count` iterations, handing a thread at least `grain` of them at a time.
  Status (*parallel)(Context*, Task task, const void* closure, int64_t count, int64_t grain);
  int64_t (*threads)(Context*);
  /// Memory on the calling thread's scratch stack. `release` frees a block and all later ones.
  void* (*scratch)(Context*, int64_t bytes);
  void (*release)(Context*, void* block);
  /// The arena segment with this number. It is valid until the call ends, or the number is asked for again.
  void* (*segment)(Context*, int64_t number, int64_t bytes);
  void* (*output)(Context*, int64_t number, const int64_t* shape);
  /// Records an error. Each "{}" in `message` stands for one of `values`.
  void (*fail)(Context*, const char* message, const int64_t* values);
  /// Follows each kernel, with the work that it did, and each iteration of a loop, with -1 for `kernel`. Profiles,
  /// timeouts and interrupts hang on it.
  Status (*checkpoint)(Context*, int64_t kernel, int64_t flops, int64_t bytes);
  /// The address of the signature's external with this number, which is a C function.
  void* (*function)(Context*, int64_t number);
  /// Runs the external with this number, which is a callback. `words` holds the result's dtype, the count of arguments,
  /// and for each its `ArgumentKind` and dtype, then a scalar's bits, or a view's rank, address, sizes and strides.
  Status (*callback)(Context*, int64_t number, const int64_t* words, void* result);
  /// As `segment`, but what the segment held stays at its start.
  void* (*grow)(Context*, int64_t number, int64_t bytes);
  uint64_t (*random)(Context*);

  // For a model with a GPU. Its inputs, segments and outputs are in the GPU's memory, at addresses that the host may
  // add to, but not follow. The work is queued in order, and only a copy from or to the host waits for it.

  /// Queues the signature's GPU kernel with this number. `arguments` has a word for each scalar, and then each buffer.
  Status (*launch)(Context*, int64_t kernel, int64_t blocks, const int64_t* arguments);
  Status (*copy)(Context*, void* to, const void* from, int64_t bytes, int64_t direction);
  /// Fills with zeros.
  Status (*clear)(Context*, void* to, int64_t bytes);
  /// As `segment`, with numbers of its own, which every kernel uses again.
  void* (*device_scratch)(Context*, int64_t number, int64_t bytes);
  /// As an entry's `weights`, but the pieces are in the GPU's memory. The list of their addresses is in the host's.
  void* (*device_weights)(Context*);

  // Since version 2.

  /// Fails if the call should stop. Long loops call it now and then, on any thread.
  Status (*poll)(Context*);
  /// How often the seeded random op with this number has run before, since the model was loaded.
  uint64_t (*count_draw)(Context*, int64_t number);

  // Since version 3.

  /// As `fail`, with an `ErrorKind`.
  void (*fail_as)(Context*, const char* message, const int64_t* values, int64_t kind);
  /// These two are the functions of support/work_split.h, for the threads of this call.
  int64_t (*count_blocks)(Context*, int64_t split, int64_t items, int64_t largest_block, int64_t tasks_per_block);
  int64_t (*is_uneven)(Context*, int64_t tasks);
};

/// The part of a call's context that generated code may read.
struct Context {
  const Table* table;
};

}  // namespace treadle::abi
