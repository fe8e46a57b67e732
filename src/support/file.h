#pragma once

#include <string>
#include <vector>

#include "support/bytes.h"

namespace treadle {

/// A copy of a file's contents, which later writes to the file do not reach. Errors name the path.
Bytes read_file(const std::string& path);

/// The file's own pages, read-only: they change if it does, and vanish if it shrinks. A pipe is read instead.
Bytes map_file(const std::string& path);

/// The absolute path with every link followed. A missing file is an `Error`.
std::string real_path(const std::string& path);

/// Tells the system that the pages under `bytes` need not stay resident. Their contents are unaffected.
void release_file_pages(const Bytes& bytes);

/// Whether a write waits until the data is on the disk.
enum class Durability : uint8_t { OnDisk, Cached };

/// How the name of a file that is still being written ends.
constexpr std::string_view kDraftSuffix = ".treadle-partial";

/// Writes a whole file or, on any failure, leaves what was at `path` untouched. A link to a file stays, and so do the
/// old file's permissions. A new file gets `permissions`, less the process's umask.
void write_file(const std::string& path, const std::vector<std::string_view>& parts,
                Durability durability = Durability::OnDisk, unsigned permissions = 0666);

/// Writes all of `bytes` to a descriptor. On failure returns false, with `errno` set.
bool write_all(int descriptor, std::string_view bytes);

/// The text of the current `errno`.
std::string errno_text();

/// An environment variable; empty if it is unset.
std::string environment(const char* name);

/// Closes a file descriptor when it goes out of scope.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();
  int get() const { return number_; }

 private:
  int number_;
};

/// An open file, for reading parts of it. It stays the same file when another takes its name.
class FileReader {
 public:
  /// `flags` are for `open`, beside read-only. Errors name the path.
  explicit FileReader(std::string path, int flags = 0);

  const std::string& path() const { return path_; }
  int descriptor() const { return file_.get(); }
  /// When it was opened. Zero where it is not known, as for a pipe.
  int64_t size() const { return size_; }

  /// Returns how many bytes it read: `count`, unless the file ends first.
  int64_t read(char* to, int64_t offset, int64_t count) const;
  Bytes read_all() const;

 private:
  std::string path_;
  Descriptor file_;
  int64_t size_ = 0;
};

}  // namespace treadle
