#pragma once

// Finding NVRTC and NVIDIA's headers. A machine often has several toolkits, and only a part of some: PyTorch brings
// NVRTC without CUB.

#include <string>
#include <vector>

namespace treadle {

struct Toolkit {
  std::string home;
  std::string nvrtc;
  std::string builtins;  ///< NVRTC's other half.
  int version = 0;       ///< As in 13020 for CUDA 13.2, or 0 if the files do not say.
  /// The folders with cuda_fp16.h and with CUB. They may be another toolkit's, and are empty if none has them.
  std::string headers;
  std::string cub;
};

/// Takes the first of `chosen` that has NVRTC. Failing that it takes one of `others`: by preference one that
/// is no newer than the driver, and then one with its own headers. `driver_version` is 0 if there is no driver.
/// Finding none is an `Error`.
Toolkit find_toolkit(const std::vector<std::string>& chosen, const std::vector<std::string>& others,
                     int driver_version);

}  // namespace treadle
