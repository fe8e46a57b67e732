#pragma once

// The passes from a scheduled kernel to the flat vector code that the code generator takes.

#include "ir/launch.h"
#include "target/target.h"

namespace treadle {

class Facts;

/// Splits a kernel whose buffers are on a GPU into the lowered functions that run there, which join `launches`, and the
/// kernel for the host that launches them. Each nest of block loops is a launch, and what lies between them has one
/// block. Bound loops that cannot run so are an `Error`.
Kernel outline_launches(const Kernel& kernel, const Target& target, std::vector<Launch>& launches);

/// `e` for the host, when what it loads is on a GPU.
Expr with_fetches(const Expr& e);

/// Runs the passes below in order, and then the verifier.
Kernel lower(const Kernel& kernel, const Target& target);

/// Runs those of them that come before `vectorize_loops`.
Kernel lower_until_vectors(const Kernel& kernel);

/// Turns `sum = sum + a * b` on floats, inside a reduction loop, into a fused multiply-add.
Kernel fuse_multiply_adds(const Kernel& kernel);

/// Gives every buffer one dimension, and every access one index.
Kernel flatten_buffers(const Kernel& kernel);

/// Replaces each unrolled loop by copies of its body.
Kernel unroll_loops(const Kernel& kernel);

/// Replaces each vectorized loop, of any extent, by full vectors of at most `lanes` and one masked vector for the
/// rest. A loop whose body has no vector form (a check that differs by lane, a call) stays a plain loop.
Kernel vectorize_loops(const Kernel& kernel, int lanes);

/// Why `vectorize_loops` would leave this loop plain if it were marked, or nothing if it would not.
std::string obstacle_to_vectors(const Stmt& loop, int lanes, const Facts& facts);

/// Replaces each dot product that the CPU has no instruction for, at that number of lanes, by plain arithmetic.
Kernel spell_out_dots(const Kernel& kernel, const Target& target);

/// Computes on 16-bit floats by way of float32, rounding after each operation. Of the casts that involve them, only
/// those between float16 and float32 remain.
Kernel widen_half_floats(const Kernel& kernel);

/// Replaces float32 exp, expm1, log, tanh and erf by inline arithmetic that vectorizes, with a relative error under
/// 5e-7.
Kernel expand_math(const Kernel& kernel);

}  // namespace treadle
