#include <algorithm>
#include <cstring>

#include "graph/builder.h"
#include "kernels/match/quantized.h"
#include "passes/passes.h"
#include "passes/weight_values.h"

namespace treadle {
namespace {

/// Integers of a tiny type, packed into bytes from the lowest bit up.
Tensor packed_bits(const Tensor& codes) {
  const int bits = bits_of(codes.dtype);
  Tensor packed = Tensor::allocate(DType::U8, {ceil_divide(codes.count() * bits, 8)});
  auto* bytes = reinterpret_cast<uint8_t*>(packed.bytes.data());
  std::fill_n(bytes, packed.count(), 0);
  for (int64_t bit = 0; const char code : codes.bytes.view()) {
    bytes[bit >> 3] |= (code & ((1 << bits) - 1)) << (bit & 7);
    bit += bits;
  }
  return packed;
}

/// Of float32 numbers that fit bfloat16.
Tensor upper_halves(const Tensor& floats) {
  Tensor halves = Tensor::allocate(DType::BF16, floats.shape);
  for (int64_t i = 0, count = floats.count(); i < count; ++i)
    std::memcpy(halves.bytes.data() + (2 * i), floats.bytes.data() + (4 * i) + 2, 2);
  return halves;
}

/// The narrowest range of 4-bit or 2-bit codes that holds all these bytes.
std::optional<Interval> narrow_range(const Tensor& bytes) {
  Interval seen = Interval::point(0);
  for (const char byte : bytes.bytes.view()) {
    seen = seen.unite(
        Interval::point(bytes.dtype == DType::I8 ? int64_t{static_cast<int8_t>(byte)} : static_cast<uint8_t>(byte)));
    if (seen.high - seen.low > 15) return std::nullopt;
  }
  for (const Interval range : {Interval{0, 3}, Interval{-2, 1}, Interval{0, 15}, Interval{-8, 7}}) {
    if (seen.low >= range.low && seen.high <= range.high) return range;
  }
  return std::nullopt;
}

/// Whether a sample shows so many zeros that a sparse kernel may take it.
bool may_be_pruned(const Tensor& matrix) {
  constexpr int64_t kSamples = 512;
  int64_t zeros = 0;
  for (int64_t i = 0; i < kSamples; ++i) zeros += matrix.get(i * 104729 % matrix.count()).f == 0;
  return zeros * 4 >= kSamples;
}

class Narrower {
 public:
  Graph run(Graph graph) {
    for (Node& node : graph.nodes) {
      if (!node.as<Compute>()) node.definition.rewrite_bodies([&](Graph inner) { return run(std::move(inner)); });
      if (!node.as<Compute>() || node.has(Trait::AsWritten)) continue;
      if (node.has(Trait::Elementwise)) pack_tables(node);
      halve_table(node);
      if (!node.has(Trait::MatrixProduct) || !node.has(Trait::Contraction)) continue;
      bound_codes(node);
      halve_matrix(node);
    }
    return graph;
  }

 private:
  void pack_tables(Node& node) {
    for (const Value& table : Values(node.inputs)) {
      if (!table.constant || !is_tiny_integer(table.dtype())) continue;
      Value& packed = narrowed_[table.buffer];
      if (!packed) packed = GraphBuilder().constant(packed_bits(*table.constant), table.name());
      const int bits = bits_of(table.dtype());
      replace_input(node, table, packed, [&](const Exprs& at) {
        const Expr position = linearize(at, table.shape());
        const Expr byte = cast(DType::I32, packed({position / (8 / bits)}));
        const Expr code = (byte >> cast(DType::I32, position % (8 / bits) * bits)) & ((1 << bits) - 1);
        return bitcast(table.dtype(), cast(DType::U8, code));
      });
    }
  }

  /// PyTorch keeps a code of 4 bits in a byte. A clamp changes no value, and shows a generator how few bits they need.
  static void bound_codes(Node& node) {
    const Compute& product = *node.as<Compute>();
    const auto q = match_quantized(product.value[1], product.reduction);
    if (!q || q->source->op != Op::Load) return;
    const Value codes = *std::ranges::find(node.inputs, q->source->buffer, &Value::buffer);
    if (const auto range = codes.constant ? narrow_range(*codes.constant) : std::nullopt)
      replace_input(node, codes, codes, [&](const Exprs& at) { return clamp(codes(at), range->low, range->high); });
  }

  /// With few rows, a product takes as long as reading its matrix does. The conversions here only show that it fits:
  /// the generator stores the narrowest form that a factor passes through.
  static void halve_matrix(Node& node) {
    const Value matrix = large_matrix_of(node);
    if (!matrix || matrix.dtype() != DType::F32 || node.op.precision() != Precision::Float32 ||
        may_be_pruned(*matrix.constant))
      return;
    pass_through_half(node, matrix);
  }

  /// Tied embeddings are read from their product's packed matrix, so they only pass through the same type.
  void halve_table(Node& node) {
    constexpr int64_t kLeastElements = 1 << 16;
    const Value tied = gathered_matrix_of(node, 1);
    const Value table = tied ? tied : gathered_matrix_of(node, 0);
    if (!table || table.dtype() != DType::F32 || table.constant->count() < (tied ? 1 : kLeastElements)) return;
    if (tied) {
      if (!may_be_pruned(*tied.constant)) pass_through_half(node, tied);
    } else if (exact_half_type(*table.constant) == DType::BF16) {
      Value& half = narrowed_[table.buffer];
      if (!half) half = GraphBuilder().constant(upper_halves(*table.constant), table.name());
      replace_input(node, table, half, [&](const Exprs& at) { return cast(DType::F32, half(at)); });
    }
  }

  static void pass_through_half(Node& node, const Value& matrix) {
    if (const auto half = exact_half_type(*matrix.constant))
      replace_input(node, matrix, matrix, [&](const Exprs& at) { return cast(DType::F32, cast(*half, matrix(at))); });
  }

  std::unordered_map<Buffer, Value> narrowed_;
};

}  // namespace

Graph narrow_constants(Graph graph) { return Narrower().run(std::move(graph)); }

}  // namespace treadle
