#include "driver/cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>

#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultMegabytes = 4096;

/// The folder may hold the user's own files too.
bool is_entry(const fs::path& path) {
  const std::string stem = path.stem();
  return path.extension() == ".tdl" && stem.size() == 32 &&
         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_draft(const fs::path& path) { return path.native().ends_with(kDraftSuffix); }

/// An entry holds native code, so it counts only if no one else can have written it.
bool is_trusted(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode) &&
         (status.st_uid == geteuid() || status.st_uid == 0) && !(status.st_mode & (S_IWGRP | S_IWOTH));
}

}  // namespace

Cache Cache::from_environment() {
  fs::path folder = environment("TREADLE_CACHE_DIR");
  if (const fs::path base = environment("XDG_CACHE_HOME"); folder.empty() && !base.empty()) folder = base / "treadle";
  if (const fs::path home = environment("HOME"); folder.empty() && !home.empty()) folder = home / ".cache" / "treadle";
  int64_t megabytes = kDefaultMegabytes;
  if (const std::string text = environment("TREADLE_CACHE_MB"); !text.empty()) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), megabytes);
    if (error != std::errc() || end != text.data() + text.size() || megabytes < 0)
      fail("TREADLE_CACHE_MB must be a whole number of megabytes, not {}", quote(text));
  }
  return {folder, std::min(megabytes, kMaxSize >> 20) << 20};
}

std::optional<Image> Cache::find(const std::string& key) const {
  if (!is_enabled()) return std::nullopt;
  try {
    make_private();
    const Descriptor file(open(path_of(key).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    if (!is_trusted(file.get())) return std::nullopt;
    Image image = open_image(read_file(path_of(key), file.get()));
    std::error_code ignored;
    fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);
    return image;
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

void Cache::store(const std::string& key, const Image& image) const {
  if (!is_enabled() || image.bytes.size() > capacity_) return;
  try {
    if (fs::create_directories(folder_)) fs::permissions(folder_, fs::perms::owner_all);
    // What is there is damaged or not trusted. A write would keep its permissions, or follow it if it is a link.
    fs::remove(path_of(key));
    // An entry that a crash leaves damaged fails its checksum, so there is no need to wait for the disk.
    write_file(path_of(key), {image.bytes.view()}, Durability::Cached, S_IRUSR | S_IWUSR);
    trim();
  } catch (const std::runtime_error&) {
    return;
  }
}

void Cache::make_private() const {
  constexpr fs::perms kShared = fs::perms::group_all | fs::perms::others_all;
  std::error_code error;
  if ((fs::status(folder_, error).permissions() & kShared) == fs::perms::none) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, error)) {
    if (!is_entry(entry.path()) && !is_draft(entry.path())) continue;
    const Descriptor file(open(entry.path().c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    struct stat status{};
    if (fstat(file.get(), &status) != 0 || status.st_uid != geteuid() || !(status.st_mode & (S_IRWXG | S_IRWXO)))
      continue;
    // One that others could write may hold anything by now.
    if (status.st_mode & (S_IWGRP | S_IWOTH)) fs::remove(entry.path(), error);
    fchmod(file.get(), status.st_mode & S_IRWXU);
  }
}

void Cache::trim() const {
  // Other processes add and remove files meanwhile, so any of them may be gone.
  std::error_code error;
  std::vector<std::pair<fs::file_time_type, fs::path>> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const fs::file_time_type time = entry.last_write_time(error);
    if (error) continue;
    if (is_entry(entry.path())) entries.emplace_back(time, entry.path());
    const bool is_old = fs::file_time_type::clock::now() - time > std::chrono::hours(1);
    if (is_old && is_draft(entry.path())) fs::remove(entry.path(), error);
  }
  std::ranges::sort(entries, std::greater());
  int64_t total = 0;
  for (const auto& [time, path] : entries) {
    const auto size = static_cast<int64_t>(fs::file_size(path, error));
    if (!error) total += size;
    if (total > capacity_) fs::remove(path, error);
  }
}

}  // namespace treadle
