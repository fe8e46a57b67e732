#include "runtime/format/library.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "support/error.h"
#include "support/file.h"
#include "support/fork_guard.h"

namespace treadle {
namespace {

/// `dlopen` hands back the old library for a path that it has seen, and descriptor numbers are reused. So the file's
/// inode number is spelled into the path, in components that lead nowhere else.
std::string unique_path(int descriptor, uint64_t inode) {
  std::string path = "/proc/self/fd/";
  for (; inode != 0; inode /= 2) path += inode % 2 ? "./" : ".//";
  return path + std::to_string(descriptor);
}

}  // namespace

Library::Library(std::string_view shared_object) {
  const Descriptor file(memfd_create("treadle", MFD_CLOEXEC));
  struct stat status{};
  if (file.get() < 0 || !write_all(file.get(), shared_object) || fstat(file.get(), &status) != 0) {
    fail("cannot load the compiled code: {}", errno_text());
  }
  const ForkGuard guard;
  handle_ = dlopen(unique_path(file.get(), status.st_ino).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle_) fail("cannot load the compiled code: {}", dlerror());
  entry_ = reinterpret_cast<abi::Entry>(dlsym(handle_, abi::kEntryName));
  if (!entry_) {
    dlclose(handle_);
    fail("the compiled code has no entry point");
  }
}

Library::~Library() {
  const ForkGuard guard;
  dlclose(handle_);
}

}  // namespace treadle
