#pragma once

// A compiled model as bytes: the contents of a .tdl file. docs/format.md describes the layout.

#include "runtime/format/signature.h"
#include "support/bytes.h"
#include "support/sources.h"

namespace treadle {

/// A file, and the parts of one of the builds in it. `code` and `weights` point into `bytes`.
struct Image {
  Bytes bytes;
  Signature signature;
  Bytes code;  ///< A shared object.
  Bytes weights;
  Sources sources;  ///< Not among the bytes: the files that this process compiled or loaded it from.
};

/// Lays out an image with one build, whose weights are zero. Fill them in, then call `seal`.
Image create_image(const Signature& signature, std::string_view code, int64_t weight_bytes);
void seal(const Image& image);

/// Whether the bytes start like an image.
bool is_image(std::string_view bytes);

/// Whether `path` leads to a plain file that does.
bool is_image_file(const std::string& path);

/// Writes a .tdl file. It replaces no source, nor any other file that is plainly not a compiled model.
void save_image(const Image& image, const std::string& path);

enum class Checks : uint8_t { All, AllButWeights };

/// Checks the version, sizes and checksums, and takes the first build that this CPU can run, or else the first.
Image open_image(const Bytes& bytes, Checks checks = Checks::All);

}  // namespace treadle
