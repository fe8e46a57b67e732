#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "support/device.h"
#include "target/instructions.h"

namespace treadle {

/// A kind of CPU to generate code for, and the kind of GPU, if any, that it drives. The generators see them only
/// through these numbers.
struct Target {
  std::string name;  ///< Never "native": that resolves to the best named target that this CPU can run.
  std::string triple;
  std::string cpu;  ///< LLVM's name for the instruction set.
  int vector_bytes = 0;
  int vector_registers = 0;
  int64_t l2_bytes = 0;  ///< Per core.
  int64_t l1_bytes = 32 << 10;
  /// Instructions beyond `cpu`, by LLVM's names. A compiled model needs only those that it uses.
  std::set<std::string> extensions;
  bool emulates_dots = false;  ///< For tests: kernels use every dot instruction of x86, spelled out if need be.
  DeviceKind device = DeviceKind::Cpu;
  std::set<int> architectures;  ///< Of CUDA: 80 stands for sm_80.

  /// Whether kernels for this target may use an instruction.
  bool has(const MatrixInstruction& instruction) const;
  /// The feature by which the CPU really has it: empty if it needs none, and nothing if the CPU lacks it.
  std::optional<std::string> feature_for(const MatrixInstruction& instruction) const;

  bool has_gpu() const { return device != DeviceKind::Cpu; }
  // What every GPU of the kind offers a block.
  int64_t most_threads() const { return device == DeviceKind::Cuda ? 1024 : 256; }
  int64_t shared_bytes() const { return device == DeviceKind::Cuda ? 48 << 10 : 32 << 10; }
  int64_t argument_bytes() const { return device == DeviceKind::Cuda ? 4096 : 1024; }

  /// Lanes of a vector of 32-bit elements.
  int lanes() const { return vector_bytes / 4; }
  /// As many as that, or fewer of larger elements.
  int lanes(int element_bytes) const { return vector_bytes / (element_bytes > 4 ? element_bytes : 4); }
};

/// A name, and any extensions, each after a "+". An unknown one is an `Error` that lists the known ones.
/// "cuda" and "opencl" are extensions of any CPU, and alone, of "native".
///
/// Two private extensions let tests run other CPUs' kernels in this one's instructions: `_wide` has AVX-512's
/// registers, and `_dots` sets `emulates_dots`.
Target find_target(std::string_view name);
/// Everything in it that generated code depends on.
std::string str(const Target& target);

}  // namespace treadle
