#pragma once

#include <filesystem>
#include <optional>

#include "runtime/format/image.h"

namespace treadle {

/// A folder of compiled models, which one user's processes may share. Only that user can read its entries.
/// Nothing that goes wrong with it costs more than time.
class Cache {
 public:
  /// The least recently used entries go when the folder holds more than `capacity` bytes of them.
  Cache(std::filesystem::path folder, int64_t capacity) : folder_(std::move(folder)), capacity_(capacity) {}

  /// As TREADLE_CACHE_DIR and TREADLE_CACHE_MB say.
  static Cache from_environment();

  bool is_enabled() const { return !folder_.empty() && capacity_ > 0; }
  /// A key is what `digest` returns.
  std::optional<Image> find(const std::string& key) const;
  void store(const std::string& key, const Image& image) const;

 private:
  std::filesystem::path path_of(const std::string& key) const { return folder_ / (key + ".tdl"); }
  /// Takes this user's entries away from everyone else. The folder itself may have other uses, so it stays as it is.
  void make_private() const;
  void trim() const;

  std::filesystem::path folder_;
  int64_t capacity_;
};

}  // namespace treadle
