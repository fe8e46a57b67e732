#pragma once

// The generators for CPUs. Each one's file starts with its method.

#include "ir/builder.h"
#include "kernels/match/reduction.h"
#include "schedule/choices.h"

namespace treadle {

// These look for their pattern in fused stages, and give nothing if it is not there.

/// A product with a sparse matrix, or with a constant one that has enough zeros for that to pay.
std::optional<Implementation> generate_sparse_product(const StagedKernel& staged, const ConstantOf& constant_of,
                                                      const Target& target, Choices& choices);
/// Whether that generator goes on to read the whole matrix.
bool may_skip_zeros(const StagedKernel& staged, const FusedReduction& sum, const ConstantOf& constant_of);
/// A convolution of three taps with constant weights, where the cost model says that Winograd's method wins.
std::optional<Implementation> generate_winograd(const StagedKernel& staged, const ConstantOf& constant_of,
                                                const Target& target, Choices& choices);
/// Any sum of products in which both factors are reused: a matrix product or a convolution.
std::optional<Implementation> generate_gemm(const StagedKernel& staged, const ConstantOf& constant_of,
                                            const Target& target, Choices& choices);
/// A reduction whose length is data, with neighbouring results that share it.
std::optional<Kernel> generate_segments(const StagedKernel& staged);
/// The same, where the results that share it, or their operands, lie far apart: as in a product with a CSR matrix.
std::optional<Kernel> generate_ragged_tiles(const StagedKernel& staged, const Target& target);
/// A reduction over a small window, whose results have their channels innermost.
std::optional<Kernel> generate_window(const StagedKernel& staged, const Target& target, Choices& choices);
/// A stage that reads along one loop and writes along another. It transposes tiles in registers.
std::optional<Kernel> generate_transpose(const StagedKernel& staged, const Target& target);

// These write the body of a routine's kernel. All but the first take a routine that is `flattened`.

/// `query_by_query` is the code for calls with too few queries to fill a tile.
void generate_attention(Builder& b, const routines::Attention& attention, const Stmt& query_by_query,
                        Precision precision, const Target& target, Choices& choices);
void generate_pack_mask(Builder& b, const routines::PackMask& routine, const Target& target);
void generate_compaction(Builder& b, const routines::Compact& routine, const Target& target);
void generate_scan(Builder& b, const routines::Scan& routine, const Target& target);
void generate_rank(Builder& b, const routines::Rank& routine, const Target& target);
void generate_suppression(Builder& b, const routines::Suppress& routine, const Target& target);

}  // namespace treadle
