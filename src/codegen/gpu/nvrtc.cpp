#include "codegen/gpu/gpu.h"
#include "support/dynamic_library.h"
#include "support/fork_guard.h"
#include "support/text.h"

namespace treadle {

/// As in nvrtc.h.
struct Nvrtc::Api {
  using Program = void*;
  int (*version)(int*, int*);
  int (*count_architectures)(int*);
  int (*list_architectures)(int*);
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

Nvrtc::Nvrtc(Toolkit toolkit) : toolkit_(std::move(toolkit)) {
  // NVRTC asks for its other half by name, and so finds it only if it is loaded or on the search path.
  if (!toolkit_.builtins.empty()) dlopen(toolkit_.builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* library = dlopen(toolkit_.nvrtc.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail("cannot load NVRTC: {}", dlerror());
  const auto api = std::make_shared<Api>();
  const auto find = [&](const std::string& name, auto*& function) {
    find_function(library, "NVRTC", name.c_str(), function);
  };
  find("nvrtcVersion", api->version);
  find("nvrtcGetNumSupportedArchs", api->count_architectures);
  find("nvrtcGetSupportedArchs", api->list_architectures);
  find("nvrtcGetErrorString", api->error_string);
  find("nvrtcCreateProgram", api->create);
  find("nvrtcDestroyProgram", api->destroy);
  find("nvrtcCompileProgram", api->compile);
  for (const auto& [name, text] : {std::pair("ProgramLog", &api->log), {"CUBIN", &api->cubin}, {"PTX", &api->ptx}}) {
    find(fmt::format("nvrtcGet{}Size", name), text->size);
    find(fmt::format("nvrtcGet{}", name), text->get);
  }
  api_ = api;
}

std::string Nvrtc::name() const { return fmt::format("NVRTC {} in {}", version(), toolkit_.home); }

std::set<int> Nvrtc::architectures() const {
  int count = 0;
  api_->check(api_->count_architectures(&count));
  std::vector<int> all(count);
  api_->check(api_->list_architectures(all.data()));
  return {all.begin(), all.end()};
}

std::string Nvrtc::version() const {
  int major = 0;
  int minor = 0;
  api_->check(api_->version(&major, &minor));
  return fmt::format("{}.{}", major, minor);
}

Nvrtc::Output Nvrtc::compile(const std::string& source, int architecture) const {
  // Only the IR decides what is fused into an FMA.
  std::vector<std::string> options = {fmt::format("--gpu-architecture=sm_{}", architecture), "--std=c++17",
                                      "--fmad=false", "-w"};
  // CUB includes the runtime's headers too.
  const bool needs_cub = source.find("#include <cub/") != std::string::npos;
  const bool needs_headers = source.find("#include <") != std::string::npos;
  if ((needs_cub && toolkit_.cub.empty()) || (needs_headers && toolkit_.headers.empty())) {
    fail(
        "the model needs {}, which neither {} nor another toolkit has; install treadle[cuda], or set CUDA_HOME to a "
        "whole toolkit",
        toolkit_.headers.empty() ? "CUDA's headers" : "CUB's headers", name());
  }
  for (const std::string& folder : {toolkit_.cub, toolkit_.headers}) {
    if (!folder.empty()) options.push_back("--include-path=" + folder);
  }
  std::vector<const char*> words;
  for (const std::string& option : options) words.push_back(option.c_str());
  const ForkGuard guard;
  Api::Program program = nullptr;
  api_->check(api_->create(&program, source.c_str(), "treadle.cu", 0, nullptr, nullptr));
  const std::shared_ptr<void> owner(program, [this](Api::Program own) { api_->destroy(&own); });
  if (api_->compile(program, static_cast<int>(words.size()), words.data()) != 0) {
    const std::string log = api_->read(api_->log, program);
    fail("{} cannot compile for sm_{}: {}", name(), architecture,
         log.substr(0, std::min<size_t>(log.find('\0'), 1000)));
  }
  return {api_->read(api_->cubin, program), api_->read(api_->ptx, program)};
}

}  // namespace treadle
