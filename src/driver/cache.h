#pragma once

#include <filesystem>
#include <optional>

#include "runtime/image.h"

namespace treadle {

/// A folder of compiled models, which processes may share. Nothing that goes wrong with it costs more than time.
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
  void trim() const;

  std::filesystem::path folder_;
  int64_t capacity_;
};

}  // namespace treadle
