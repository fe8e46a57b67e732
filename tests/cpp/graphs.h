#pragma once

// Small graphs, for the tests of passes.

#include "graph/builder.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "testing.h"

namespace treadle {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Not;

/// Numbers from 1 to 7 in no pattern that a pass would notice.
inline Tensor some_numbers(std::vector<int64_t> shape, DType dtype = DType::F32) {
  Tensor tensor = Tensor::allocate(dtype, std::move(shape));
  for (int64_t i = 0; i < tensor.count(); ++i) {
    const int64_t n = (((i * i) + i / 3) % 7) + 1;
    tensor.set(i, is_float(dtype) ? Scalar{.f = static_cast<double>(n)} : Scalar{.i = n});
  }
  return tensor;
}

struct TestGraph : GraphBuilder {
  Value floats(const std::string& name, Exprs shape) { return input(name, DType::F32, std::move(shape)); }
  Value weights(std::vector<int64_t> shape) { return constant(some_numbers(std::move(shape))); }
  Value times_weights(const Value& x, int64_t columns) {
    return ops::matmul(*this, x, weights({*as_int(x.shape().back()), columns}));
  }
  Graph returning(const Value& result) { return finish({{"y", result}}); }
};

inline std::vector<std::string> ops_of(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) names.push_back(node.op.name());
  return names;
}

inline int64_t count_nodes(const Graph& graph, Trait trait) {
  return std::ranges::count_if(graph.nodes, [&](const Node& node) { return node.has(trait); });
}

/// Interprets two graphs of fixed sizes and float results, on the same inputs.
inline void expect_same_results(const Graph& before, const Graph& after, double tolerance = 1e-5) {
  std::vector<Tensor> inputs;
  for (const Value& input : before.inputs) inputs.push_back(some_numbers(*as_ints(input.shape()), input.dtype()));
  const Tensor expected = interpret(before, inputs)[0];
  const Tensor actual = interpret(after, inputs)[0];
  ASSERT_EQ(actual.shape, expected.shape);
  for (int64_t i = 0; i < expected.count(); ++i)
    EXPECT_NEAR(actual.get(i).f, expected.get(i).f, tolerance * std::abs(expected.get(i).f));
}

}  // namespace treadle
