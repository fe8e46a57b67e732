#pragma once

// What every generator is given, and what it gives back.

#include <functional>

#include "ir/stage.h"
#include "support/tensor.h"
#include "target/target.h"

namespace treadle {

/// A kernel that runs once, at compile time, and fills `result` from constants and the results of the
/// preparations before it. Packing weights is one.
struct Preparation {
  Kernel kernel;
  Buffer result;
};

/// What some stages have to do: the yardstick in a profile.
struct Work {
  Expr flops;  ///< Only the multiplications and additions of sums of products count.
  Expr bytes;
};

/// How to read a constant matrix from the result of a kernel's last preparation.
struct Unpacking {
  Expr read;   ///< Of the matrix, at two variables.
  Expr value;  ///< The same element. If it has another dtype, it is the element converted to that.
};

/// The fast form of some fused stages. Beside their own buffers, its kernel may read the results of its preparations,
/// and tables that the generator made.
struct Implementation {
  Kernel kernel;
  std::vector<Preparation> preparations;
  std::vector<std::pair<Buffer, Tensor>> tables;
  Work work;  ///< A generator sets only what differs from the stages' own.
  std::optional<Unpacking> unpacking;
  std::string_view generator;  ///< For `td.explain`: what the generator is for, such as "matrix products".
};

/// A buffer's contents, or null if it is not a constant.
using ConstantOf = std::function<const Tensor*(const Buffer&)>;

/// A kernel with the name and the attributes of `staged`, over the buffers that `body` uses.
Kernel kernel_for(const StagedKernel& staged, const Stmt& body);
/// The preparation that fills `result` by `code`.
Preparation preparation_for(const StagedKernel& staged, const Buffer& result, const Stmt& code);

/// What `known` lacks is counted from the stages.
Work work_of(const StagedKernel& staged, const Work& known = {});

}  // namespace treadle
