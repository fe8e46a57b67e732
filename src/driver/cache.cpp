#include "driver/cache.h"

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
  if (std::error_code ignored; !is_enabled() || !fs::is_regular_file(path_of(key), ignored)) return std::nullopt;
  try {
    Image image = open_image(read_file(path_of(key)));
    std::error_code ignored;
    fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);
    return image;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void Cache::store(const std::string& key, const Image& image) const {
  if (!is_enabled() || image.bytes.size() > capacity_) return;
  try {
    fs::create_directories(folder_);
    // An entry that a crash leaves damaged fails its checksum, so there is no need to wait for the disk.
    write_file(path_of(key), {image.bytes.view()}, Durability::Cached);
    trim();
  } catch (const std::runtime_error&) {
    return;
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
    if (is_old && entry.path().native().ends_with(kDraftSuffix)) fs::remove(entry.path(), error);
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
