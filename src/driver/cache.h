#pragma once

#include <filesystem>
#include <optional>

#include "runtime/format/image.h"
#include "target/target.h"

namespace treadle {

/// The part of every key that says what made the entry.
std::string compiler_identity(const Target& target);

/// A folder of compiled models and kernels, which one user's processes may share. Only that user can read its entries.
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

  /// The same for the object code of one kernel. These have a folder and a share of the capacity to themselves.
  std::optional<std::string> find_object(const std::string& key) const;
  void store_object(const std::string& key, std::string_view object) const;

 private:
  Cache objects() const;
  /// These throw if there is no entry that can be trusted, and if none can be written.
  std::shared_ptr<const FileReader> open_entry(const std::filesystem::path& entry) const;
  void write(const std::filesystem::path& entry, const std::vector<std::string_view>& parts) const;
  /// Takes this user's entries away from everyone else. The folder itself may have other uses, so it stays as it is.
  void make_private() const;
  void trim(int64_t room) const;

  std::filesystem::path folder_;
  int64_t capacity_;
};

}  // namespace treadle
