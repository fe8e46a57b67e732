#include "passes/passes.h"

#include "driver/evaluator.h"
#include "graphs.h"
#include "ops/creation.h"
#include "ops/movement.h"
#include "ops/normalization.h"
#include "ops/quantization.h"
#include "ops/reduction.h"
#include "ops/transformer.h"
#include "ops/window.h"
#include "passes/hooks.h"

namespace treadle {
namespace {

Graph folded(const Graph& graph) { return fold_constants(graph, folding_budget(graph), evaluate_jobs); }

/// Attention on three projections of one input. The scores are named, for a schedule to ask for.
Graph self_attention() {
  TestGraph g;
  const Value x = g.floats("x", {1, 2, 5, 4});
  const Value queries = g.times_weights(x, 4);
  const Value keys = g.times_weights(x, 4);
  const Value values = g.times_weights(x, 4);
  const Value scores = g.named(ops::attention_scores(g, queries, keys, 1e-4), "scores");
  const Value attended = ops::weighted_values(g, ops::softmax(g, scores, {-1}), values);
  return g.returning(g.named(g.times_weights(attended, 3), "out"));
}

int64_t count_attentions(const Graph& graph) { return std::ranges::count_if(graph.nodes, is_attention); }

TEST(FoldConstants, ANodeOfConstantsBecomesItsResult) {
  TestGraph g;
  const Value x = g.floats("x", {300});
  const Graph before = g.returning(ops::add(g, x, ops::multiply(g, g.weights({300}), g.weights({300}))));
  EXPECT_EQ(before.nodes.size(), 2);
  EXPECT_THAT(ops_of(folded(before)), ElementsAre("add"));
  expect_same_results(before, folded(before));
}

TEST(FoldConstants, AMuchLargerResultStaysANode) {
  TestGraph g;
  const Value x = g.floats("x", {2000, 2000});
  const Graph before = g.returning(ops::add(g, x, ops::multiply(g, g.weights({2000, 1}), g.weights({1, 2000}))));
  EXPECT_EQ(ops_of(folded(before)), ops_of(before));
}

TEST(FoldBatchNorms, TheScaleMovesIntoTheWeight) {
  TestGraph g;
  const Value x = g.floats("x", {1, 2, 5, 5});
  const Value image = ops::conv(g, x, g.weights({4, 2, 3, 3}), {}, {}, 1);
  const Value each = g.weights({4});
  const Graph before = folded(g.returning(ops::batch_norm(g, image, each, each, each, each, 1e-5)));
  const Graph after = folded(fold_batch_norms(before));
  // What follows the convolution no longer multiplies.
  EXPECT_EQ(before.nodes.back().inputs.size(), 3);
  EXPECT_EQ(after.nodes.back().inputs.size(), 2);
  expect_same_results(before, after);
}

TEST(FindAttention, TheScoresAndTheSoftmaxBecomeOneNode) {
  const Graph before = self_attention();
  const Graph after = find_attention(before);
  EXPECT_EQ(count_nodes(before, Trait::Softmax), 1);
  EXPECT_EQ(count_nodes(after, Trait::Softmax), 0);
  EXPECT_EQ(count_attentions(after), 1);
  expect_same_results(before, after, 1e-4);
}

TEST(MergeProjections, ThreeProductsThatGoToAttentionBecomeOne) {
  const Graph before = find_attention(self_attention());
  const Graph after = merge_projections(before);
  EXPECT_EQ(count_nodes(before, Trait::MatrixProduct), 4);
  EXPECT_EQ(count_nodes(after, Trait::MatrixProduct), 2);
  expect_same_results(before, after);
}

TEST(KeepForSchedules, OnlyTheNamedTensorStopsAPattern) {
  EXPECT_EQ(count_attentions(find_attention(keep_for_schedules(self_attention(), {"out"}))), 1);
  EXPECT_EQ(count_attentions(find_attention(keep_for_schedules(self_attention(), {"scores"}))), 0);
}

DType dtype_of_sums(const Graph& graph) {
  return std::ranges::find_if(graph.nodes, [](const Node& node) { return node.has(Trait::Contraction); })
      ->outputs[0]
      .dtype();
}

TEST(FindQuantizedProducts, BytesAreSummedAsIntegers) {
  TestGraph g;
  const Value x = g.input("x", DType::U8, {3, 8});
  const ops::Quantization scale{g.scalar(DType::F32, 0.5)};
  const Value weights = ops::dequantize(g, g.constant(some_numbers({8, 50}, DType::I8)), scale);
  const Graph before = g.returning(ops::matmul(g, ops::dequantize(g, x, scale), weights));
  const Graph after = find_quantized_products(before);
  EXPECT_EQ(dtype_of_sums(before), DType::F32);
  EXPECT_EQ(dtype_of_sums(after), DType::I32);
  expect_same_results(before, after);
}

TEST(QuantizeWeights, OnlyALargeMatrixIsRounded) {
  for (const int64_t size : {16, 128}) {
    TestGraph g;
    const Graph before = g.returning(g.times_weights(g.floats("x", {1, size}), size));
    const Graph after = quantize_weights(before, 8, false);
    EXPECT_EQ(count_nodes(after, Trait::Dequantize), size == 128);
    expect_same_results(before, after, 1e-2);
  }
}

TEST(RefineLogSums, ASmallTermSurvivesBesideOne) {
  TestGraph g;
  const Value powers = ops::primitive(g, "exp", Op::Exp, {g.floats("x", {2})});
  const Graph before = g.returning(ops::primitive(g, "log", Op::Log, {ops::reduce(g, Op::Add, powers, {0}, false)}));
  const Tensor x = Tensor::allocate(DType::F32, {2});
  x.set(0, {.f = 0});
  x.set(1, {.f = -30});
  EXPECT_EQ(interpret(before, {x})[0].get(0).f, 0);
  EXPECT_NEAR(interpret(refine_log_sums(before), {x})[0].get(0).f / std::exp(-30.0), 1, 1e-5);
}

TEST(UnmergeChannels, AGroupIsSummedChannelByChannel) {
  TestGraph g;
  const Value x = g.floats("x", {2, 6, 5, 7});
  const Value groups = ops::reshape(g, x, {2, 2, 105});
  const Value centred = ops::subtract(g, groups, ops::reduce(g, Op::Add, groups, {2}, true));
  const Graph before = g.returning(ops::reshape(g, centred, x.shape()));
  const Graph after = unmerge_channels(before);
  EXPECT_EQ(count_nodes(after, Trait::Reduction), 2);
  for (const Node& node : after.nodes) EXPECT_FALSE(is_int(node.outputs[0].shape().back(), 105));
  expect_same_results(before, after);
}

TEST(ExtendConcatenations, ALaterOneStartsWithTheEarlier) {
  TestGraph g;
  const Value a = g.floats("a", {40, 2});
  const Value b = g.floats("b", {40, 3});
  const Value c = g.times_weights(ops::concatenate(g, {a, b}, 1), 4);
  const Graph before = g.returning(ops::concatenate(g, {a, b, c}, 1));
  const Graph after = extend_concatenations(before);
  EXPECT_EQ(after.nodes.back().inputs[0].buffer, after.nodes[0].outputs[0].buffer);
  expect_same_results(before, after);
}

TEST(ExtendConcatenations, NoPartComesTwice) {
  TestGraph g;
  const Value a = g.floats("a", {40, 2});
  const Value b = g.floats("b", {40, 3});
  const Graph before = g.returning(ops::concatenate(g, {a, b, ops::concatenate(g, {a, b}, 1)}, 1));
  EXPECT_EQ(extend_concatenations(before).nodes.back().inputs.size(), 3);
}

TEST(WidenConvolutions, TapsFillTheLanesOnlyIfChannelsDoNot) {
  for (const int64_t outputs : {1, 3, 8}) {
    TestGraph g;
    const Value x = g.floats("x", {1, 16, 6, 7});
    const Graph before = g.returning(ops::conv(g, x, g.weights({outputs, 16, 3, 3}), {}, {}, 1));
    const Graph after = widen_convolutions(before, 8);
    EXPECT_TRUE(is_int(after.nodes[0].outputs[0].shape()[1], outputs == 8 ? 8 : 9));
    expect_same_results(before, after);
  }
}

TEST(Hooks, OnlyAHookInsideAPatternStopsIt) {
  const auto hook = std::make_shared<const Callee>();
  const Graph outside = with_hooks(self_attention(), {{"out", hook}});
  EXPECT_EQ(count_nodes(outside, Trait::Hook), 1);
  EXPECT_EQ(count_attentions(find_attention(outside)), 1);
  EXPECT_EQ(count_attentions(find_attention(with_hooks(self_attention(), {{"scores", hook}}))), 0);
  EXPECT_THAT(error_of([&] { with_hooks(self_attention(), {{"score", hook}}); }), HasSubstr("\"score\""));
}

}  // namespace
}  // namespace treadle
