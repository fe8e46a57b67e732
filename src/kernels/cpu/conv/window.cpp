// A small window over pixels whose channels lie together: a depthwise convolution, or pooling. Vectors run along the
// channels, for a few neighbouring results that share their loads. A tap in the padding reads a row of the padding's
// value, so the borders need no code of their own.

#include <algorithm>
#include <ranges>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/default_schedule.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/contraction.h"
#include "support/bytes.h"

namespace treadle {
namespace {

constexpr int64_t kMostTaps = 49;
constexpr int64_t kTilesInRun = 32;

/// Measured on 3 x 3 and 5 x 5 windows. A maximum needs too many registers for more than two, and a large window for
/// more than five. On a wide image four do as well as any for a small one. On a narrow image, a last tile that steps
/// back repeats much.
int64_t choose_neighbours(const FusedReduction& fold) {
  if (fold.update->op == Op::Max || fold.update->op == Op::Min) return 2;
  const auto width = as_int(fold.outer.end()[-2].extent);
  const bool is_large = *as_int(count_of(fold.reduced)) > 9;
  if (!width || (*width > 24 && !is_large)) return 4;
  return std::ranges::min(std::views::iota(4, is_large ? 6 : 8), {},
                          [&](int64_t count) { return ceil_divide(*width, count) * (count + 1); });
}

class WindowWriter {
 public:
  WindowWriter(const FusedReduction& fold, const Expr& source, int64_t neighbours)
      : f_(fold),
        source_(source),
        read_(source->op == Op::If ? source[1] : source),
        channel_(fold.outer.back()),
        pixel_(fold.outer.end()[-2]),
        rows_(fold.outer.begin(), fold.outer.end() - 2),
        neighbours_(std::min(as_int(pixel_.extent).value_or(neighbours), neighbours)) {}

  Expr fits() const { return pixel_.extent >= neighbours_; }

  Stmt run() {
    if (source_->op == Op::If) {
      padding_ = b_.alloc("padding", source_->dtype, {channel_.extent});
      b_.loop("channel", channel_.extent, LoopKind::Vectorized,
              [&](const Expr& c) { b_.store(padding_, {c}, source_[2]); });
    }
    // One long row, as a signal has, is shared among the threads too.
    const Expr tiles = ceil_div(pixel_.extent, neighbours_);
    const Expr runs = max(tiles / kTilesInRun, 1);
    const Expr length = min(tiles, kTilesInRun);
    const Expr work = length * neighbours_ * channel_.extent * count_of(f_.reduced) * 2;
    b_.parallel("run", count_of(rows_) * runs, grain_for(work), [&](const Expr& run) {
      enter(b_, rows_, run / runs);
      const Expr first = b_.let("first_tile", run % runs * kTilesInRun);
      // The last run takes the rest, so that what is written twice is written by one thread.
      b_.loop("tile", select(run % runs + 1 < runs, kTilesInRun, tiles - first), LoopMark::Serial,
              [&](const Expr& tile) {
                // The last tile steps back to fit, and writes some results a second time.
                write_tile(b_.let("first", min((first + tile) * neighbours_, pixel_.extent - neighbours_)));
              });
    });
    return b_.finish();
  }

 private:
  /// The channels of the pixel that `at` makes the source read. Taps that meet the same pixel get the same view.
  Buffer channels_at(const Substitution& at) {
    const Expr start = Substitution(channel_.var, 0)(address(read_->buffer, read_->args));
    const Expr pointer = Facts().simplify(at(padding_ ? select(source_[0], start, address(padding_, {0})) : start));
    const auto known = std::ranges::find_if(views_, [&](const auto& view) { return same(view.first, pointer); });
    if (known != views_.end()) return known->second;
    return views_.emplace_back(pointer, b_.view("pixel", source_->dtype, {channel_.extent}, pointer)).second;
  }

  void write_tile(const Expr& first) {
    const int64_t taps = *as_int(count_of(f_.reduced));
    Exprs sums(neighbours_);
    Stmts body;
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t i = 0; i < neighbours_; ++i) {
        Substitution at = at_position(f_.reduced, tap);
        at.set(pixel_.var, first + i);
        const Expr element = load(channels_at(at), {channel_.var});
        const Expr term = at(rewrite(f_.term(), [&](const Expr& e) { return same(e, source_) ? element : e; }));
        const Expr before = tap == 0 ? at(f_.start) : sums[i];
        const bool fuses = f_.update->op == Op::Add && term->op == Op::Mul;
        const Expr after = fuses ? fma(term[0], term[1], before) : apply(f_.update->op, {before, term});
        body.push_back(let(sums[i] = variable_for("sum", after), after));
      }
    }
    const auto epilogue_at = [&](const Expr& i, const Expr& sum) {
      return Substitution(pixel_.var, first + i)(with_sum(f_.epilogue, f_.sums, sum));
    };
    const Loop channels{channel_.var, channel_.extent, LoopMark::Independent, LoopKind::Vectorized};
    // A long epilogue, such as a sigmoid, runs faster in a loop of its own, where it has all the registers.
    const bool defers = estimate(work_in(f_.epilogue)) > kShortEpilogue;
    const Buffer deferred = defers ? b_.alloc("sums", f_.sums->dtype, {neighbours_, channel_.extent}) : nullptr;
    for (int64_t i = 0; i < neighbours_; ++i)
      body.push_back(defers ? store(deferred, {i, channel_.var}, sums[i]) : epilogue_at(i, sums[i]));
    b_.add(for_loop(channels, block(body)));
    if (!defers) return;
    b_.loop("i", neighbours_, LoopKind::Plain,
            [&](const Expr& i) { b_.add(for_loop(channels, epilogue_at(i, load(deferred, {i, channel_.var})))); });
  }

  const FusedReduction& f_;
  Expr source_;  ///< The load that the window moves, with its padding if it has any.
  Expr read_;
  Loop channel_;
  Loop pixel_;
  std::vector<Loop> rows_;
  int64_t neighbours_;
  Buffer padding_;
  std::vector<std::pair<Expr, Buffer>> views_;
  Builder b_;
};

}  // namespace

std::optional<Kernel> generate_window(const StagedKernel& staged, const Target& target, Choices& choices) {
  const auto fold = match_fused_reduction(staged);
  if (!fold || fold->outer.size() < 2 || fold->update->has_check || fold->update->has_call ||
      !as_ints(extents_of(fold->reduced)) || *as_int(count_of(fold->reduced)) > kMostTaps)
    return std::nullopt;
  const Loop& channel = fold->outer.back();
  Exprs reads = loads_in(fold->term());
  std::erase_if(reads, [&](const Expr& read) { return !uses(read, fold->outer.end()[-2].var); });
  if (reads.size() != 1 || as_int(channel.extent).value_or(0) < target.lanes()) return std::nullopt;
  const Expr offset = offset_in(reads[0]->buffer, reads[0]->args);
  if (offset->has_load || !is_int(linear_coefficient(offset, channel.var).value_or(Expr()), 1)) return std::nullopt;
  Expr source = reads[0];
  int branches = 0;
  visit(fold->term(), [&](const Expr& e) {
    if (e->op != Op::If) return;
    const bool pads = same(e[1], reads[0]) && e[2]->op == Op::Const && !e[0]->has_load && !uses(e[0], channel.var);
    source = pads ? e : source;
    branches += pads ? 1 : 2;
  });
  if (branches > 1) return std::nullopt;
  WindowWriter writer(*fold, source, choices.pick("neighbours", {1, 2, 3, 4, 5, 7}, choose_neighbours(*fold)));
  return kernel_for(staged, if_then(writer.fits(), writer.run(), default_schedule(staged, target).body));
}

}  // namespace treadle
