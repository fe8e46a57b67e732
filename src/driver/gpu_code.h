#pragma once

#include "codegen/gpu/gpu.h"
#include "driver/compile.h"
#include "ir/launch.h"

namespace treadle {

/// `find_target`, with CUDA's architectures filled in: those of this machine's GPUs, or with none, sm_80 and sm_90.
Target resolve_target(std::string_view name);

/// That of CUDA_HOME or CUDA_PATH, if it has one. Else the best of the options' toolkits and the system's.
Nvrtc load_nvrtc(const CompileOptions& options);

/// Compiles the launches, and describes them in the signature. OpenCL's stay source, which its driver builds.
void add_gpu_code(Signature& signature, const std::vector<Launch>& launches, const Target& target,
                  const CompileOptions& options);

}  // namespace treadle
