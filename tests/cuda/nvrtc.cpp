// A "cubin" is the source under a line that names its architecture. The emulated driver compiles it.

#include <nvrtc.h>

#include <algorithm>
#include <string>
#include <string_view>

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming): nvrtc.h names it.
  std::string source;
  std::string cubin;
  std::string ptx;
};

namespace {

/// Those of CUDA 13.
constexpr int kArchitectures[] = {75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};

nvrtcResult measure(const std::string& text, size_t* size) {
  *size = text.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult hand_over(const std::string& text, char* to) {
  to[text.copy(to, text.size())] = 0;
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 2;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = std::size(kArchitectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* all) {
  std::ranges::copy(kArchitectures, all);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult) { return "an invalid option"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int, const char* const*,
                               const char* const*) {
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  constexpr std::string_view kFlag = "--gpu-architecture=sm_";
  if (count == 0 || !std::string_view(options[0]).starts_with(kFlag)) return NVRTC_ERROR_INVALID_OPTION;
  if (std::ranges::count(kArchitectures, std::stoi(options[0] + kFlag.size())) == 0) return NVRTC_ERROR_INVALID_OPTION;
  const std::string rest = (options[0] + kFlag.size()) + ("\n" + program->source);
  program->cubin = "// cubin " + rest;
  program->ptx = "// ptx " + rest;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) { return measure("", size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* to) { return hand_over("", to); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) { return measure(program->cubin, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* to) { return hand_over(program->cubin, to); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) { return measure(program->ptx, size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* to) { return hand_over(program->ptx, to); }
