// Matrix products, and convolutions as matrix products whose left factor is read through its index expression.

#include "kernels/match/contraction.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "arith/long_sums.h"
#include "kernels/cpu/default_schedule.h"
#include "kernels/gpu/tile.h"
#include "kernels/match/strides.h"
#include "support/bytes.h"
#include "support/error.h"

namespace treadle::gpu {
namespace {

/// Anything thinner does better as plain reductions.
constexpr int64_t kFewestRows = 5;
constexpr int64_t kFewestColumns = 8;
/// As many as an H100 has.
constexpr int64_t kProcessors = 132;

/// The numbers of equal parts that K can be cut into, each for blocks of its own. They are for products with too few
/// tiles to fill the GPU. The partial sums take memory, so their count must be known.
std::vector<int64_t> ways_to_split(const Contraction& c, const TileShape& shape) {
  constexpr int64_t kMostParts = 32;
  constexpr int64_t kMostPartialSums = 8 << 20;
  const auto length = as_int(Facts().simplify(count_of(c.reduced)));
  const auto results = as_int(Facts().simplify(count_of(c.batch) * count_of(c.rows) * c.column.extent));
  std::vector<int64_t> ways = {1};
  for (int64_t parts = 2; length > 0 && results > 0 && parts <= kMostParts; ++parts) {
    // A long sum owes its accuracy to short runs. So each part must be short, or long enough to be cut up in turn.
    const int64_t steps = *length / parts;
    if (*length > kTileRuns.longest_uncut && steps > 2 * kTileRuns.length && steps <= kTileRuns.longest_uncut) continue;
    if (*length % (parts * shape.slice) == 0 && *results <= kMostPartialSums / parts) ways.push_back(parts);
  }
  return ways;
}

/// Of the busiest processor, roughly as on an H100.
double cycles(const Contraction& c, const TileShape& s, int64_t parts) {
  constexpr double kWaitForSlice = 600;
  constexpr double kSecondLaunch = 6000;
  constexpr double kPartialSumsPerCycle = 200;
  const int64_t tiles =
      estimate(count_of(c.batch) * ceil_div(count_of(c.rows), s.rows()) * ceil_div(c.column.extent, s.columns()));
  const auto blocks = static_cast<double>(ceil_divide(tiles * parts, kProcessors));
  const auto instructions = static_cast<double>((s.own_rows * s.own_columns) + (2 * (s.own_rows + s.own_columns)));
  // A processor issues for half of a block's warps in a cycle.
  const double step = (blocks * instructions * 2) + (kWaitForSlice / static_cast<double>(s.slice));
  const double products = step * static_cast<double>(estimate(count_of(c.reduced))) / static_cast<double>(parts);
  if (parts == 1) return products;
  return products + kSecondLaunch +
         (static_cast<double>(tiles * parts * s.rows() * s.columns()) / kPartialSumsPerCycle);
}

int64_t fastest_split(const Contraction& c, const TileShape& shape) {
  return std::ranges::min(ways_to_split(c, shape), {}, [&](int64_t parts) { return cycles(c, shape, parts); });
}

TileShape choose_shape(const Contraction& c, Choices& choices) {
  constexpr TileShape kShapes[] = {{16, 4, 4, 16}, {8, 4, 4, 8}, {8, 2, 2, 16}, {16, 2, 2, 16}, {16, 8, 8, 8}};
  const auto cost = [&](const TileShape& s) { return cycles(c, s, fastest_split(c, s)); };
  // The last has too many sums for the registers if they are wide.
  const bool is_wide = size_of(c.sums->dtype) == 8;
  const auto shapes = std::span(kShapes).first(std::size(kShapes) - is_wide);
  std::vector<std::string> names;
  for (const TileShape& s : shapes) names.push_back(fmt::format("{}x{}", s.rows(), s.columns()));
  const std::string& usual = names[std::ranges::min_element(shapes, {}, cost) - shapes.begin()];
  TileShape shape = shapes[std::ranges::find(names, choices.pick_named("tile", names, usual)) - names.begin()];
  // Each thread fetches whole elements of both slices, and those fit any GPU's shared memory.
  constexpr int64_t kSliceBytes = 20 << 10;
  std::vector<int64_t> slices;
  for (const int64_t slice : {8, 16, 32}) {
    if (std::min(shape.rows(), shape.columns()) * slice % kThreads == 0 &&
        (shape.rows() + shape.columns()) * slice * (is_wide ? 8 : 4) <= kSliceBytes)
      slices.push_back(slice);
  }
  shape.slice = choices.pick("k_slice", slices, shape.slice);
  return shape;
}

/// Lays a constant right factor out with its columns innermost.
std::optional<Preparation> pack(Contraction& c, const Target& target) {
  const Expr source = c.b->op == Op::Cast ? c.b[0] : c.b;
  std::vector<Loop> loops = c.batch;
  loops.insert(loops.end(), c.reduced.begin(), c.reduced.end());
  loops.push_back(c.column);
  if (!c.b_is_constant || source->op != Op::Load || estimate_stride(offsets_in(source, loops).back(), c.column) == 1)
    return std::nullopt;
  for (Loop& loop : loops) loop.mark = LoopMark::Independent;
  const Buffer packed = make_buffer("packed", source->dtype, extents_of(loops));
  const Stage copy{"pack", loops, {}, store(packed, vars_of(loops), source)};
  c.b = cast(c.b->dtype, load(packed, vars_of(loops)));
  return Preparation{default_schedule({"pack", free_buffers(copy.body), {}, {copy}}, target), packed};
}

/// The sums leave through shared memory, a row of each thread at a time. So the stores are of neighbours, and there is
/// one copy of the epilogue.
void finish(Builder& b, const Buffer& sums, const TileShape& shape,
            const std::function<Stmt(const Exprs&, const Expr&)>& epilogue) {
  const Buffer leaving = b.alloc("leaving", sums->dtype, {shape.down(), shape.columns()});
  b.loop("turn", shape.own_rows, LoopMark::Serial, [&](const Expr& turn) {
    each_thread(b, kThreads, [&](const Expr& t) {
      unrolled(b, shape.own_rows, [&](const Expr& i) {
        b.when(eq(i, turn), [&] {
          unrolled(b, shape.own_columns, [&](const Expr& j) {
            b.store(leaving, {t / shape.across, shape.column(t, j)}, load(sums, {t, i, j}));
          });
        });
      });
    });
    each_thread(b, kThreads, [&](const Expr& t) {
      b.loop("part", shape.own_columns, LoopMark::Independent, [&](const Expr& part) {
        const Exprs at = delinearize(part * kThreads + t, leaving->shape);
        b.add(epilogue({shape.row(at[0] * shape.across, turn), at[1]}, load(leaving, at)));
      });
    });
  });
}

/// A launch that adds the partial sums of each result, always in the same order. The parts are the first axis.
void add_up(Builder& b, const Buffer& partial, const std::function<Stmt(const Exprs&, const Expr&)>& epilogue) {
  const std::vector<Loop> loops = make_loops("result", {partial->shape.begin() + 1, partial->shape.end()});
  const Exprs at = vars_of(loops);
  b.add(spread(loops, b.capture([&] {
    const auto of_part = [&](int64_t part) { return load(partial, {part, at[0], at[1], at[2]}); };
    Expr sum = of_part(0);
    for (int64_t part = 1; part < as_int(partial->shape[0]); ++part) sum = sum + of_part(part);
    b.add(epilogue(at, b.let("sum", sum)));
  })));
}

}  // namespace

std::optional<Implementation> generate_contraction(const StagedKernel& staged, const ConstantOf& constant_of,
                                                   const Target& target, Choices& choices) {
  auto c = match_contraction(staged, constant_of);
  const Expr rows = c ? Facts().simplify(count_of(c->rows)) : 0;
  if (as_int(rows).value_or(kFewestRows) < kFewestRows ||
      as_int(c->column.extent).value_or(kFewestColumns) < kFewestColumns)
    return std::nullopt;
  std::vector<Preparation> preparations;
  if (auto packing = pack(*c, target)) preparations.push_back(std::move(*packing));
  const TileShape shape = choose_shape(*c, choices);
  const Expr& columns = c->column.extent;
  const std::vector<Loop> loops = {c->rows.back(), c->column, c->reduced.back()};

  const int64_t parts = choices.pick("k_parts", ways_to_split(*c, shape), fastest_split(*c, shape));
  const Expr length = Facts().simplify(count_of(c->reduced) / parts);
  const Expr batches = Facts().simplify(count_of(c->batch));
  const auto at = [&](const auto& code, const Expr& batch, const Expr& row, const Expr& column, const Expr& step) {
    return Substitution(c->column.var, column)(
        at_position(c->reduced, step)(at_position(c->rows, row)(at_position(c->batch, batch)(code))));
  };
  const auto epilogue = [&](const Exprs& place, const Expr& sum) {
    return at(with_sum(c->epilogue, c->sums, sum), place[0], place[1], place[2], 0);
  };

  Builder b;
  const Buffer partial = parts > 1 ? b.alloc("partial", c->sums->dtype, {parts, batches, rows, columns}) : nullptr;
  each_block(
      b, {parts, batches, ceil_div(rows, shape.rows()), ceil_div(columns, shape.columns())}, [&](const Exprs& tile) {
        const Expr& part = tile[0];
        const Expr& batch = tile[1];
        const Expr top = tile[2] * shape.rows();
        const Expr left = tile[3] * shape.columns();
        const auto step = [&](const Expr& k) { return b.let("k", part * length + k); };
        const TileProduct product(b, shape, c->sums->dtype);
        const Buffer sums = product.allocate("sums");
        product.clear(sums);
        // Past an edge the last row or column is computed again, and dropped.
        product.add(
            sums, length,
            {[&](const Expr& i, const Expr& k) {
               return at(c->a, batch, b.let("row", min(top + i, rows - 1)), 0, step(k));
             },
             runs_along_k(c->a, c->reduced.back(), c->rows.back(), loops)},
            {[&](const Expr& j, const Expr& k) { return at(c->b, batch, 0, min(left + j, columns - 1), step(k)); },
             runs_along_k(c->b, c->reduced.back(), c->column, loops)});
        finish(b, sums, shape, [&](const Exprs& within, const Expr& sum) {
          const Expr row = b.let("row", top + within[0]);
          const Expr column = b.let("column", left + within[1]);
          return if_then((row < rows) & (column < columns), partial ? store(partial, {part, batch, row, column}, sum)
                                                                    : epilogue({batch, row, column}, sum));
        });
      });
  if (partial) add_up(b, partial, epilogue);
  return {{kernel_for(staged, b.finish()), preparations}};
}

}  // namespace treadle::gpu
