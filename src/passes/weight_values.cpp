#include "passes/weight_values.h"

#include <algorithm>
#include <cstring>

namespace treadle {
namespace {

/// Whether `test` holds for the bits of every element. It goes by runs, which the C++ compiler can vectorize.
template <class Bits, class Test>
bool holds_for_all(const Tensor& tensor, const Test& test) {
  constexpr int64_t kRun = 256;
  for (int64_t first = 0; first < tensor.count(); first += kRun) {
    Bits run[kRun] = {};
    std::memcpy(run, tensor.bytes.data() + (first * sizeof(Bits)),
                std::min(kRun, tensor.count() - first) * sizeof(Bits));
    Bits failures = 0;
    for (const Bits bits : run) failures |= !test(bits);
    if (failures != 0) return false;
  }
  return true;
}

bool fits_float16(uint32_t bits) {
  const int exponent = static_cast<int>((bits >> 23) & 0xff) - 127;
  // Below 2^-14, each step down leaves one digit fewer.
  const int dropped = 13 + std::max(-14 - exponent, 0);
  return (bits << 1) == 0 || (exponent <= 15 && dropped <= 23 && (bits & ((1U << dropped) - 1)) == 0);
}

}  // namespace

Value large_matrix_of(const Node& node) {
  constexpr int64_t kLeastWeights = 1 << 14;
  const Expr term = node.has(Trait::MatrixProduct) ? node.as<Compute>()->value : Expr();
  if (!term || term->op != Op::Mul) return {};
  const Expr read = term[1]->op == Op::Cast ? term[1][0] : term[1];
  if (read->op != Op::Load || reads_buffer(term[0], read->buffer)) return {};
  const Value& matrix = *std::ranges::find(node.inputs, read->buffer, &Value::buffer);
  const bool is_large = matrix.constant && matrix.constant->count() >= kLeastWeights;
  return is_large && (matrix.rank() == 2 || matrix.rank() == 3) ? matrix : Value();
}

Value gathered_matrix_of(const Node& node, int axis) {
  const Expr read = node.has(Trait::Elementwise) && !node.has(Trait::AsWritten) ? node.as<Compute>()->value : Expr();
  if (!read || read->op != Op::Load || read->args.size() != 2 || !read[axis]->has_load || read[1 - axis]->has_load)
    return {};
  const Value& table = *std::ranges::find(node.inputs, read->buffer, &Value::buffer);
  return table.constant ? table : Value();
}

bool is_finite(const Tensor& tensor) {
  if (tensor.dtype == DType::F32)
    return holds_for_all<uint32_t>(tensor, [](uint32_t bits) { return (~bits & 0x7f800000) != 0; });
  if (!is_half(tensor.dtype)) return true;
  const uint16_t exponent = tensor.dtype == DType::F16 ? 0x7c00 : 0x7f80;
  return holds_for_all<uint16_t>(tensor, [=](uint16_t bits) { return (bits & exponent) != exponent; });
}

std::optional<DType> exact_half_type(const Tensor& tensor) {
  if (holds_for_all<uint32_t>(tensor, [](uint32_t bits) { return (bits & 0xffff) == 0; })) return DType::BF16;
  return holds_for_all<uint32_t>(tensor, fits_float16) ? std::optional(DType::F16) : std::nullopt;
}

void replace_input(Node& node, const Value& from, const Value& to, const std::function<Expr(const Exprs&)>& element) {
  const Buffer old = from.buffer;
  node.definition =
      rewrite_exprs(*node.as<Compute>(), [&](const Expr& e) { return e->buffer == old ? element(e->args) : e; });
  std::ranges::replace_if(node.inputs, [&](const Value& input) { return input.buffer == old; }, to);
}

}  // namespace treadle
