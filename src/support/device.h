#pragma once

#include <cstdint>
#include <string_view>

namespace treadle {

/// Numbered as in DLPack.
enum class DeviceKind : uint8_t { Cpu = 1, Cuda = 2, OpenCl = 4 };

constexpr std::string_view str(DeviceKind kind) {
  return kind == DeviceKind::Cpu ? "cpu" : kind == DeviceKind::Cuda ? "cuda" : "opencl";
}

/// Whose memory an array is in.
struct Device {
  DeviceKind kind = DeviceKind::Cpu;
  int32_t id = 0;

  bool is_gpu() const { return kind != DeviceKind::Cpu; }
  bool operator==(const Device&) const = default;
};

}  // namespace treadle
