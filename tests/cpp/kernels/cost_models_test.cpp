#include "graphs.h"
#include "kernels/cpu/gemm/tiling.h"
#include "kernels/cpu/generators.h"
#include "ops/window.h"
#include "plan/passes.h"

namespace treadle {
namespace {

constexpr MatrixInstruction kFma = multiply_add(DType::F32);

std::string name_of(const TileShape& shape) { return fmt::format("{}x{}", shape.rows, shape.vectors); }

std::string best_tile(std::optional<int64_t> rows, std::optional<int64_t> columns, const char* target) {
  return name_of(std::ranges::min(tile_costs(kFma, rows, columns, find_target(target)), {}, &TileCost::cycles).shape);
}

TEST(TileCosts, EveryShapeFitsTheRegisters) {
  const Target target = find_target("x86-64-v3");
  for (const MatrixInstruction& instruction : dot_instructions()) {
    for (const auto& [shape, cycles] : tile_costs(instruction, std::nullopt, std::nullopt, target))
      EXPECT_LE(((shape.rows + 1) * shape.vectors) + 1 + instruction.spare_registers, target.vector_registers);
  }
}

TEST(TileCosts, TheShapeFollowsTheProduct) {
  EXPECT_EQ(best_tile(600, 64, "x86-64-v3"), "6x2");
  EXPECT_EQ(best_tile(600, 96, "x86-64-v3"), "4x3");
  EXPECT_EQ(best_tile(600, 8, "x86-64-v3"), "8x1");
  EXPECT_EQ(best_tile(1, 1024, "x86-64-v3"), "1x4");
  EXPECT_EQ(name_of(tile_for(kFma, std::nullopt, find_target("x86-64-v3"))), "6x2");
  EXPECT_EQ(name_of(tile_for(kFma, 256, find_target("x86-64-v4"))), "6x4");
}

/// The kernel of a graph's last step, with its constants.
struct LastKernel {
  explicit LastKernel(const Graph& graph) : plan(fuse(graph)) {}
  const StagedKernel& staged() const { return plan.program.steps.back().kernel()->staged; }
  Contraction contraction() const { return *match_contraction(staged(), plan.constant_of()); }

  Plan plan;
};

LastKernel product_of(DType dtype, bool has_constant_weights, int64_t rows = 64) {
  TestGraph g;
  const Value a = g.input("a", dtype, {rows, 256});
  const Value b = has_constant_weights ? g.constant(some_numbers({256, 256}, dtype)) : g.input("b", dtype, {256, 256});
  return LastKernel(g.returning(ops::matmul(g, a, b, is_float(dtype) ? DType::F32 : DType::I32)));
}

std::string_view instruction_for(const LastKernel& kernel, const char* target,
                                 Precision precision = Precision::Float32) {
  Contraction c = kernel.contraction();
  c.precision = precision;
  return choose_method(c, kernel.plan.constant_of(), find_target(target)).instruction.name;
}

TEST(ChooseMethod, TakesTheCheapestInstructionThatIsExact) {
  EXPECT_EQ(instruction_for(product_of(DType::I8, true), "x86-64-v3+avxvnni"), "dot_bytes");
  EXPECT_EQ(instruction_for(product_of(DType::I8, true), "aarch64-linux+dotprod"), "dot_signed_bytes");
  EXPECT_EQ(instruction_for(product_of(DType::I8, true), "x86-64-v3"), "dot_bytes_saturating");
  EXPECT_EQ(instruction_for(product_of(DType::I8, false), "x86-64-v3"), "dot_int16");
  EXPECT_EQ(instruction_for(product_of(DType::I16, true), "x86-64-v3+avxvnni"), "dot_int16_fused");
  EXPECT_EQ(instruction_for(product_of(DType::I32, true), "x86-64-v3"), "fma");
}

TEST(ChooseMethod, RoundsFloatsOnlyWhenAsked) {
  const char* target = "x86-64-v4+avx512bf16";
  EXPECT_EQ(instruction_for(product_of(DType::F32, true), target), "fma");
  EXPECT_EQ(instruction_for(product_of(DType::F32, true), target, Precision::BFloat16), "dot_bfloat16");
  EXPECT_EQ(instruction_for(product_of(DType::F32, true, 1), target, Precision::BFloat16), "fma");
}

TEST(ChooseMethod, RoundsToIntegersWhereTheTargetGains) {
  const LastKernel product = product_of(DType::F32, true);
  EXPECT_EQ(instruction_for(product, "x86-64-v3", Precision::Int16), "dot_int16");
  EXPECT_EQ(instruction_for(product, "x86-64-v3", Precision::Int8), "dot_bytes_in_halves");
  EXPECT_EQ(instruction_for(product, "x86-64-v4+avx512vnni", Precision::Int16), "dot_int16_fused");
  EXPECT_EQ(instruction_for(product, "x86-64-v4+avx512vnni", Precision::Int8), "dot_bytes");
  EXPECT_EQ(instruction_for(product, "aarch64-linux+dotprod", Precision::Int8), "dot_signed_bytes");
  EXPECT_EQ(instruction_for(product, "aarch64-linux", Precision::Int8), "fma");
  EXPECT_EQ(instruction_for(product_of(DType::F32, false), "x86-64-v3", Precision::Int8), "dot_int16");
}

Tiling tiling_of(const LastKernel& kernel, Picks wanted = {}) {
  Choices choices{std::move(wanted)};
  return choose_tiling(kernel.contraction(), {kFma}, find_target("x86-64-v3"), choices);
}

TEST(ChooseTiling, ThreadsKeepTheirRowsOnlyIfThoseAreMany) {
  EXPECT_LT(tiling_of(product_of(DType::F32, true, 600)).splits_rows_above, 600);
  EXPECT_GE(tiling_of(product_of(DType::F32, true, 16)).splits_rows_above, 16);
}

TEST(ChooseTiling, TheTunerOverridesIt) {
  EXPECT_TRUE(tiling_of(product_of(DType::F32, true)).prefetch);
  EXPECT_FALSE(tiling_of(product_of(DType::F32, true), {{"prefetch", "0"}}).prefetch);
}

bool takes_winograd(int64_t channels, int64_t side) {
  TestGraph g;
  const Value x = g.floats("x", {1, channels, side + 2, side + 2});
  const LastKernel kernel(g.returning(ops::conv(g, x, g.weights({channels, channels, 3, 3}), {}, {}, 1)));
  Choices choices;
  return std::ranges::any_of(kernel.plan.program.steps, [&](const Step& step) {
    return generate_winograd(step.kernel()->staged, kernel.plan.constant_of(), find_target("x86-64-v3"), choices)
        .has_value();
  });
}

TEST(WinogradCost, LargerWeightsPayOnlyForEnoughPixels) {
  EXPECT_TRUE(takes_winograd(64, 56));
  EXPECT_FALSE(takes_winograd(256, 2));
}

bool takes_sparse_product(int64_t one_weight_in) {
  TestGraph g;
  const Value x = g.floats("x", {64, 256});
  const Tensor weights = some_numbers({256, 256});
  for (int64_t i = 0; i < weights.count(); ++i) {
    if ((i + i / 256) % one_weight_in != 0) weights.set(i, {.f = 0});
  }
  const LastKernel kernel(g.returning(ops::matmul(g, x, g.constant(weights))));
  Choices choices;
  return generate_sparse_product(kernel.staged(), kernel.plan.constant_of(), find_target("x86-64-v3"), choices)
      .has_value();
}

TEST(SparseCost, ZerosAreSkippedOnlyIfTheyAreMost) {
  EXPECT_TRUE(takes_sparse_product(19));
  EXPECT_FALSE(takes_sparse_product(1));
}

}  // namespace
}  // namespace treadle
