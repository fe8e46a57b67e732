#pragma once

#include "driver/compile.h"
#include "ir/launch.h"

namespace treadle {

/// `find_target`, with CUDA's architectures filled in: those of this machine's GPUs, or with none, sm_80 and sm_90.
Target resolve_target(std::string_view name);

/// Compiles the launches, and describes them in the signature. OpenCL's stay source, which its driver builds.
void add_gpu_code(Signature& signature, const std::vector<Launch>& launches, const Target& target,
                  const CompileOptions& options);

}  // namespace treadle
