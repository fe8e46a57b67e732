#pragma once

// From lowered launches to source in CUDA C++ or OpenCL C, and from the first of those to machine code.

#include <set>
#include <span>

#include "codegen/gpu/toolkit.h"
#include "ir/launch.h"
#include "support/device.h"

namespace treadle {

/// One file with a function for each launch. It takes an int64 for each scalar, and then each buffer: in CUDA as a
/// pointer, and in OpenCL as a buffer and an offset in bytes.
std::string generate_source(std::span<const Launch> launches, DeviceKind dialect);

/// NVIDIA's compiler, loaded from a toolkit.
class Nvrtc {
 public:
  explicit Nvrtc(Toolkit toolkit);

  struct Output {
    std::string cubin;
    std::string ptx;
  };
  /// Threads may call it at once.
  Output compile(const std::string& source, int architecture) const;
  /// Tells one toolkit from another.
  std::string version() const;
  /// For messages.
  std::string name() const;
  /// Those that it compiles for, as in 80 for sm_80.
  std::set<int> architectures() const;

 private:
  struct Api;
  std::shared_ptr<const Api> api_;
  Toolkit toolkit_;
};

}  // namespace treadle
