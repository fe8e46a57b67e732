#include "runtime/gpu/gpu.h"

#include <atomic>

#include "runtime/threads/forks.h"
#include "support/error.h"
#include "support/file.h"

namespace treadle {
namespace {

/// The `fork_count` of the first process that used a GPU.
std::atomic<int64_t> gpu_owner = -1;

/// Pieces share allocations of up to this size, which every OpenCL device allows. Many allow no more than a quarter of
/// their memory.
constexpr int64_t kLargestShared = 128 << 20;

void upload_weights(const Build& build, Queue& queue, GpuProgram& program) {
  for (std::span<const Piece> rest = build.weights; !rest.empty();) {
    int64_t size = rest[0].bytes.size();
    size_t count = 1;
    for (; count < rest.size() && size + rest[count].bytes.size() <= kLargestShared; ++count)
      size += rest[count].bytes.size();
    char* place = program.weights.emplace_back(queue.allocate(size)).data();
    for (const Piece& piece : rest.first(count)) {
      if (piece.bytes.size() > 0) queue.copy(place, piece.bytes.data(), piece.bytes.size(), abi::kToDevice);
      program.pieces.push_back(place);
      place += piece.bytes.size();
      release_file_pages(piece.bytes);
    }
    rest = rest.subspan(count);
  }
  if (program.weights.empty()) program.weights.push_back(queue.allocate(0));
  program.for_code = build.abi_version >= abi::kFirstWithPieces ? static_cast<void*>(program.pieces.data())
                                                                : program.weights[0].data();
}

}  // namespace

bool has_inherited_gpu() { return gpu_owner >= 0 && gpu_owner != fork_count(); }

void enter_gpu() {
  if (has_inherited_gpu())
    fail("a GPU cannot be used after a fork from a process that has used one; start the process by \"spawn\"");
  gpu_owner = fork_count();
}

void require_uncaptured(const Site& site, std::string_view cause) {
  if (site.is_capturing) fail("the call cannot be captured in a CUDA graph, since it {}", cause);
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
  upload_weights(image_.build(), *program->open({site.device, site.context}), *program);
  return known = program;
}

}  // namespace treadle
