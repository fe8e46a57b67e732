#include "kernels/cpu/conv/bands.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/cpu.h"
#include "kernels/match/contraction.h"

namespace treadle {
namespace {

constexpr size_t kRowAxis = 2;

/// The indices of the only access to `image`, or none.
Exprs only_access(std::vector<Access> accesses, const Buffer& image) {
  std::erase_if(accesses, [&](const Access& access) { return access.buffer != image; });
  return accesses.size() == 1 ? accesses[0].indices : Exprs();
}

/// The position of the row loop among the outer loops of a layer. Any loop before it is over the images.
std::optional<size_t> find_row_loop(const FusedReduction& layer, const Exprs& at) {
  const size_t row = at[0]->op == Op::Var ? 1 : 0;
  const bool has_image = row == 0 ? is_int(at[0], 0) : at[0].is(layer.outer[0].var);
  if (!has_image || layer.outer.size() < row + 3 || !uses(at[kRowAxis], layer.outer[row].var)) return std::nullopt;
  return row;
}

/// What a band changes in a layer.
struct Cut {
  Buffer image;
  Buffer band;
  Expr image_index;
  Expr first_row;  ///< Of the image, in the band.

  StagedKernel apply(StagedKernel layer, size_t row, const Expr& first, int64_t count) const {
    for (Stage& stage : layer.stages) {
      Substitution moved(stage.loops[row].var, stage.loops[row].var + first);
      if (row > 0) moved.set(stage.loops[0].var, image_index);
      stage.loops[row].extent = count;
      stage.loops.erase(stage.loops.begin(), stage.loops.begin() + static_cast<ptrdiff_t>(row));
      stage = rewrite_accesses(moved(stage), [&](Access access) {
        if (access.buffer != image) return access;
        access.indices[0] = 0;
        access.indices[kRowAxis] = Facts().simplify(access.indices[kRowAxis] - first_row);
        return Access{band, access.indices};
      });
    }
    std::ranges::replace(layer.buffers, image, band);
    return layer;
  }
};

}  // namespace

std::optional<Bands> plan_bands(const StagedKernel& producer, const Buffer& image, const StagedKernel& consumer,
                                const Target& target) {
  const auto first = match_sum_of_products(producer);
  const auto second = match_fused_reduction(consumer);
  const auto image_size = image->shape.size() == 4 ? as_int(image->strides[0]) : std::nullopt;
  if (!first || !second || !image_size || producer.stages[0].routine || consumer.stages[0].routine ||
      !is_contraction_term(first->term(), first->outer.back()) ||
      is_contraction_term(second->term(), second->outer.back()))
    return std::nullopt;
  const Exprs written = only_access(writes_of(first->epilogue), image);
  const Exprs read = only_access(reads_of(code_of(consumer.stages[0])), image);
  if (written.empty() || read.empty() || std::ranges::count(reads_of(second->epilogue), image, &Access::buffer) > 0)
    return std::nullopt;
  const auto row = find_row_loop(*first, written);
  if (!row || find_row_loop(*second, read) != row || !written[kRowAxis].is(first->outer[*row].var) ||
      (*row > 0 && !same(first->outer[0].extent, second->outer[0].extent)))
    return std::nullopt;

  const Loop& rows = second->outer[*row];
  const auto stride = as_int(linear_coefficient(read[kRowAxis], rows.var).value_or(Expr()));
  const Interval reach =
      Facts().inside(second->reduced).range(Facts().simplify(Substitution(rows.var, 0)(read[kRowAxis])));
  const int64_t height = *as_int(image->shape[kRowAxis]);
  const int64_t row_bytes = *image_size / std::max<int64_t>(height, 1) * size_of(image->dtype);
  if (stride.value_or(0) < 1 || !as_int(rows.extent) || reach.low < -height || reach.high > height ||
      row_bytes * height < target.l2_bytes * 2)
    return std::nullopt;
  const auto rows_for = [&](int64_t count) { return ((count - 1) * *stride) + reach.high - reach.low + 1; };
  int64_t count = *as_int(rows.extent) / 4;
  while (count > 0 && (*as_int(rows.extent) % count != 0 || rows_for(count) * row_bytes > target.l2_bytes * 4 / 5 ||
                       rows_for(count) > height))
    --count;
  if (count == 0) return std::nullopt;
  // Measured: an element that stays in L2 saves about half a cycle.
  const int64_t repeated = rows_for(count) - (count * *stride);
  if (repeated * estimate(count_of(first->reduced)) > count * *stride * target.lanes()) return std::nullopt;

  const int64_t per_image = *as_int(rows.extent) / count;
  const Loop band{variable("band"), image->shape[0] * per_image, LoopMark::Independent, LoopKind::Parallel};
  const Exprs shape = {1, image->shape[1], rows_for(count), image->shape[3]};
  const Cut cut{image, make_buffer("band", image->dtype, shape, storage_order(image)), variable("image"),
                variable("first_row")};
  const Expr top = variable("top");
  return Bands{cut.apply(producer, *row, cut.first_row, rows_for(count)),
               cut.apply(consumer, *row, top, count),
               band,
               {alloc(cut.band), let(cut.image_index, band.var / per_image), let(top, band.var % per_image * count),
                let(cut.first_row, clamp(top * *stride + reach.low, 0, height - rows_for(count)))}};
}

Implementation implement_bands(const Bands& bands, const ConstantOf& constant_of, const Target& target,
                               Precision precision, Choices& choices) {
  Implementation result = implement_for_cpu(bands.producer, constant_of, target, precision, choices);
  const Implementation second = implement_for_cpu(bands.consumer, constant_of, target, precision, choices);
  result.preparations.insert(result.preparations.end(), second.preparations.begin(), second.preparations.end());
  result.tables.insert(result.tables.end(), second.tables.begin(), second.tables.end());
  Stmts body = bands.opening;
  body.insert(body.end(), {result.kernel.body, second.kernel.body});
  const std::string name = "banded_" + result.kernel.name;
  result.kernel = kernel_for(bands.consumer, for_loop(bands.band, block(body), 1));
  result.kernel.name = name;
  const Expr flops = result.flops ? result.flops : work_of(bands.producer).flops;
  result.flops = (flops + work_of(bands.consumer).flops) * bands.band.extent;
  return result;
}

}  // namespace treadle
