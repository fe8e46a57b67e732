#include "support/sources.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <optional>

#include "support/error.h"
#include "support/file.h"

namespace treadle {
namespace {

std::optional<struct stat> plain_file_at(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) ? std::optional(status) : std::nullopt;
}

std::pair<uint64_t, uint64_t> identity_of(const struct stat& file) { return {file.st_dev, file.st_ino}; }

std::pair<int64_t, int64_t> version_of(const struct stat& file) {
  return {file.st_size, (file.st_mtim.tv_sec * 1'000'000'000) + file.st_mtim.tv_nsec};
}

}  // namespace

void Sources::add(const std::string& path, std::string role) {
  const auto file = plain_file_at(path);
  if (!file) return;
  files_.push_back({real_path(path), std::move(role), identity_of(*file), version_of(*file)});
  if (file->st_mode & S_IROTH) return;
  // A new file belongs to this process's group.
  permissions_ &= (file->st_mode & S_IRGRP) && file->st_gid == getegid() ? 0660 : 0600;
}

void Sources::add(const Sources& others) {
  files_.insert(files_.end(), others.files_.begin(), others.files_.end());
  permissions_ &= others.permissions_;
}

void Sources::require_different_from(const std::string& path) const {
  const auto target = plain_file_at(path);
  if (!target) return;
  for (const File& file : files_) {
    // A file may have been renamed since. But the inode of one that was deleted may now be another file's.
    const bool is_same = file.identity == identity_of(*target) && file.version == version_of(*target);
    const auto now = plain_file_at(file.path);
    if (is_same || (now && identity_of(*now) == identity_of(*target)))
      fail("{}: this is {}; choose another output", path, file.role);
  }
}

void Sources::require_unchanged() const {
  for (const File& file : files_) {
    const auto now = plain_file_at(file.path);
    if (now && identity_of(*now) == file.identity && version_of(*now) != file.version)
      fail("{}: the file changed while it was being read; try again once it is complete", file.path);
  }
}

bool file_starts_with(const std::string& path, std::string_view start) {
  if (!plain_file_at(path)) return false;
  std::string found(start.size(), '\0');
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return read(file.get(), found.data(), found.size()) == std::ssize(found) && found == start;
}

void require_replaceable(const std::string& path, std::string_view kind, std::string_view extension) {
  const auto file = plain_file_at(path);
  if (file && file->st_size > 0 && !real_path(path).ends_with(extension))
    fail("{}: this file is not {}, so it is not replaced; choose another output, or delete it first", path, kind);
}

}  // namespace treadle
