#pragma once

// NumPy's .npy format.

#include <string>

#include "support/tensor.h"

namespace treadle::cli {

/// Takes every header version, either byte order, and C or Fortran order. Two-byte void elements, which is how NumPy
/// saves bfloat16, are read as that.
Tensor parse_npy(const Bytes& bytes);

void write_npy(const std::string& path, const Tensor& tensor);

}  // namespace treadle::cli
