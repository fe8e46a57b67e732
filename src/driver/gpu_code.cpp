#include "driver/gpu_code.h"

#include "codegen/gpu/gpu.h"
#include "driver/library.h"
#include "runtime/gpu/gpu.h"
#include "runtime/machine.h"

namespace treadle {
namespace {

/// Modules compile in parallel. Their number does not depend on the machine, so that saves are reproducible.
constexpr int64_t kModuleKernels = 16;

void add_cuda_code(Signature& signature, std::span<const Launch> launches, const Target& target,
                   const CompileOptions& options) {
  const Nvrtc nvrtc(options.cuda_homes);
  const auto modules = static_cast<size_t>(ceil_divide(std::ssize(launches), kModuleKernels));
  std::vector<GpuCode>& code = signature.gpu_code;
  for (const int architecture : target.architectures)
    code.push_back({GpuCode::kCubin, architecture, std::vector<std::string>(modules)});
  // The driver compiles this for later GPUs.
  code.push_back({GpuCode::kPtx, code[0].architecture, std::vector<std::string>(modules)});
  for_each_in_parallel(
      modules * target.architectures.size(), usable_cpus(), "compiling for CUDA", options.progress, [&](size_t job) {
        const size_t module = job % modules;
        GpuCode& own = code[job / modules];
        const std::span<const Launch> rest = launches.subspan(module * kModuleKernels);
        Nvrtc::Output output =
            nvrtc.compile(generate_source(rest.first(std::min<size_t>(rest.size(), kModuleKernels)), DeviceKind::Cuda),
                          static_cast<int>(own.architecture));
        own.modules[module] = std::move(output.cubin);
        if (job < modules) code.back().modules[module] = std::move(output.ptx);
      });
}

}  // namespace

Target resolve_target(std::string_view name) {
  Target target = find_target(name);
  if (target.device != DeviceKind::Cuda || !target.architectures.empty()) return target;
  const std::vector<int> present = cuda_architectures();
  target.architectures = present.empty() ? std::set{80, 90} : std::set(present.begin(), present.end());
  return target;
}

void add_gpu_code(Signature& signature, const std::vector<Launch>& launches, const Target& target,
                  const CompileOptions& options) {
  signature.device = target.device;
  for (const Launch& launch : launches) {
    signature.gpu_kernels.push_back(
        {launch.kernel.name, launch.thread_count(),
         std::string(launch.kernel.scalars.size(), 's') + std::string(launch.kernel.buffers.size(), 'b')});
  }
  if (target.device == DeviceKind::Cuda) add_cuda_code(signature, launches, target, options);
  if (target.device == DeviceKind::OpenCl)
    signature.gpu_code.push_back({GpuCode::kOpenCl, 0, {generate_source(launches, DeviceKind::OpenCl)}});
}

}  // namespace treadle
