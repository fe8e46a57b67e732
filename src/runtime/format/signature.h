#pragma once

// What a compiled model takes, gives and needs.

#include <map>
#include <string>
#include <vector>

#include "support/device.h"
#include "support/dtype.h"
#include "support/state_update.h"

namespace treadle {

struct Dimension {
  int64_t size = -1;  ///< Negative unless fixed.
  std::string name;   ///< A symbol, or for an output an expression over symbols.
};

struct TensorInfo {
  std::string name;
  DType dtype = DType::F32;
  std::vector<Dimension> shape;
  /// If not empty, this input and the next two are the data, indices and row pointers of a sparse tensor of this shape.
  std::vector<Dimension> sparse_shape;
};

/// A tensor that outlives a call. docs/format.md says how the code takes and gives it.
struct StateInfo {
  TensorInfo tensor;  ///< As it is stored.
  StateUpdate update;
  bool is_in_place = false;  ///< Whether the code writes the next value into the memory of this one.
  bool has_length = false;   ///< Whether the size of the update's axis is the length of the state.
  std::string initial;       ///< Its first elements, as the source model has them. Empty stands for zeros.

  DType source_dtype() const { return update.is_halved ? DType::F32 : tensor.dtype; }
};

struct KernelInfo {
  std::string name;
  std::vector<std::string> nodes;  ///< The nodes of the source model that it computes.
  bool is_on_gpu = false;
};

/// A function that the host program launches.
struct GpuKernel {
  std::string name;
  int64_t threads = 1;     ///< Of a block.
  std::string parameters;  ///< An "s" for each scalar, and a "b" for each buffer.
};

/// All of them, in one form.
struct GpuCode {
  static constexpr const char* kCubin = "cubin";
  static constexpr const char* kPtx = "ptx";
  static constexpr const char* kOpenCl = "opencl-c";

  std::string form;
  int64_t architecture = 0;
  std::vector<std::string> modules;
};

/// A user's function that the code calls.
struct External {
  enum class Kind : uint8_t { Anonymous, Registered, Native };
  Kind kind = Kind::Anonymous;  ///< The first two are callbacks. An anonymous one lasts only as long as the process.
  std::string name;
  std::string library;  ///< Of a C function. A callback that is a hook has the name of its tensor here.
};

struct Signature {
  std::string target;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::vector<KernelInfo> kernels;
  std::map<std::string, std::string> metadata;
  /// Inputs of the source model that have a default value, which was compiled in as a constant.
  std::vector<std::string> defaulted_inputs;
  std::vector<External> externals;
  std::vector<std::string> cpu_features;  ///< What the code needs beyond the target, by LLVM's names.
  DeviceKind device = DeviceKind::Cpu;
  std::vector<GpuKernel> gpu_kernels;
  std::vector<GpuCode> gpu_code;
  std::vector<std::string> remarks;  ///< What work the compiler skipped, or why it could not.
  std::vector<StateInfo> states;
};

/// The CPU and any GPU, as users name a target.
std::string target_of(const Signature& signature);

/// As "(batch, 3, 224, 224)".
std::string str(const std::vector<Dimension>& shape);

/// The target or the features that keep this CPU from running the code; empty if it can.
std::string missing_from_cpu(const Signature& signature);
/// Raises an `Error` unless that is empty.
void require_runnable(const Signature& signature);

/// As a protocol buffer, so that it can gain fields. docs/format.md lists them.
std::string encode_signature(const Signature& signature);
/// Bytes that are not a whole and consistent signature are an `Error`.
Signature decode_signature(std::string_view bytes);

}  // namespace treadle
