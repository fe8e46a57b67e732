#pragma once

// What keeps a write from destroying the user's files, or from exposing what is in them.

#include <cstdint>
#include <string>
#include <vector>

namespace treadle {

/// The files that something is made from.
class Sources {
 public:
  /// `role` completes "this is ...", as "the model itself" does. Anything but a plain file is ignored.
  void add(const std::string& path, std::string role);
  void add(const Sources& others);

  /// Raises an `Error` if `path` leads to one of them, by any name or link.
  void require_different_from(const std::string& path) const;
  /// Raises an `Error` if one of them was written to after it was added.
  void require_unchanged() const;
  /// For a new file that holds their contents: no one may read it who may not read all of them.
  unsigned permissions() const { return permissions_; }

 private:
  struct File {
    std::string path;
    std::string role;
    std::pair<uint64_t, uint64_t> identity;  ///< Its device and inode.
    std::pair<int64_t, int64_t> version;     ///< Its size, and when it was last written.
  };

  std::vector<File> files_;
  unsigned permissions_ = 0666;
};

/// Whether `path` leads to a plain file that starts with these bytes.
bool file_starts_with(const std::string& path, std::string_view start);

/// For a save of `kind` ("a compiled model"), whose files have this extension. It raises an `Error` if `path` leads to
/// a file that holds something, and has another extension.
void require_replaceable(const std::string& path, std::string_view kind, std::string_view extension);

}  // namespace treadle
