#pragma once

// What this machine can do at best, measured with generated code: the yardstick for profiles and benchmarks.

#include <cstdint>
#include <string_view>

namespace treadle {

/// float32 operations a second, when every instruction is a fused multiply-add on registers.
double measure_peak_flops(std::string_view target, int threads);

/// Bytes a second, when the threads read `bytes` of memory between them again and again.
double measure_bandwidth(std::string_view target, int threads, int64_t bytes);

}  // namespace treadle
