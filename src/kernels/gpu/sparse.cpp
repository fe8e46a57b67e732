// Products with CSR and BSR matrices. The 32 lanes of a warp walk one sparse row together, each for tokens of its own,
// so they never diverge. For their loads to be of neighbours, the dense factor is first laid out with the tokens
// innermost.

#include "kernels/match/sparse.h"

#include "arith/facts.h"
#include "kernels/gpu/blocks.h"
#include "kernels/gpu/gpu.h"
#include "kernels/match/strides.h"

namespace treadle::gpu {
namespace {

constexpr int64_t kLanes = 32;
constexpr int64_t kWarps = kThreads / kLanes;
/// With fewer, a warp shares out the row's entries instead.
constexpr int64_t kFewestTokens = 8;

using Dense = std::function<Expr(const Expr& token, const Expr& column)>;

Dense with_tokens_innermost(Builder& b, const SparseProduct& p, Choices& choices) {
  std::vector<Loop> loops = p.reduced;
  loops.insert(loops.end(), p.tokens.begin(), p.tokens.end());
  for (Loop& loop : loops) loop.mark = LoopMark::Independent;
  const Exprs offsets = offsets_in(p.dense, loops);
  Expr element = p.dense;
  if (!offsets.empty() && estimate_stride(offsets.back(), p.tokens.back()) > 1) {
    element = load(b.alloc("packed", p.dense->dtype, extents_of(loops)), vars_of(loops));
    b.add(spread(Stage{"packed", loops, {}, store(element->buffer, element->args, p.dense)}, choices));
  }
  return [&p, element](const Expr& token, const Expr& column) {
    return at_position(p.reduced, column)(at_position(p.tokens, token)(element));
  };
}

void multiply(Builder& b, const SparseProduct& p, const BlockRows& matrix, Choices& choices) {
  // The rows of a block share their loads of the dense factor.
  int64_t height = std::min<int64_t>(matrix.height, 8);
  while (matrix.height % height != 0) --height;
  const int64_t own_tokens =
      height > 2 ? choices.pick("own_tokens", {1, 2}, 2) : choices.pick("own_tokens", {1, 2, 4, 8}, 4);
  const int64_t features = kWarps * height;
  const int64_t tokens = kLanes * own_tokens;
  const Dense dense = with_tokens_innermost(b, p, choices);
  const DType dtype = p.sums->dtype;
  each_block(b, {ceil_div(p.token_count(), tokens), ceil_div(p.feature.extent, features)}, [&](const Exprs& tile) {
    const Buffer leaving = b.alloc("leaving", dtype, {features, tokens + 1});
    each_thread(b, kThreads, [&](const Expr& t) {
      const Expr first = b.let("feature", tile[1] * features + t / kLanes * height);
      const Buffer sums = b.alloc("sums", dtype, {height, own_tokens});
      const auto each_sum = [&](const std::function<void(const Expr&, const Expr&)>& body) {
        unrolled(b, height, [&](const Expr& i) { unrolled(b, own_tokens, [&](const Expr& j) { body(i, j); }); });
      };
      b.when(first < p.feature.extent, [&] {
        each_sum([&](const Expr& i, const Expr& j) { b.store(sums, {i, j}, 0); });
        const Expr row = first / matrix.height;
        b.sum_over("entry", matrix.start(row), matrix.start(row + 1), [&](const Expr& entry) {
          const Expr start = b.index("start", matrix.column(entry) * matrix.width);
          b.loop("column", matrix.width, LoopMark::Reduction, [&](const Expr& column) {
            each_sum([&](const Expr& i, const Expr& j) {
              const Expr token = b.let("token", min(tile[0] * tokens + j * kLanes + t % kLanes, p.token_count() - 1));
              const Expr weight = matrix.weight(entry, first % matrix.height + i, column);
              const Expr sum = load(sums, {i, j});
              const Expr other = dense(token, start + column);
              b.set(sum, is_float(dtype) ? fma(weight, other, sum) : sum + weight * other);
            });
          });
        });
        each_sum([&](const Expr& i, const Expr& j) {
          b.store(leaving, {t / kLanes * height + i, j * kLanes + t % kLanes}, load(sums, {i, j}));
        });
      });
    });
    each_thread(b, kThreads, [&](const Expr& t) {
      b.loop("part", height * own_tokens, LoopMark::Independent, [&](const Expr& part) {
        const Expr e = part * kThreads + t;
        const Exprs at = p.feature_is_innermost ? Exprs{e % features, e / features} : Exprs{e / tokens, e % tokens};
        const Expr feature = b.let("feature", tile[1] * features + at[0]);
        const Expr token = b.let("token", tile[0] * tokens + at[1]);
        b.add(if_then(
            (feature < p.feature.extent) & (token < p.token_count()),
            Substitution(p.feature.var, feature)(at_position(p.tokens, token)(p.epilogue_with(load(leaving, at))))));
      });
    });
  });
}

}  // namespace

void generate_sparse_product(Builder& b, const StagedKernel& staged, const Target& target, Choices& choices) {
  const auto sum = match_sum_of_products(staged);
  const auto found = sum ? match_sparse_tensor(staged, *sum) : std::nullopt;
  const Expr has_many = found ? Facts().simplify(found->first.token_count() >= kFewestTokens) : false;
  const auto by_tokens = [&] {
    if (found) multiply(b, found->first, found->second, choices);
  };
  b.when(has_many, by_tokens, [&] { b.add(gpu_default_schedule(staged, target, choices)); });
}

}  // namespace treadle::gpu
