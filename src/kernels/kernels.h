#pragma once

#include <functional>

#include "schedule/schedule.h"
#include "support/target.h"
#include "support/tensor.h"

namespace treadle {

/// A kernel that runs once, at compile time, and fills `result` from constants.
struct Preparation {
  Kernel kernel;
  Buffer result;
};

/// A fused group's fast form. Beside the group's own buffers, its kernel may read the results of its preparations,
/// and tables that the generator made.
struct Implementation {
  Kernel kernel;
  std::vector<Preparation> preparations;
  std::vector<std::pair<Buffer, Tensor>> tables;
  Expr flops;  ///< If set, what it does in place of the group's own, by a cheaper algorithm.
};

/// A buffer's contents, or null if it is not a constant.
using ConstantOf = std::function<const Tensor*(const Buffer&)>;

/// A kernel for the group, over the buffers that `body` uses.
Kernel kernel_for(const StagedKernel& group, const Stmt& body);

/// What the factors of a float32 contraction may be rounded to. Its sums stay float32.
enum class Precision : uint8_t { Float32, BFloat16 };

/// Uses a generator if one matches the group, else the default schedule.
Implementation implement(const StagedKernel& group, const ConstantOf& constant_of, const Target& target,
                         Precision precision, Choices& choices);

/// Completes a user's schedule. A stage that it left alone gets the default one, or if that reads only constants,
/// becomes a preparation. The kernel is for a GPU if the target has one and a loop is bound.
Implementation implement(Schedule schedule, const ConstantOf& constant_of, const Target& target);

/// A generator for a product with a sparse matrix, or with a constant one that has enough zeros for that to pay.
std::optional<Implementation> generate_sparse_product(const StagedKernel& group, const ConstantOf& constant_of,
                                                      const Target& target, Choices& choices);

/// A generator for a 3 x 3 convolution with constant weights, where its cost model says that it beats the plain sum.
std::optional<Implementation> generate_winograd(const StagedKernel& group, const ConstantOf& constant_of,
                                                const Target& target, Choices& choices);

/// A generator for a reduction over a small window, whose results have their channels innermost.
std::optional<Kernel> generate_window(const StagedKernel& group, const Target& target, Choices& choices);

/// A generator for a stage that reads along one loop and writes along another. It transposes tiles in registers.
std::optional<Kernel> generate_transpose(const StagedKernel& group, const Target& target);

/// Runs the stages row by row where they allow it, with the outer loops threaded and the inner ones vectorized.
Kernel default_schedule(const StagedKernel& group, const Target& target);

/// What a group has to do: the yardstick in a profile.
struct Work {
  Expr flops;  ///< Only the multiplications and additions of sums of products count.
  Expr bytes;
};
Work work_of(const StagedKernel& group);

}  // namespace treadle
