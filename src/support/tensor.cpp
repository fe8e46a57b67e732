#include "support/tensor.h"

#include <algorithm>
#include <cstring>

#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

bool is_row_major(const TensorView& view) {
  int64_t expected = 1;
  for (size_t axis = view.strides.size(); axis-- > 0;) {
    if (view.shape[axis] != 1 && view.strides[axis] != expected) return false;
    expected *= view.shape[axis];
  }
  return true;
}

template <int Size>
void copy_axis(const TensorView& view, size_t axis, char* strided, char*& dense, bool to_view) {
  const int64_t step = view.strides[axis] * Size;
  for (int64_t i = 0; i < view.shape[axis]; ++i, strided += step) {
    if (axis + 1 < view.shape.size()) {
      copy_axis<Size>(view, axis + 1, strided, dense, to_view);
    } else {
      std::memcpy(to_view ? strided : dense, to_view ? dense : strided, Size);
      dense += Size;
    }
  }
}

void copy(const TensorView& view, const Tensor& tensor, bool to_view) {
  char* strided = static_cast<char*>(view.data);
  char* dense = tensor.bytes.data();
  if (tensor.count() == 0) return;
  if (is_row_major(view)) {
    std::memcpy(to_view ? strided : dense, to_view ? dense : strided, tensor.bytes.size());
    return;
  }
  switch (size_of(view.dtype)) {
    case 1: copy_axis<1>(view, 0, strided, dense, to_view); break;
    case 2: copy_axis<2>(view, 0, strided, dense, to_view); break;
    case 4: copy_axis<4>(view, 0, strided, dense, to_view); break;
    default: copy_axis<8>(view, 0, strided, dense, to_view); break;
  }
}

}  // namespace

int64_t element_count(std::span<const int64_t> shape) {
  check_rank(shape.size());
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0) fail("shape {} has a negative dimension", str(shape));
    if (size > kMaxSize / count) fail("shape {} is too large", str(shape));
    count *= std::max<int64_t>(size, 1);
  }
  return std::ranges::find(shape, 0) == shape.end() ? count : 0;
}

Tensor Tensor::allocate(DType dtype, std::vector<int64_t> shape) {
  Bytes bytes = Bytes::allocate(element_count(shape) * size_of(dtype));
  return {dtype, std::move(shape), std::move(bytes)};
}

bool TensorView::is_plain() const {
  return is_row_major(*this) && (reinterpret_cast<uintptr_t>(data) + byte_offset) % size_of(dtype) == 0;
}

Tensor copy_to_tensor(const TensorView& source) {
  Tensor tensor = Tensor::allocate(source.dtype, source.shape);
  copy(source, tensor, false);
  return tensor;
}

void copy_to_view(const Tensor& source, const TensorView& destination) { copy(destination, source, true); }

}  // namespace treadle
