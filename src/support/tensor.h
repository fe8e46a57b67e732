#pragma once

#include <span>
#include <vector>

#include "support/bytes.h"
#include "support/device.h"
#include "support/dtype.h"

namespace treadle {

/// The product of `shape`. A negative dimension or a product over `kMaxSize` is an `Error`.
int64_t element_count(std::span<const int64_t> shape);

/// A dense row-major array. Copies share their elements, which need not be aligned.
struct Tensor {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  Bytes bytes;
  Device device;  ///< Only a model's results can be on a GPU. Their data is then as in a `TensorView`.

  static Tensor allocate(DType dtype, std::vector<int64_t> shape);

  int64_t count() const { return bytes.size() / size_of(dtype); }
  Scalar get(int64_t index) const { return read_scalar(dtype, bytes.data(), index); }
  void set(int64_t index, Scalar value) const { write_scalar(dtype, bytes.data(), index, value); }
};

/// Someone else's array. Strides count elements; none means row-major.
struct TensorView {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  void* data = nullptr;
  Device device;
  int64_t byte_offset = 0;  ///< Only with OpenCL, for which `data` is a `cl_mem`.

  static TensorView of(const Tensor& tensor) {
    return {tensor.dtype, tensor.shape, {}, tensor.bytes.data(), tensor.device};
  }

  int64_t bytes() const { return element_count(shape) * size_of(dtype); }
  /// Whether generated code can use the elements where they are: row-major, and aligned to their size.
  bool is_plain() const;
};

Tensor copy_to_tensor(const TensorView& source);
void copy_to_view(const Tensor& source, const TensorView& destination);

}  // namespace treadle
