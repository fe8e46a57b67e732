// A reduction whose length is data, and whose gathers stride along the loops that share a length: y[token, row] is a
// fold over the entries of a compressed row, which pick their columns from x[token, :]. No loop can run in vectors as
// it stands, since the rows differ in length and the tokens lie far apart. So the tokens are first copied side by side.
//
//   parallel for each tile of tokens, and each column:
//     packed[tile, column, :] = x[the tile's tokens, column]
//   parallel for each tile of tokens, and each chunk of rows:
//     for each row, for each of its entries:
//       fold the term into a few vectors of results, which stay in registers
//     the epilogue, in the result's order

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "arith/long_sums.h"
#include "ir/visit.h"
#include "kernels/cpu/default_schedule.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

/// With fewer, most lanes would idle.
constexpr int64_t kFewestTokens = 4;
/// The vectors of a wide tile. They share an entry's index and weight, and hide the latency of each other's additions.
constexpr int kVectors = 4;
/// The rows whose results are written together: a cache line of float32.
constexpr int64_t kChunk = 16;

/// A tensor that the term reads by token.
struct Operand {
  Buffer buffer;
  Exprs token_at;  ///< For each axis, the variable of a token loop, or null.

  /// Those of `indices` that are not a token's.
  Exprs columns_of(const Exprs& indices) const {
    Exprs columns;
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      if (!token_at[axis]) columns.push_back(indices[axis]);
    }
    return columns;
  }

  bool operator==(const Operand& other) const {
    return buffer == other.buffer && std::ranges::equal(token_at, other.token_at, &Expr::is);
  }
};

/// Nothing unless `read` is a load by token, each of whose indices either has no token in it, or is a token's variable
/// and in bounds for all of them.
std::optional<Operand> operand_of(const Expr& read, const std::vector<Loop>& tokens) {
  if (read->op != Op::Load || !uses_any(read, vars_of(tokens))) return std::nullopt;
  Operand operand{read->buffer};
  for (size_t axis = 0; axis < read->args.size(); ++axis) {
    const auto token = std::ranges::find_if(tokens, [&](const Loop& loop) { return loop.var.is(read[axis]); });
    const bool is_token = token != tokens.end();
    if (is_token ? !Facts().proves(token->extent <= read->buffer->shape[axis]) : uses_any(read[axis], vars_of(tokens)))
      return std::nullopt;
    operand.token_at.push_back(is_token ? token->var : Expr());
  }
  // The copy has the columns once for each token, so it would be many times the size of a tensor that lacks a token
  // loop.
  const auto is_axis = [&](const Loop& loop) { return uses(read, loop.var); };
  if (!operand.columns_of(read->args).empty() && !std::ranges::all_of(tokens, is_axis)) return std::nullopt;
  return operand;
}

class TileWriter {
 public:
  TileWriter(const FusedReduction& fold, std::vector<Loop> tokens, std::vector<Loop> rows,
             std::vector<Operand> operands)
      : fold_(fold), tokens_(std::move(tokens)), rows_(std::move(rows)), operands_(std::move(operands)) {}

  Stmt run(const Stmt& plain, int lanes) {
    b_.when(
        packing_pays(),
        [&] { b_.when(count_of(tokens_) > 2 * lanes, [&] { multiply(kVectors * lanes); }, [&] { multiply(lanes); }); },
        [&] { b_.add(plain); });
    return b_.finish();
  }

 private:
  const Loop& step() const { return fold_.reduced[0]; }

  /// A few entries may pick from a huge table. Copying that would take longer than the whole job.
  Expr packing_pays() {
    Expr columns = 0;
    for (const Operand& operand : operands_) columns = columns + product(operand.columns_of(operand.buffer->shape));
    const Expr entries = b_.cell("entries", -1);
    std::vector<Loop> serial = rows_;
    for (Loop& loop : serial) loop.mark = LoopMark::Serial;
    b_.when(count_of(tokens_) >= kFewestTokens,
            [&] { b_.add(nest(serial, store(entries->buffer, entries->args, entries + step().extent))); });
    return entries >= columns;
  }

  /// The last tile repeats the last token, so that each lane computes something that the definition does too.
  Buffer pack(const Operand& operand, const Expr& tiles, int width) {
    const std::vector<Loop> columns = make_loops("column", operand.columns_of(operand.buffer->shape));
    const Expr count = count_of(columns);
    const Buffer packed = b_.alloc("packed", operand.buffer->dtype, {tiles, count, width});
    Exprs at = operand.token_at;
    auto column = columns.begin();
    for (Expr& index : at) index = index ? index : (column++)->var;
    b_.parallel("task", tiles * count, grain_for(4 * width), [&](const Expr& task) {
      const Expr tile = b_.let("tile", task / count);
      const Expr place = b_.let("place", task % count);
      enter(b_, columns, place);
      b_.loop("lane", width, LoopKind::Vectorized, [&](const Expr& lane) {
        const Expr token = min(tile * width + lane, count_of(tokens_) - 1);
        b_.store(packed, {tile, place, lane}, at_position(tokens_, token)(load(operand.buffer, at)));
      });
    });
    return packed;
  }

  Expr packed_term(const std::vector<Buffer>& packed, const Expr& tile, const Expr& lane) const {
    return rewrite(fold_.term(), [&](const Expr& e) {
      const auto operand = operand_of(e, tokens_);
      if (!operand) return e;
      const Expr place = linearize(operand->columns_of(e->args), operand->columns_of(e->buffer->shape));
      return load(packed.at(std::ranges::find(operands_, *operand) - operands_.begin()), {tile, place, lane});
    });
  }

  void multiply(int width) {
    const Expr tiles = ceil_div(count_of(tokens_), width);
    std::vector<Buffer> packed;
    for (const Operand& operand : operands_) packed.push_back(pack(operand, tiles, width));

    const Loop& row = rows_.back();
    std::vector<Loop> tasks = {{variable("tile"), tiles}};
    tasks.insert(tasks.end(), rows_.begin(), rows_.end() - 1);
    tasks.push_back({variable("chunk"), ceil_div(row.extent, kChunk)});
    const Expr& tile = tasks[0].var;
    const Expr first_row = tasks.back().var * kChunk;
    const Expr rows = piece_of(row.extent, first_row, kChunk);
    const auto for_lanes = [&](const auto& body) { b_.loop("lane", width, LoopKind::Vectorized, body); };

    b_.parallel("task", count_of(tasks), grain_for(kChunk * kTypicalLength * width), [&](const Expr& task) {
      enter(b_, tasks, task);
      const Buffer results = b_.alloc("results", fold_.sums->dtype, {kChunk, width});
      b_.loop("within", rows, LoopKind::Plain, [&](const Expr& within) {
        b_.add(let(row.var, first_row + within));
        const Buffer sums = b_.alloc("sums", fold_.sums->dtype, {width});
        for_lanes([&](const Expr& lane) { b_.store(sums, {lane}, fold_.start); });
        const Loop entries{step().var, b_.index("length", step().extent), LoopMark::Reduction};
        const Stmt update = b_.capture([&] {
          for_lanes([&](const Expr& lane) {
            b_.store(sums, {lane}, apply(fold_.update->op, {load(sums, {lane}), packed_term(packed, tile, lane)}));
          });
        });
        // Left to lowering, a wide tile would get longer runs, and the error would depend on the count of tokens.
        b_.add(cut_long_sums(for_loop(entries, update), kPlainRuns));
        for_lanes([&](const Expr& lane) { b_.store(results, {within, lane}, load(sums, {lane})); });
      });
      const Loop lane{variable("lane"), piece_of(count_of(tokens_), tile * width, width)};
      const Loop within{variable("within"), rows};
      const Stmt epilogue = with_sum(fold_.epilogue, fold_.sums, load(results, {within.var, lane.var}));
      Substitution place = at_position(tokens_, tile * width + lane.var);
      place.set(row.var, first_row + within.var);
      std::vector<Loop> loops =
          row.var.is(fold_.outer.back().var) ? std::vector{lane, within} : std::vector{within, lane};
      loops.back().kind = LoopKind::Vectorized;
      b_.add(nest(loops, place(epilogue)));
    });
  }

  const FusedReduction& fold_;
  std::vector<Loop> tokens_;
  std::vector<Loop> rows_;
  std::vector<Operand> operands_;
  Builder b_;
};

}  // namespace

std::optional<Kernel> generate_ragged_tiles(const StagedKernel& staged, const Target& target) {
  const auto fold = match_ragged_reduction(staged);
  if (!fold || !std::ranges::all_of(staged.stages, is_free)) return std::nullopt;
  std::vector<Loop> tokens;
  std::vector<Loop> rows;
  for (const Loop& loop : fold->outer) (uses(fold->reduced[0].extent, loop.var) ? rows : tokens).push_back(loop);
  if (rows.empty() || as_int(count_of(tokens)).value_or(kFewestTokens) < kFewestTokens) return std::nullopt;

  // All that differs between tokens must come from operands that can be packed.
  std::vector<Operand> operands;
  const Expr rest = rewrite(fold->term(), [&](const Expr& e) {
    const auto operand = operand_of(e, tokens);
    if (!operand) return e;
    if (std::ranges::count(operands, *operand) == 0) operands.push_back(*operand);
    return variable("packed", e->dtype, Sort::Data);
  });
  if (operands.empty() || uses_any(rest, vars_of(tokens)) || uses_any(fold->start, vars_of(tokens)))
    return std::nullopt;
  // Where the last loop shares the length, and no gather has to stride along it, it runs in vectors with no copy.
  const Expr& last = fold->outer.back().var;
  const auto strides = [&](const Operand& operand) {
    return std::ranges::count(operand.token_at, last.get(), &Expr::get) > 0 &&
           !operand.token_at[storage_order(operand.buffer).back()];
  };
  if (tokens.back().var.is(last) && std::ranges::none_of(operands, strides)) return std::nullopt;
  TileWriter writer(*fold, tokens, rows, operands);
  return kernel_for(staged, writer.run(default_schedule(staged, target).body, target.lanes()));
}

}  // namespace treadle
