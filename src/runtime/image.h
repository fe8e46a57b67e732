#pragma once

// A compiled model as bytes: the contents of a .tdl file. docs/architecture.md describes the layout.

#include <map>
#include <string>
#include <vector>

#include "support/bytes.h"
#include "support/dtype.h"

namespace treadle {

struct Dimension {
  int64_t size = -1;  ///< Negative unless fixed.
  std::string name;   ///< A symbol, or for an output an expression over symbols.
};

struct TensorInfo {
  std::string name;
  DType dtype = DType::F32;
  std::vector<Dimension> shape;
  /// If not empty, this input and the next two are the data, indices and row pointers of a sparse tensor of this shape.
  std::vector<Dimension> sparse_shape;
};

struct KernelInfo {
  std::string name;
  std::vector<std::string> nodes;  ///< The nodes of the source model that it computes.
};

/// A user's function that the code calls.
struct External {
  enum class Kind : uint8_t { Anonymous, Registered, Native };
  Kind kind = Kind::Anonymous;  ///< The first two are callbacks. An anonymous one lasts only as long as the process.
  std::string name;
  std::string library;
};

struct Signature {
  std::string target;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::vector<KernelInfo> kernels;
  std::map<std::string, std::string> metadata;
  /// Inputs of the source model that have a default value, which was compiled in as a constant.
  std::vector<std::string> defaulted_inputs;
  std::vector<External> externals;
  std::vector<std::string> cpu_features;  ///< What the code needs beyond the target, by LLVM's names.
};

/// As "(batch, 3, 224, 224)".
std::string str(const std::vector<Dimension>& shape);

/// The parts of an image. `code` and `weights` point into `bytes`.
struct Image {
  Bytes bytes;
  Signature signature;
  Bytes code;  ///< A shared object.
  Bytes weights;
};

/// Lays out an image with zeroed weights. Fill them in, then call `seal`.
Image create_image(const Signature& signature, std::string_view code, int64_t weight_bytes);
void seal(const Image& image);

/// Whether the bytes start like an image.
bool is_image(std::string_view bytes);

/// Checks the version, sizes and checksums.
Image open_image(const Bytes& bytes);

}  // namespace treadle
