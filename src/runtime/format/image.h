#pragma once

// A compiled model: the contents of a .tdl file. docs/format.md describes the layout.

#include "runtime/format/pieces.h"
#include "runtime/format/signature.h"
#include "support/sources.h"

namespace treadle {

class FileReader;

/// A model, compiled for one target.
struct Build {
  uint64_t abi_version = 0;
  Bytes signature;
  Bytes code;  ///< A shared object.
  std::vector<Piece> weights;
};

struct Image {
  std::vector<Build> builds;  ///< The best comes first.
  size_t chosen = 0;          ///< The first that this CPU can run, or else the first.
  Signature signature;        ///< Of the chosen build.
  /// Holds the weights of the other builds, if they were not read.
  std::shared_ptr<const FileReader> file;
  Sources sources;  ///< Not saved: the files that this process compiled or loaded it from.

  const Build& build() const { return builds[chosen]; }
};

/// `weights` is from `Bytes::allocate`, and is cut into pieces at these offsets, of which the first is 0.
Build create_build(const Signature& signature, std::string_view code, const Bytes& weights,
                   const std::vector<int64_t>& starts);
Image image_of(std::vector<Build> builds);

/// The target of each build that this release can read.
std::vector<std::string> targets_of(const Image& image);

/// The bytes of an image's file, in order.
class ImageBytes {
 public:
  explicit ImageBytes(const Image& image);

  std::vector<std::string_view> parts() const;
  int64_t size() const { return size_; }

 private:
  std::vector<Bytes> parts_;
  int64_t size_ = 0;
};

/// Whether the bytes start like an image.
bool is_image(std::string_view bytes);

/// Whether `path` leads to a plain file that does.
bool is_image_file(const std::string& path);

/// Writes a .tdl file, and returns its size. It replaces no source, nor any other file that is plainly not a compiled
/// model.
int64_t save_image(const Image& image, const std::string& path);

enum class Checks : uint8_t { All, AllButWeights };

/// Checks the version, the sizes, and the checksums of the code and of the chosen build's weights. The image points
/// into `bytes`.
Image open_image(const Bytes& bytes, Checks checks = Checks::All);
/// The same with a copy of the file's contents, in which the other builds' weights are left out.
Image open_image(const std::shared_ptr<const FileReader>& file, Checks checks = Checks::All);

}  // namespace treadle
