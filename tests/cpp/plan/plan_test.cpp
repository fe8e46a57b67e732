#include "graphs.h"
#include "ops/activations.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "ops/window.h"
#include "passes/passes.h"
#include "plan/layout.h"
#include "plan/passes.h"

namespace treadle {
namespace {

const Target& avx2() {
  static const Target target = find_target("x86-64-v3");
  return target;
}

/// Four layers of a product and a ReLU, with the same weights.
Graph layers() {
  TestGraph g;
  Value x = g.floats("x", {8, 32});
  const Value weights = g.weights({32, 32});
  for (const char* name : {"first", "second", "third", "fourth"})
    x = g.named(ops::relu(g, ops::matmul(g, x, weights)), name);
  return g.returning(x);
}

/// A pointwise convolution, and a pooling of its result.
Graph pooled_image(int64_t side) {
  TestGraph g;
  const Value x = g.floats("x", {1, 3, side, side});
  const Value image = g.named(ops::conv(g, x, g.weights({64, 3, 1, 1}), {}, {}, 1), "image");
  return g.returning(ops::max_pool(g, image, {.size = {2, 2}, .strides = {2, 2}}));
}

Plan selected(Plan plan) { return select_kernels(std::move(plan), {avx2()}); }
Plan finished(Plan plan) { return plan_memory(plan_weights(selected(std::move(plan)))); }

std::vector<KernelStep*> kernels_of(Plan& plan) {
  std::vector<KernelStep*> kernels;
  for (Step& step : plan.program.steps) {
    if (step.kernel()) kernels.push_back(step.kernel());
  }
  return kernels;
}

std::vector<std::string> code_of_kernels(Plan plan) {
  std::vector<std::string> texts;
  for (const KernelStep* kernel : kernels_of(plan)) texts.push_back(str(kernel->implementation.kernel));
  return texts;
}

TEST(Fuse, AnActivationJoinsTheProductBeforeIt) {
  const Graph graph = layers();
  EXPECT_EQ(graph.nodes.size(), 8);
  EXPECT_EQ(fuse(graph).program.steps.size(), 4);
}

TEST(ChooseLayouts, AConvolutionPutsChannelsLastButTheOutputIsRowMajor) {
  const Graph graph = pooled_image(8);
  const Layouts layouts = choose_layouts(graph);
  EXPECT_THAT(layouts.at(graph.nodes.back().inputs[0].buffer).storage, ElementsAre(0, 2, 3, 1));
  const Value& output = graph.outputs[0].value;
  EXPECT_TRUE(is_row_major(layouts.at(output.buffer).storage, output.shape()));
}

std::vector<int> order_of(const Graph& graph, const Value& value) {
  return choose_layouts(graph).at(value.buffer).loops;
}

TEST(ChooseLayouts, AScaleForEachChannelDoesNotDecide) {
  TestGraph g;
  const Value x = g.floats("x", {1, 16, 8, 8});
  const Value image = ops::conv(g, x, g.weights({16, 16, 1, 1}), {}, {}, 1);
  const Value scaled = ops::multiply(g, ops::conv(g, x, g.weights({16, 16, 8, 8}), {}, {}, 1), image);
  EXPECT_THAT(order_of(g.returning(scaled), scaled), ElementsAre(0, 2, 3, 1));
}

TEST(ChooseLayouts, TokensThatAConvolutionReadsKeepTheirChannelsLast) {
  TestGraph g;
  const Value image = ops::relu(g, ops::transpose(g, g.floats("x", {2, 8, 8, 16}), {0, 3, 1, 2}));
  const Graph graph = g.returning(ops::conv(g, image, g.weights({16, 1, 3, 3}), {}, {}, 16));
  EXPECT_THAT(order_of(graph, image), ElementsAre(0, 2, 3, 1));
}

TEST(ApplySchedules, OtherKernelsKeepTheirCode) {
  const Plan plan = apply_schedules(fuse(keep_for_schedules(layers(), {"second"}), true), [](Schedule& schedule) {
    const Stage stage = schedule.kernel().stages.back();
    if (stage.name == "second") schedule.split(stage.loops[0].var, 2);
  });
  const auto before = code_of_kernels(selected(fuse(layers())));
  EXPECT_THAT(code_of_kernels(selected(plan)), ElementsAre(before[0], Not(before[1]), before[2], before[3]));
}

TEST(UpdateInPlace, AScatterTakesOverOnlyAValueThatIsDead) {
  for (const bool is_read_later : {false, true}) {
    TestGraph g;
    const Value x = g.floats("x", {8, 8});
    const Value indices = g.input("indices", DType::I64, {1, 8});
    const Value updates = g.floats("updates", {1, 8});
    const Value old = g.times_weights(x, 8);
    const Value changed = ops::scatter_elements(g, old, indices, updates, 0, {});
    Plan plan = update_in_place(fuse(g.returning(ops::matmul(g, changed, is_read_later ? old : x))));
    EXPECT_EQ(std::ranges::any_of(kernels_of(plan), &KernelStep::updates_in_place), !is_read_later);
    verify(finished(plan));
  }
}

TEST(FuseTiles, OnlyAnImageThatExceedsTheCacheRunsInBands) {
  for (const int64_t side : {16, 256}) {
    Plan plan = fuse_tiles(fuse(pooled_image(side)), avx2());
    const auto has_bands = [](const KernelStep* kernel) { return !kernel->chain.empty(); };
    EXPECT_EQ(std::ranges::any_of(kernels_of(plan), has_bands), side == 256);
  }
}

TEST(SelectKernels, AProductGetsTilesAndPackedWeights) {
  Plan plan = selected(fuse(layers()));
  const Implementation& first = kernels_of(plan)[0]->implementation;
  EXPECT_THAT(str(first.kernel), HasSubstr("registers"));
  EXPECT_EQ(first.preparations.size(), 1);
}

TEST(RunUserPasses, OnlyAKernelThatThePassChangesDiffers) {
  int seen = 0;
  const UserPass twice{"twice", [&](const Kernel& kernel) {
                         return seen++ == 2 ? for_loop({variable("again"), 2, LoopMark::Serial}, kernel.body)
                                            : kernel.body;
                       }};
  const Plan plan = selected(fuse(layers()));
  const auto before = code_of_kernels(plan);
  EXPECT_THAT(code_of_kernels(run_user_passes(plan, {twice}, avx2())),
              ElementsAre(before[0], before[1], Not(before[2]), before[3]));
}

TEST(PlaceOnDevices, AKernelWithTooManyArgumentsMovesToTheCpu) {
  const Target gpu = find_target("x86-64-v3+opencl");
  Plan plan = select_kernels(fuse(layers()), {gpu});
  for (int i = 0; i < 1000; ++i)
    kernels_of(plan)[1]->implementation.kernel.buffers.push_back(make_buffer("extra", DType::F32, {1}));
  plan = place_on_devices(std::move(plan), gpu);
  EXPECT_TRUE(kernels_of(plan)[0]->is_on_gpu);
  EXPECT_FALSE(kernels_of(plan)[1]->is_on_gpu);
}

TEST(PlanWeights, LayersThatShareAMatrixShareItsPackedForm) {
  const int64_t one_matrix = int64_t{32} * 32 * 4;
  const int64_t size = finished(fuse(layers())).weights.size();
  EXPECT_GE(size, one_matrix);
  EXPECT_LT(size, 2 * one_matrix);
}

TEST(PlanMemory, AChainAlternatesBetweenTwoSlots) {
  const Plan plan = finished(fuse(layers()));
  ASSERT_EQ(plan.program.segments.size(), 1);
  EXPECT_EQ(plan.program.segments[0].slots.size(), 2);
  verify(plan);
}

std::string fault_after(const std::function<void(Program&)>& damage) {
  Plan plan = finished(fuse(layers()));
  damage(plan.program);
  return error_of([&] { verify(plan); });
}

TEST(VerifyPlan, FindsStepsOutOfOrder) {
  EXPECT_THAT(fault_after([](Program& p) { std::swap(p.steps[0], p.steps[1]); }), HasSubstr("before it is written"));
}

TEST(VerifyPlan, FindsLiveTensorsInOneSlot) {
  const auto merge_slots = [](Program& p) {
    std::vector<Segment::Slot>& slots = p.segments[0].slots;
    std::ranges::copy(slots[1].tenants, std::back_inserter(slots[0].tenants));
    slots.pop_back();
  };
  EXPECT_THAT(fault_after(merge_slots), HasSubstr("whose memory another tensor has taken"));
}

TEST(VerifyPlan, FindsASlotThatIsTooSmall) {
  EXPECT_THAT(fault_after([](Program& p) { p.segments[0].slots[0].bytes = 64; }), HasSubstr("but its slot has 64"));
}

}  // namespace
}  // namespace treadle
