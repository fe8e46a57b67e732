#include "kernels/cpu/cpu.h"

#include "arith/facts.h"
#include "kernels/cpu/default_schedule.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

/// For a routine that is a kernel by itself.
std::optional<Kernel> generate_routine(const StagedKernel& staged, const Target& target, Choices& choices) {
  const Stage& stage = staged.stages[0];
  Builder b;
  if (const auto* attention = stage.as<routines::Attention>()) {
    generate_attention(b, *attention, default_schedule(staged, target).body, staged.precision, target, choices);
  } else if (const auto* mask = stage.as<routines::PackMask>()) {
    generate_pack_mask(b, flattened(b, *mask), target);
  } else if (const auto* compact = stage.as<routines::Compact>()) {
    generate_compaction(b, flattened(b, *compact), target);
  } else if (const auto* scan = stage.as<routines::Scan>()) {
    generate_scan(b, flattened(b, *scan), target);
  } else if (const auto* rank = stage.as<routines::Rank>()) {
    generate_rank(b, flattened(b, *rank), target);
  } else if (const auto* suppress = stage.as<routines::Suppress>()) {
    generate_suppression(b, flattened(b, *suppress), target);
  } else {
    return std::nullopt;
  }
  return make_kernel(staged.name, staged.buffers, simplify(b.finish()), staged.attributes);
}

Implementation from(std::string_view generator, Implementation code) {
  code.generator = generator;
  return code;
}

}  // namespace

Implementation implement_for_cpu(const StagedKernel& staged, const ConstantOf& constant_of, const Target& target,
                                 Choices& choices) {
  if (auto routine = generate_routine(staged, target, choices)) return from("routines", {std::move(*routine)});
  if (auto sparse = generate_sparse_product(staged, constant_of, target, choices))
    return from("sparse products", std::move(*sparse));
  if (auto tiles = generate_ragged_tiles(staged, target)) return from("compressed rows", {std::move(*tiles)});
  if (auto segments = generate_segments(staged)) return from("segments", {std::move(*segments)});
  if (auto winograd = generate_winograd(staged, constant_of, target, choices))
    return from("Winograd convolutions", std::move(*winograd));
  if (auto gemm = generate_gemm(staged, constant_of, target, choices))
    return from("matrix products and convolutions", std::move(*gemm));
  if (auto window = generate_window(staged, target, choices)) return from("windows", {std::move(*window)});
  if (auto transpose = generate_transpose(staged, target)) return from("transposes", {std::move(*transpose)});
  return {default_schedule(staged, target)};
}

bool code_depends_on_values(const StagedKernel& staged, const ConstantOf& constant_of) {
  const auto sum = match_sum_of_products(staged);
  // Integer weights are searched for sums that could saturate.
  return sum && (!is_float(sum->sums->dtype) || may_skip_zeros(staged, *sum, constant_of));
}

}  // namespace treadle
