#pragma once

// What the generators for GPUs share.

#include "ir/builder.h"
#include "ir/visit.h"
#include "kernels/implementation.h"
#include "schedule/choices.h"

namespace treadle::gpu {

/// Of a block. Every GPU takes that many.
constexpr int64_t kThreads = 256;

using Each = std::function<void(const Expr&)>;

inline void each_block(Builder& b, const Expr& count, const Each& body) {
  b.loop("block", count, LoopKind::BlockX, body);
}
inline void each_thread(Builder& b, const Expr& count, const Each& body) {
  b.loop("thread", count, LoopKind::ThreadX, body);
}
inline void unrolled(Builder& b, int64_t count, const Each& body) { b.loop("step", count, LoopKind::Unrolled, body); }
/// A block for each point of a box, whose last axis counts fastest.
void each_block(Builder& b, const Exprs& box, const std::function<void(const Exprs&)>& body);

/// How many loops, from the first on, are independent and have extents that the host knows.
size_t count_spreadable(std::span<const Loop> loops);

/// A launch with a thread for each iteration of such loops.
Stmt spread(std::span<const Loop> loops, const Stmt& body);
/// The same for an elementwise stage. If it reads along one loop and writes along another, tiles go through shared
/// memory. If it is large, each thread takes a vector of neighbours.
Stmt spread(const Stage& stage, Choices& choices);

// The generators. Each writes a kernel's body.
void generate_pack_mask(Builder& b, const routines::PackMask& routine, const Target& target);
void generate_compaction(Builder& b, const routines::Compact& routine, const Target& target, Choices& choices);
void generate_scan(Builder& b, const Stage& stage, const Target& target, Choices& choices);
void generate_rank(Builder& b, const routines::Rank& routine, Choices& choices);
void generate_suppression(Builder& b, const routines::Suppress& routine);
void generate_attention(Builder& b, const routines::Attention& routine);
std::optional<Implementation> generate_contraction(const StagedKernel& staged, const ConstantOf& constant_of,
                                                   const Target& target, Choices& choices);
void generate_sparse_product(Builder& b, const StagedKernel& staged, const Target& target, Choices& choices);
/// For a serial stage of one store, if its steps can run at once and still give the same result.
std::optional<Stmt> generate_scatter(const Stage& stage, const Target& target);

}  // namespace treadle::gpu
