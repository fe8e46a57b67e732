#pragma once

// The types and macros that make CUDA C++ and OpenCL C alike.

#include <string>
#include <string_view>

#include "support/device.h"

namespace treadle {

/// The parts that not every file has.
struct Needs {
  bool halves = false;
  bool doubles = false;
  bool cub = false;
};

/// OpenCL source that is built with the macro WITHOUT_EXTENSIONS does as on a device with no float64 and no 64-bit
/// atomics.
std::string prelude(DeviceKind dialect, const Needs& needs);

/// OpenCL C for float64 on a device that lacks it, in integer arithmetic.
std::string_view emulated_float64();

}  // namespace treadle
