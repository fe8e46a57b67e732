#pragma once

// What the runtime needs of CUDA and of OpenCL. Both are loaded on first use.

#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "runtime/abi.h"
#include "runtime/format/image.h"
#include "support/tensor.h"

namespace treadle {

/// Where a call runs.
struct Site {
  Device device;
  void* context = nullptr;
  void* stream = nullptr;  ///< The caller's. Without one, a queue makes its own.
  uint64_t stream_id = 0;  ///< Unlike a handle, it never stands for a second stream.
  /// Whether the stream records its work into a CUDA graph, and does not run it. The id is then that of the capture.
  bool is_capturing = false;

  bool operator==(const Site&) const = default;
};

/// Work on one GPU, which runs in the order that it is given. Failures are `Error`s.
class Queue {
 public:
  Queue() = default;
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  virtual ~Queue() = default;

  /// The host may add to its address, but not follow it. It outlasts the queue, and any work that uses it.
  virtual Bytes allocate(int64_t size) = 0;
  /// The same kind of address for a caller's array, which is checked to be on this GPU.
  virtual Bytes borrow(const TensorView& array) = 0;
  /// What DLPack takes as the data of an allocation.
  virtual void* handle_of(void* address) = 0;
  /// Unless it stays on the GPU, it is finished on return.
  virtual void copy(void* to, const void* from, int64_t size, abi::Direction direction) = 0;
  virtual void clear(void* to, int64_t size) = 0;
  virtual void launch(size_t kernel, int64_t blocks, const int64_t* arguments) = 0;
  /// Makes sure that the work starts, and if `waits`, that it has ended.
  virtual void submit(bool waits) = 0;
  /// A function that waits for all that has been submitted. Any thread may call it, even after the queue is gone.
  virtual std::function<void()> waiter() const = 0;
};

/// A model's kernels and weights in one context.
class GpuProgram : public std::enable_shared_from_this<GpuProgram> {
 public:
  explicit GpuProgram(std::vector<GpuKernel> all) : kernels(std::move(all)) {}
  GpuProgram(const GpuProgram&) = delete;
  GpuProgram& operator=(const GpuProgram&) = delete;
  virtual ~GpuProgram() = default;

  /// The program must outlive the queue.
  virtual std::unique_ptr<Queue> open(const Site& site) = 0;

  std::vector<GpuKernel> kernels;
  std::vector<Bytes> weights;  ///< At least one allocation.
  std::vector<void*> pieces;   ///< Where each piece of the model's weights is in them.
  void* for_code = nullptr;    ///< What `abi::Table::device_weights` gives.
};

// `array` is one of the call's arrays that is on the GPU, if there is any.
Site locate_cuda(const TensorView* array, void* stream);
Site locate_opencl(const TensorView* array, void* stream);
std::shared_ptr<GpuProgram> load_cuda(const Site& site, const Signature& signature);
std::shared_ptr<GpuProgram> load_opencl(const Site& site, const Signature& signature);

/// Raises an `Error` if the call is being captured. `cause` is what it does that a graph could not repeat.
void require_uncaptured(const Site& site, std::string_view cause);

/// As in 13000 for CUDA 13.0, or 0 if there is no driver.
int cuda_driver_version();

/// Those of this machine's GPUs, as in 80 for sm_80. There are none if CUDA does not work here.
std::vector<int> cuda_architectures();

/// Whether this process inherited the state of a GPU's driver through a fork, and so must not touch it.
bool has_inherited_gpu();
/// Notes that a driver is about to be used. In such a process that is an `Error`.
void enter_gpu();

/// A model on whichever GPUs its calls choose. It is loaded on each when it is first called there.
class GpuModel {
 public:
  explicit GpuModel(const Image& image) : image_(image) {}

  Site locate(const TensorView* array, void* stream) const;
  std::shared_ptr<GpuProgram> program_at(const Site& site);

 private:
  const Image& image_;
  std::mutex mutex_;
  std::map<std::pair<void*, int>, std::shared_ptr<GpuProgram>> programs_;
};

}  // namespace treadle
