// Ops on codes of a few bits, which are packed into bytes.

#include "onnx/call.h"
#include "ops/creation.h"
#include "ops/gather.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/packing.h"
#include "ops/quantization.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Packing packing_of(const Call& c) {
  if (!c.has("bits")) return {c.integer("radix"), c.integer("group_size")};
  if (c.integer("bits") < 1 || c.integer("bits") > 8) fail("bits must be from 1 to 8, not {}", c.integer("bits"));
  return {int64_t{1} << c.integer("bits"), 1};
}

/// The weights are columns of blocks of packed codes, each block with a scale and a zero point.
Results import_matmul_n_bits(const Call& c) {
  const int64_t bits = c.integer("bits", 4);
  const int64_t block = c.integer("block_size");
  const int64_t rows = c.integer("K");
  const int64_t columns = c.integer("N");
  if ((bits != 2 && bits != 4 && bits != 8) || block < 8 || block > kMaxSize || rows < 0 || rows > kMaxSize)
    fail("cannot have {} weights of {} bits in blocks of {}", rows, bits, block);
  c.require_default("weight_prepacked");
  const Value groups = c.optional(4) ? ravel(c.g, c[4]) : Value();
  if (groups) require_integer(groups);
  if (groups) c.g.require(groups.shape()[0] >= rows, "g_idx must have an entry for each of {} rows", {Expr(rows)});
  const int64_t blocks = ceil_divide(rows, block);
  const auto rows_of = [&](const Value& x, int64_t length) { return reshape(c.g, x, {columns, length}); };
  const auto code = [&](const Value& bytes, const Expr& column, const Expr& i) {
    return cast(DType::F32, code_at(bytes, bits, Exprs{column, i}));
  };
  require_integer(c[1]);
  const Value codes = rows_of(c[1], blocks * block * bits / 8);
  const Value scales = rows_of(c[2], blocks);
  const bool has_packed_zeros = c.optional(3) && c[3].dtype() == DType::U8;
  const Value zeros =
      c.optional(3) ? rows_of(c[3], has_packed_zeros ? ceil_divide(blocks * bits, 8) : blocks) : Value();
  const Value weights = c.g.compute("unpack_weights", {rows, columns}, [&](Indices i) {
    Expr own = groups ? cast(DType::I64, groups({i[0]})) : i[0] / block;
    if (groups) own = c.g.checked((own >= 0) & (own < blocks), own, "g_idx names block {} of {}", {own, Expr(blocks)});
    const Expr zero = has_packed_zeros ? code(zeros, i[1], own)
                                       : cast(DType::F32, zeros ? zeros({i[1], own}) : Expr(1 << (bits - 1)));
    return cast(c[0].dtype(), (code(codes, i[1], i[0]) - zero) * cast(DType::F32, scales({i[1], own})));
  });
  // The levels below ask for 16-bit floats, which would be no faster.
  const Precision precision = c.integer("accuracy_level", 0) == 4 ? Precision::Int8 : Precision::Float32;
  return gemm(c.g, c[0], weights, c.optional(5), 1, 1, precision);
}

/// The first `count` codes along the last axis of such bytes.
Value unpack_rows(GraphBuilder& g, const Value& bytes, int64_t bits, const Expr& count) {
  require_rank_at_least(bytes, 1);
  if (bytes.dtype() != DType::U8) fail("packed codes must be uint8, not {}", str(bytes.dtype()));
  const int last = bytes.rank() - 1;
  require_shape(g, bytes, replaced(bytes.shape(), last, ceil_div(count * bits, 8)));
  return g.compute("unpack", replaced(bytes.shape(), last, count), [&](Indices i) { return code_at(bytes, bits, i); });
}

Results import_gather_block_quantized(const Call& c) {
  Value codes = c[0];
  require_rank_at_least(codes, 1);
  require_rank(c[2], codes.rank());
  Quantization q{c[2], c.optional(3), c.integer("quantize_axis", 1), c.integer("block_size", 128)};
  if (q.block == 0) q.block = kMaxSize;
  const int64_t bits = c.integer("bits", 4);
  if (codes.dtype() == DType::U8) {
    if (bits != 2 && bits != 4 && bits != 8) fail("bits must be 2, 4 or 8, not {}", bits);
    codes = unpack_rows(c.g, codes, bits, codes.shape().back() * (8 / bits));
    q.zero = q.zero ? unpack_rows(c.g, q.zero, bits, c[2].shape().back())
                    : full(c.g, c[2].shape(), number(DType::I32, 1 << (bits - 1)));
  }
  return take(c.g, dequantize(c.g, codes, q, c[2].dtype()), c[1], c.integer("gather_axis", 0));
}

/// The weights of bitsandbytes: each code picks one of 16 levels, and the first of a byte is in its high bits.
Results import_matmul_bnb4(const Call& c) {
  constexpr double kFloat4[] = {0, 1 / 192.0, 2 / 3.0, 1, 1 / 3.0, 1 / 2.0, 1 / 6.0, 1 / 4.0};
  constexpr double kNormalFloat4[] = {
      -1,         -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
      0.07958030, 0.16093020,  0.24611230,  0.33791524,  0.44070983,  0.56261700,  0.72295684,  1};
  c.has("training_mode");
  const int64_t type = c.integer("quant_type");
  const int64_t block = c.integer("block_size");
  if (type != 0 && type != 1) fail("quant_type must be 0 or 1, not {}", type);
  if (block < 1 || block > kMaxSize) fail("the block size cannot be {}", block);
  Exprs levels;
  for (int i = 0; i < 16; ++i)
    levels.push_back(number(DType::F32, type == 1 ? kNormalFloat4[i] : i < 8 ? kFloat4[i] : -kFloat4[i - 8]));
  const Value table = c.g.from_elements(levels, DType::F32, {16});
  const Exprs shape = to_exprs({c.integer("N"), c.integer("K")});
  const int64_t count = element_count(*as_ints(shape));
  require_integer(c[1]);
  const Value bytes = reshape(c.g, c[1], {ceil_divide(count, 2)});
  const Value scales = reshape(c.g, c[2], {ceil_divide(count, block)});
  const Value weights = c.g.compute("unpack_weights", shape, [&](Indices i) {
    const Expr position = linearize(i, shape);
    const Expr code = (cast(DType::I64, bytes({position / 2})) >> (4 - position % 2 * 4)) & 15;
    return cast(c[0].dtype(), table({code}) * cast(DType::F32, scales({position / block})));
  });
  return matmul(c.g, c[0], c.flag("transB", true) ? transpose(c.g, weights, {1, 0}) : weights);
}

constexpr Importer kImporters[] = {
    {"DequantizePacked",
     [](const Call& c) -> Results {
       return dequantize_blocks(c.g, c[0], c.text("format"), to_exprs(c.integers("shape")),
                                c.dtype("output_dtype", DType::F32));
     }},
    {"Pack",
     [](const Call& c) -> Results {
       return pack(c.g, c[0], c.integer("axis", -1), packing_of(c), c.dtype("output_type", DType::U8));
     }},
    {"Unpack",
     [](const Call& c) -> Results { return unpack(c.g, c[0], c.integer("axis", -1), packing_of(c), c.size(1)); }},
    {"com.microsoft.GatherBlockQuantized", import_gather_block_quantized},
    {"com.microsoft.MatMulBnb4", import_matmul_bnb4},
    {"com.microsoft.MatMulNBits", import_matmul_n_bits},
};

}  // namespace

std::span<const Importer> packed_importers() { return kImporters; }

}  // namespace treadle::onnx
