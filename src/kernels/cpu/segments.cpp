// A reduction whose length is data, such as a sum over a node's edges or over a bag of embeddings.
//
//   parallel for each segment:
//     for each of its terms:
//       fetch the rows that a later term gathers
//       compute what the features share
//       fold the term into the segment's row of results, which stays in registers or in L1
//     the epilogue

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/default_schedule.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"
#include "support/bytes.h"

namespace treadle {
namespace {

/// How many cache lines of gathered rows to have under way. Measured on a Zen 3: 8 and 128 are a quarter slower.
constexpr int64_t kLinesAhead = 24;
constexpr int64_t kMostLinesOfRow = 16;

/// An index that can be computed for any position: it checks nothing, and reads nothing out of bounds.
Expr without_faults(const Expr& index) {
  return rewrite(index, [](const Expr& e) {
    if (e->op == Op::Check) return e[1];
    if (e->op != Op::Load) return e;
    Exprs indices = e->args;
    for (size_t axis = 0; axis < indices.size(); ++axis)
      indices[axis] = clamp(indices[axis], 0, e->buffer->shape[axis] - 1);
    return load(e->buffer, indices);
  });
}

/// Calls `visitor` for each largest part of `e` that is always evaluated and passes the test, and puts its result
/// there.
Expr replace_parts(const Expr& e, const std::function<bool(const Expr&)>& is_wanted, const ExprRewriter& visitor) {
  if (is_wanted(e)) return visitor(e);
  Exprs args = e->args;
  for (size_t i = 0; i < (e->op == Op::If ? 1 : args.size()); ++i) args[i] = replace_parts(args[i], is_wanted, visitor);
  return with_args(e, std::move(args));
}

class SegmentWriter {
 public:
  SegmentWriter(const FusedReduction& fold, size_t segment_loops)
      : fold_(fold),
        segments_(fold.outer.begin(), fold.outer.begin() + static_cast<ptrdiff_t>(segment_loops)),
        features_(fold.outer.begin() + static_cast<ptrdiff_t>(segment_loops), fold.outer.end()),
        step_(fold.reduced[0]) {}

  Stmt run() {
    b_.parallel(
        "segment", count_of(segments_), grain_for(count_of(features_) * kTypicalLength), [&](const Expr& segment) {
          enter(b_, segments_, segment);
          const Expr sum = load(b_.alloc("sums", fold_.sums->dtype, extents_of(features_)), vars_of(features_));
          const Expr length = b_.index("length", step_.extent);
          over(features_, store(sum->buffer, sum->args, fold_.start));
          b_.loop({step_.var, length, LoopMark::Reduction}, [&] {
            fetch_ahead();
            over(features_,
                 store(sum->buffer, sum->args, apply(fold_.update->op, {sum, with_shared_parts(fold_.term())})));
          });
          over(features_, with_sum(fold_.epilogue, fold_.sums, sum));
        });
    return b_.finish();
  }

 private:
  void over(std::vector<Loop> loops, const Stmt& body) {
    loops.back().kind = LoopKind::Vectorized;
    b_.add(nest(loops, body));
  }

  void fetch_ahead() {
    const Exprs features = vars_of(features_);
    const auto gathers = [&](const Expr& e) {
      const auto is_gathered = [&](const Expr& read) { return uses(read, step_.var) && !uses_any(read, features); };
      const Exprs inner = e->op == Op::Load && uses_any(e, features) ? loads_in(e) : Exprs();
      return std::ranges::any_of(inner, is_gathered);
    };
    Exprs fetched;
    replace_parts(fold_.term(), gathers, [&](const Expr& read) {
      if (std::ranges::any_of(fetched, [&](const Expr& other) { return same(other, read); })) return read;
      fetched.push_back(read);
      std::vector<Loop> along = features_;
      std::erase_if(along, [&](const Loop& loop) { return !uses(read, loop.var); });
      const int64_t per_line = kCacheLine / size_of(read->dtype);
      const int64_t lines = std::clamp<int64_t>(ceil_divide(estimate(count_of(along)), per_line), 1, kMostLinesOfRow);
      Exprs at = Substitution(step_.var, step_.var + std::min<int64_t>(kLinesAhead / lines, 16))(read->args);
      for (Expr& index : at)
        index = uses_any(index, features) ? without_faults(index) : b_.let("ahead", without_faults(index));
      for (int64_t line = 0; line < lines; ++line)
        prefetch(b_, at_position(along, line * per_line)(address(read->buffer, at)));
      return read;
    });
  }

  /// Computes once what all the features share, and in a vector of its own what those of one head share.
  Expr with_shared_parts(const Expr& term) {
    std::vector<std::pair<Expr, Expr>> named;
    const auto once = [&](const Expr& e, const std::function<Expr()>& name) {
      const auto known = std::ranges::find_if(named, [&](const auto& each) { return same(each.first, e); });
      return known != named.end() ? known->second : named.emplace_back(e, name()).second;
    };
    const Expr rest = replace_parts(
        term, [&](const Expr& e) { return !uses_any(e, vars_of(features_)); },
        [&](const Expr& e) { return once(e, [&] { return b_.let("shared", e); }); });
    const std::vector<Loop> heads(features_.begin(), features_.end() - 1);
    return replace_parts(
        rest, [&](const Expr& e) { return !uses(e, features_.back().var); },
        [&](const Expr& e) {
          if (!is_float(e->dtype) || e->op == Op::Load || !uses_any(e, vars_of(heads))) return e;
          return once(e, [&] {
            const Buffer values = b_.alloc("of_heads", e->dtype, extents_of(heads));
            over(heads, store(values, vars_of(heads), e));
            return load(values, vars_of(heads));
          });
        });
  }

  const FusedReduction& fold_;
  std::vector<Loop> segments_;
  std::vector<Loop> features_;
  Loop step_;
  Builder b_;
};

}  // namespace

std::optional<Kernel> generate_segments(const StagedKernel& staged) {
  const auto fold = match_ragged_reduction(staged);
  if (!fold || !std::ranges::all_of(staged.stages, is_free)) return std::nullopt;
  const auto last = std::find_if(fold->outer.rbegin(), fold->outer.rend(),
                                 [&](const Loop& loop) { return uses(fold->reduced[0].extent, loop.var); });
  if (last == fold->outer.rbegin() || last == fold->outer.rend()) return std::nullopt;
  return kernel_for(staged, SegmentWriter(*fold, fold->outer.rend() - last).run());
}

}  // namespace treadle
