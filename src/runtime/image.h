#pragma once

// A compiled model as bytes: the contents of a .tdl file. docs/format.md describes the layout.

#include "runtime/signature.h"
#include "support/bytes.h"

namespace treadle {

/// A file, and the parts of one of the builds in it. `code` and `weights` point into `bytes`.
struct Image {
  Bytes bytes;
  Signature signature;
  Bytes code;  ///< A shared object.
  Bytes weights;
};

/// Lays out an image with one build, whose weights are zero. Fill them in, then call `seal`.
Image create_image(const Signature& signature, std::string_view code, int64_t weight_bytes);
void seal(const Image& image);

/// Whether the bytes start like an image.
bool is_image(std::string_view bytes);

enum class Checks : uint8_t { All, AllButWeights };

/// Checks the version, sizes and checksums, and takes the first build that this CPU can run, or else the first.
Image open_image(const Bytes& bytes, Checks checks = Checks::All);

}  // namespace treadle
