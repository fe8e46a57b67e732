#include "support/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <system_error>

#include "support/error.h"
#include "support/hash.h"

namespace treadle {
namespace {

constexpr int kMostLinks = 40;  // Linux's own limit.

/// Marks the memory of a mapped file, which the system can read again at any time.
struct Unmap {
  size_t size;
  void operator()(char* data) const { munmap(data, size); }
};

/// Where a chain of links ends, though no file may be there yet.
std::string after_links(std::string path) {
  std::string next(PATH_MAX, '\0');
  for (int hops = 0; hops < kMostLinks; ++hops) {
    const ssize_t size = readlink(path.c_str(), next.data(), next.size());
    if (size < 0) return path;
    path.replace(next[0] == '/' ? 0 : path.rfind('/') + 1, std::string::npos, next, 0, size);
  }
  fail("{}: cannot write the file: its links form a loop", path);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::string errno_text() { return std::generic_category().message(errno); }

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string real_path(const std::string& path) {
  const std::unique_ptr<char, void (*)(void*)> resolved(realpath(path.c_str(), nullptr), std::free);
  if (!resolved) fail("{}: cannot open the file: {}", path, errno_text());
  return resolved.get();
}

FileReader::FileReader(std::string path, int flags)
    : path_(std::move(path)), file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | flags)) {
  struct stat status{};
  if (file_.get() < 0 || fstat(file_.get(), &status) != 0) fail("{}: cannot open the file: {}", path_, errno_text());
  if (S_ISDIR(status.st_mode)) fail("{}: this is a directory, not a file", path_);
  if (S_ISREG(status.st_mode)) size_ = status.st_size;
}

int64_t FileReader::read(char* to, int64_t offset, int64_t count) const {
  int64_t done = 0;
  while (done < count) {
    // A pipe has no offsets.
    const ssize_t more = size_ > 0 ? pread(file_.get(), to + done, count - done, offset + done)
                                   : ::read(file_.get(), to + done, count - done);
    if (more == 0) break;
    if (more < 0 && errno != EINTR) fail("{}: cannot read the file: {}", path_, errno_text());
    done += std::max<ssize_t>(more, 0);
  }
  return done;
}

Bytes FileReader::read_all() const {
  if (size_ > 0) {
    const Bytes bytes = at_place(path_, [&] { return Bytes::allocate(size_); });
    return bytes.share(bytes.view().substr(0, read(bytes.data(), 0, size_)));
  }
  std::string contents;
  char block[1 << 16];
  while (const int64_t count = read(block, std::ssize(contents), sizeof block)) contents.append(block, count);
  return Bytes::copy(contents);
}

Bytes read_file(const std::string& path) { return FileReader(path).read_all(); }

Bytes map_file(const std::string& path) {
  const FileReader file(path);
  if (file.size() == 0) return file.read_all();
  void* data = mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) fail("{}: cannot map the file: {}", path, errno_text());
  return {std::shared_ptr<char>(static_cast<char*>(data), Unmap{static_cast<size_t>(file.size())}), file.size()};
}

void release_file_pages(const Bytes& bytes) {
  if (!bytes.has_deleter<Unmap>()) return;
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(bytes.data()) % getpagesize());
  madvise(bytes.data() - lead, bytes.size() + lead, MADV_DONTNEED);
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return true;
}

void write_file(const std::string& path, const std::vector<std::string_view>& parts, Durability durability,
                unsigned permissions) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  const auto write_parts = [&](const Descriptor& file) {
    return file.get() >= 0 && std::ranges::all_of(parts, [&](auto part) { return write_all(file.get(), part); });
  };
  // A device or a pipe is written to, not replaced.
  if (exists && !S_ISREG(old.st_mode)) {
    if (write_parts(Descriptor(open(path.c_str(), O_WRONLY | O_CLOEXEC)))) return;
    fail("{}: cannot write the file: {}", path, errno_text());
  }

  const std::string target = after_links(path);
  const std::string folder = target.substr(0, target.rfind('/') + 1);
  const std::string draft = fmt::format("{}.{:016x}{}", folder, random_bits(), kDraftSuffix);
  // The draft is never open to more users than the file will be. Only the umask has to be undone.
  const mode_t mode = exists ? old.st_mode & 0777 : permissions;
  const auto fill = [&](const Descriptor& file) {
    if (exists && file.get() >= 0) fchmod(file.get(), mode);
    return write_parts(file) && (durability == Durability::Cached || fsync(file.get()) == 0);
  };
  // A file with no name vanishes if the process is killed. Where the system has none, the draft has a name throughout.
  const Descriptor nameless(open((folder + ".").c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
  const std::string handle = fmt::format("/proc/self/fd/{}", nameless.get());
  const bool is_drafted = (nameless.get() < 0 || fill(nameless)) &&
                          (linkat(AT_FDCWD, handle.c_str(), AT_FDCWD, draft.c_str(), AT_SYMLINK_FOLLOW) == 0 ||
                           fill(Descriptor(open(draft.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, mode))));
  if (!is_drafted || rename(draft.c_str(), target.c_str()) != 0) {
    const std::string cause = errno_text();
    unlink(draft.c_str());
    fail("{}: cannot write the file: {}", path, cause);
  }
  if (durability == Durability::Cached) return;
  if (const Descriptor list(open((folder + ".").c_str(), O_RDONLY | O_CLOEXEC)); list.get() >= 0) fsync(list.get());
}

}  // namespace treadle
