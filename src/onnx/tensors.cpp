// From the tensors of a file to those of the compiler.

#include <algorithm>

#include "onnx/reader.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

/// Codes of under 8 bits follow each other from the lowest bit of the first byte.
Tensor unpack_codes(const TensorProto& proto, DType dtype, int64_t count) {
  const int bits = bits_of(dtype);
  const int64_t stored = proto.raw ? proto.raw->size() : std::ssize(proto.integers);
  const int step = bits == 6 && !proto.raw ? 8 : bits;
  if (stored != ceil_divide(count * step, 8))
    fail("{} {} needs {} bytes, but {} are stored", str(dtype), str(proto.shape), ceil_divide(count * step, 8), stored);
  const auto byte = [&](int64_t i) {
    return i >= stored ? 0 : static_cast<uint8_t>(proto.raw ? proto.raw->data()[i] : proto.integers[i]);
  };
  Tensor tensor = Tensor::allocate(dtype, proto.shape);
  for (int64_t i = 0, at = 0; i < count; ++i, at += step)
    tensor.bytes.data()[i] =
        static_cast<char>(((byte(at / 8) | (byte((at / 8) + 1) << 8)) >> (at % 8)) & ((1 << bits) - 1));
  return tensor;
}

}  // namespace

DType dtype_of(int64_t type) {
  static const std::map<int64_t, DType> kTypes = {
      {1, DType::F32},     {2, DType::U8},          {3, DType::I8},    {4, DType::U16},       {5, DType::I16},
      {6, DType::I32},     {7, DType::I64},         {9, DType::Bool},  {10, DType::F16},      {11, DType::F64},
      {12, DType::U32},    {13, DType::U64},        {16, DType::BF16}, {17, DType::F8E4M3FN}, {18, DType::F8E4M3FNUZ},
      {19, DType::F8E5M2}, {20, DType::F8E5M2FNUZ}, {21, DType::U4},   {22, DType::I4},       {23, DType::F4E2M1},
      {24, DType::F8E8M0}, {25, DType::U2},         {26, DType::I2},   {27, DType::F6E2M3},   {28, DType::F6E3M2}};
  if (const auto found = kTypes.find(type); found != kTypes.end()) return found->second;
  const char* name = type == 8 ? "string" : type == 14 || type == 15 ? "complex" : nullptr;
  fail("the element type {} is not supported", name ? name : "with ONNX number " + std::to_string(type));
}

Tensor to_tensor(const TensorProto& proto) {
  return at_place("tensor " + quote(proto.name), [&] {
    if (!proto.read_error.empty()) throw Error(proto.read_error);
    const DType dtype = dtype_of(proto.type);
    const int64_t count = element_count(proto.shape);
    if (bits_of(dtype) < 8) return unpack_codes(proto, dtype, count);
    if (proto.raw) {
      if (proto.raw->size() == count * size_of(dtype)) return Tensor{dtype, proto.shape, *proto.raw};
      fail("{} {} needs {} bytes, but {} are stored", str(dtype), str(proto.shape), count * size_of(dtype),
           proto.raw->size());
    }
    const bool from_reals = is_float(dtype) && !is_half(dtype);
    const int64_t stored = from_reals ? std::ssize(proto.reals) : std::ssize(proto.integers);
    if (stored != count) fail("the shape {} needs {} elements, but {} are stored", str(proto.shape), count, stored);
    // 16-bit floats are stored as their bits.
    Tensor tensor = Tensor::allocate(is_half(dtype) ? DType::U16 : dtype, proto.shape);
    for (int64_t i = 0; i < count; ++i)
      tensor.set(i, from_reals ? Scalar{.f = proto.reals[i]} : Scalar{.i = proto.integers[i]});
    tensor.dtype = dtype;
    return tensor;
  });
}

Tensor to_tensor(const SparseTensorProto& proto) {
  const Tensor values = to_tensor(proto.values);
  return at_place("sparse tensor " + quote(proto.values.name), [&] {
    if (element_count(proto.shape) * size_of(values.dtype) > kMaxExpandedBytes)
      fail("with its zeros, the shape {} takes more than {} bytes, which is the limit", str(proto.shape),
           kMaxExpandedBytes);
    Tensor dense = Tensor::allocate(values.dtype, proto.shape);
    std::fill_n(dense.bytes.data(), dense.bytes.size(), 0);
    if (values.count() == 0) return dense;
    const Tensor indices = to_tensor(proto.indices);
    const std::vector<int64_t> sizes = indices.shape.size() == 2 ? proto.shape : std::vector{dense.count()};
    if (!is_integer(indices.dtype) || indices.count() != values.count() * std::ssize(sizes))
      fail("{} values cannot have {} indices of shape {}", values.count(), str(indices.dtype), str(indices.shape));
    for (int64_t i = 0, next = 0; i < values.count(); ++i) {
      int64_t position = 0;
      for (int64_t size : sizes) {
        const int64_t index = indices.get(next++).i;
        if (index < 0 || index >= size)
          fail("value {} has the index {}, which is out of range for {}", i, index, str(proto.shape));
        position = (position * size) + index;
      }
      const Scalar held = dense.get(position);
      dense.set(position,
                {static_cast<int64_t>(static_cast<uint64_t>(held.i) + values.get(i).i), held.f + values.get(i).f});
    }
    return dense;
  });
}

}  // namespace treadle::onnx
