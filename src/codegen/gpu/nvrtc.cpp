#include <glob.h>

#include "codegen/gpu/gpu.h"
#include "support/dynamic_library.h"
#include "support/file.h"
#include "support/fork_guard.h"
#include "support/text.h"

namespace treadle {
namespace {

/// The last path that fits a pattern, or none.
std::string find_path(const std::string& home, const char* pattern) {
  std::string escaped;
  for (const char c : home)
    escaped += std::string(std::string_view("\\*?[]{},").find(c) != std::string_view::npos, '\\') + c;
  glob_t found{};
  const bool any = glob((escaped + pattern).c_str(), GLOB_BRACE, nullptr, &found) == 0;
  std::string path = any ? found.gl_pathv[found.gl_pathc - 1] : "";
  globfree(&found);
  return path;
}

}  // namespace

/// As in nvrtc.h.
struct Nvrtc::Api {
  using Program = void*;
  int (*version)(int*, int*);
  const char* (*error_string)(int);
  int (*create)(Program*, const char*, const char*, int, const char* const*, const char* const*);
  int (*destroy)(Program*);
  int (*compile)(Program, int, const char* const*);
  struct Text {
    int (*size)(Program, size_t*);
    int (*get)(Program, char*);
  } log, cubin, ptx;

  void check(int result) const {
    if (result != 0) fail("NVRTC failed: {}", error_string(result));
  }

  std::string read(const Text& text, Program program) const {
    size_t size = 0;
    check(text.size(program, &size));
    std::string bytes(size, '\0');
    check(text.get(program, bytes.data()));
    return bytes;
  }
};

Nvrtc::Nvrtc(const std::vector<std::string>& homes) {
  std::vector<std::string> tried = homes;
  tried.emplace_back("/usr/local/cuda");
  for (const char* name : {"CUDA_PATH", "CUDA_HOME"}) {
    if (!environment(name).empty()) tried = {environment(name)};
  }
  for (const std::string& home : tried) {
    const std::string path = find_path(home, "/{lib,lib64}/libnvrtc.so.1[2-9]");
    if (path.empty()) continue;
    // NVRTC asks for its other half by name, and so finds it only if it is loaded or on the search path.
    if (const std::string builtins = find_path(home, "/{lib,lib64}/libnvrtc-builtins.so.*"); !builtins.empty())
      dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) fail("cannot load NVRTC: {}", dlerror());
    const auto api = std::make_shared<Api>();
    const auto find = [&](const std::string& name, auto*& function) {
      find_function(library, "NVRTC", name.c_str(), function);
    };
    find("nvrtcVersion", api->version);
    find("nvrtcGetErrorString", api->error_string);
    find("nvrtcCreateProgram", api->create);
    find("nvrtcDestroyProgram", api->destroy);
    find("nvrtcCompileProgram", api->compile);
    for (const auto& [name, text] : {std::pair("ProgramLog", &api->log), {"CUBIN", &api->cubin}, {"PTX", &api->ptx}}) {
      find(fmt::format("nvrtcGet{}Size", name), text->size);
      find(fmt::format("nvrtcGet{}", name), text->get);
    }
    api_ = api;
    home_ = home;
    return;
  }
  fail(
      "compiling for CUDA needs NVRTC 12 or later, which is not in {}; install treadle[cuda], or set CUDA_HOME to a "
      "toolkit",
      join(tried));
}

std::string Nvrtc::version() const {
  int major = 0;
  int minor = 0;
  api_->check(api_->version(&major, &minor));
  return fmt::format("{}.{}", major, minor);
}

Nvrtc::Output Nvrtc::compile(const std::string& source, int architecture) const {
  // Only the IR decides what is fused into an FMA.
  const std::string options[] = {fmt::format("--gpu-architecture=sm_{}", architecture),
                                 "--std=c++17",
                                 "--fmad=false",
                                 "-w",
                                 "--include-path=" + home_ + "/include/cccl",
                                 "--include-path=" + home_ + "/include"};
  std::vector<const char*> words;
  for (const std::string& option : options) words.push_back(option.c_str());
  const ForkGuard guard;
  Api::Program program = nullptr;
  api_->check(api_->create(&program, source.c_str(), "treadle.cu", 0, nullptr, nullptr));
  const std::shared_ptr<void> owner(program, [this](Api::Program own) { api_->destroy(&own); });
  if (api_->compile(program, static_cast<int>(words.size()), words.data()) != 0) {
    const std::string log = api_->read(api_->log, program);
    fail("NVRTC {} in {} cannot compile for sm_{}: {}", version(), home_, architecture,
         log.substr(0, std::min<size_t>(log.find('\0'), 1000)));
  }
  return {api_->read(api_->cubin, program), api_->read(api_->ptx, program)};
}

}  // namespace treadle
