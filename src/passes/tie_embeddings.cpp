// A language model's head often has the embeddings for its matrix. Exporters store the two apart, or transpose one by a
// node that has been folded, so only their values show the tie.

#include <algorithm>
#include <cstring>

#include "passes/passes.h"
#include "passes/weight_values.h"

namespace treadle {
namespace {

template <class Bits>
bool has_transposed_bits(const Tensor& table, const Tensor& matrix) {
  constexpr int64_t kSide = 16;
  const int64_t rows = table.shape[0];
  const int64_t columns = table.shape[1];
  for (int64_t first = 0; first < rows; first += kSide) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = first; i < std::min(first + kSide, rows); ++i) {
        if (std::memcmp(table.bytes.data() + (((i * columns) + j) * sizeof(Bits)),
                        matrix.bytes.data() + (((j * rows) + i) * sizeof(Bits)), sizeof(Bits)) != 0)
          return false;
      }
    }
  }
  return true;
}

bool is_transpose(const Tensor& table, const Tensor& matrix) {
  if (table.dtype != matrix.dtype || matrix.shape != std::vector{table.shape[1], table.shape[0]}) return false;
  if (table.dtype == DType::F32) return has_transposed_bits<uint32_t>(table, matrix);
  return is_half(table.dtype) && has_transposed_bits<uint16_t>(table, matrix);
}

}  // namespace

Graph tie_embeddings(Graph graph) {
  Values matrices;
  for (const Node& node : graph.nodes) {
    if (const Value matrix = large_matrix_of(node); matrix && !node.has(Trait::AsWritten)) matrices.push_back(matrix);
  }
  for (Node& node : graph.nodes) {
    const Value table = gathered_matrix_of(node, 0);
    if (!table) continue;
    const auto matrix = std::ranges::find_if(
        matrices, [&](const Value& each) { return is_transpose(*table.constant, *each.constant); });
    if (matrix != matrices.end())
      replace_input(node, table, *matrix, [&](const Exprs& at) { return (*matrix)({at[1], at[0]}); });
  }
  return graph;
}

}  // namespace treadle
