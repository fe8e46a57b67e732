#include "ops/packing.h"

#include <algorithm>
#include <bit>

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

Expr wide(const Expr& e) { return cast(DType::U64, e); }

/// The powers of the radix, and the bits that a group takes.
std::pair<Value, int64_t> digits_of(GraphBuilder& g, const Packing& p) {
  if (p.radix < 2 || p.radix > 256 || p.group < 1) fail("cannot pack groups of {} codes of radix {}", p.group, p.radix);
  Exprs powers;
  uint64_t power = 1;
  for (int64_t i = 0; i < p.group; ++i, power *= p.radix) {
    if (power > (uint64_t{1} << 63) / p.radix) fail("{} codes of radix {} do not fit 63 bits", p.group, p.radix);
    powers.push_back(wide(power));
  }
  return {g.from_elements(powers, DType::U64, {p.group}), std::bit_width(power - 1)};
}

/// Cuts one stream of bits, which `x` holds in fields of `from` bits along an axis, into `count` fields of `to` bits.
Value recut(GraphBuilder& g, const Value& x, int axis, int64_t from, int64_t to, const Expr& count) {
  const auto piece = [&](Indices i, const Expr& k) {
    const Expr source = i[axis] * to / from + k;
    const Expr shift = source * from - i[axis] * to;
    const Expr bits = wide(x(replaced(i, axis, source)));
    return if_else((source < x.shape()[axis]) & (shift < to),
                   select(shift < 0, bits >> wide(-shift), bits << wide(shift)), wide(0));
  };
  return g.compute("recut", replaced(x.shape(), axis, count), [&](Indices i) {
    Expr field = wide(0);
    for (int64_t k = 0; k < (from % to == 0 ? 1 : ceil_divide(to, from) + 1); ++k) field = field | piece(i, k);
    return field & wide((uint64_t{1} << to) - 1);
  });
}

void require_words(DType dtype) {
  if (dtype != DType::U8 && dtype != DType::U32) fail("the words must be uint8 or uint32, not {}", str(dtype));
}

}  // namespace

Value pack(GraphBuilder& g, const Value& codes, int64_t axis, const Packing& packing, DType word) {
  require_integer(codes);
  require_words(word);
  const int along = normalize_axis(axis, codes.rank());
  const auto [powers, width] = digits_of(g, packing);
  const Expr& length = codes.shape()[along];
  const Expr count = ceil_div(length, packing.group);
  const Value groups =
      g.reduce("digits", replaced(codes.shape(), along, count), Op::Add, {packing.group}, [&](Indices i, Indices k) {
        const Expr at = i[along] * packing.group + k[0];
        return if_else(at < length, wide(codes(replaced(i, along, at))) * powers(k), wide(0));
      });
  return astype(g, recut(g, groups, along, width, bits_of(word), ceil_div(count * width, bits_of(word))), word);
}

Value unpack(GraphBuilder& g, const Value& words, int64_t axis, const Packing& packing, const Expr& count) {
  require_words(words.dtype());
  const int along = normalize_axis(axis, words.rank());
  const auto [powers, width] = digits_of(g, packing);
  const Expr group_count = ceil_div(count, packing.group);
  require_shape(g, words, replaced(words.shape(), along, ceil_div(group_count * width, bits_of(words.dtype()))));
  const Value groups = recut(g, words, along, bits_of(words.dtype()), width, group_count);
  return g.compute("unpack", replaced(words.shape(), along, count), [&](Indices i) {
    return cast(DType::U8, groups(replaced(i, along, i[along] / packing.group)) / powers({i[along] % packing.group}) %
                               packing.radix);
  });
}

Expr code_at(const Value& bytes, int64_t bits, Indices i) {
  const int last = bytes.rank() - 1;
  const Expr byte = cast(DType::I32, bytes(replaced(i, last, i[last] * bits / 8)));
  return (byte >> cast(DType::I32, i[last] * bits % 8)) & ((1 << bits) - 1);
}

Value dequantize_blocks(GraphBuilder& g, const Value& bytes, std::string_view format, const Exprs& shape, DType dtype) {
  constexpr std::string_view kFormats[] = {"gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1", "gguf:q8_0"};
  if (std::ranges::count(kFormats, format) == 0)
    fail("the format {} is not supported; the formats are {}", quote(format), join(kFormats));
  if (bytes.dtype() != DType::U8) fail("the blocks must be uint8, not {}", str(bytes.dtype()));
  // A block has a scale, maybe a least value, maybe the fifth bits, and then the codes.
  const int bits = format[6] - '0';
  const bool has_least = format.back() == '1';
  const int fifths = has_least ? 4 : 2;
  const int codes = fifths + (bits == 5 ? 4 : 0);
  const int size = codes + (bits == 8 ? 32 : 16);
  g.require(!shape.empty() ? eq(shape.back() % 32, 0) : false, "the last dimension of {} must be a multiple of 32",
            {shape});
  const Expr blocks = product(shape) / 32;
  require_shape(g, bytes, {blocks * size});
  const Value values = g.compute("dequantize_blocks", {blocks, 32}, [&](Indices i) {
    const auto byte = [&](const Expr& offset) { return cast(DType::I32, bytes({i[0] * size + offset})); };
    const auto half = [&](int offset) {
      return cast(DType::F32, bitcast(DType::F16, cast(DType::U16, byte(offset) | (byte(offset + 1) << 8))));
    };
    if (bits == 8) return cast(dtype, cast(DType::F32, cast(DType::I8, byte(codes + i[1]))) * half(0));
    Expr code = (byte(codes + i[1] % 16) >> cast(DType::I32, i[1] / 16 * 4)) & 15;
    if (bits == 5) code = code | (((byte(fifths + i[1] / 8) >> cast(DType::I32, i[1] % 8)) & 1) << 4);
    return cast(dtype, has_least ? cast(DType::F32, code) * half(0) + half(2)
                                 : cast(DType::F32, code - (1 << (bits - 1))) * half(0));
  });
  return reshape(g, values, shape);
}

}  // namespace treadle::ops
