#include "runtime/gpu/gpu.h"

#include <atomic>

#include "runtime/threads/forks.h"
#include "support/error.h"
#include "support/file.h"

namespace treadle {
namespace {

/// The `fork_count` of the first process that used a GPU.
std::atomic<int64_t> gpu_owner = -1;

}  // namespace

bool has_inherited_gpu() { return gpu_owner >= 0 && gpu_owner != fork_count(); }

void enter_gpu() {
  if (has_inherited_gpu())
    fail("a GPU cannot be used after a fork from a process that has used one; start the process by \"spawn\"");
  gpu_owner = fork_count();
}

Site GpuModel::locate(const TensorView* array, void* stream) const {
  enter_gpu();
  return (image_.signature.device == DeviceKind::Cuda ? locate_cuda : locate_opencl)(array, stream);
}

std::shared_ptr<GpuProgram> GpuModel::program_at(const Site& site) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<GpuProgram>& known = programs_[{site.context, site.device.id}];
  if (known) return known;
  const auto program = (site.device.kind == DeviceKind::Cuda ? load_cuda : load_opencl)(site, image_.signature);
  const std::unique_ptr<Queue> queue = program->open({site.device, site.context});
  // On the device, the pieces follow each other.
  int64_t size = 0;
  for (const Piece& piece : image_.build().weights) size += piece.bytes.size();
  program->weights = queue->allocate(size);
  char* place = program->weights.data();
  for (const Piece& piece : image_.build().weights) {
    if (piece.bytes.size() > 0) queue->copy(place, piece.bytes.data(), piece.bytes.size(), abi::kToDevice);
    place += piece.bytes.size();
    release_file_pages(piece.bytes);
  }
  return known = program;
}

}  // namespace treadle
