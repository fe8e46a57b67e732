#include "driver/gpu_code.h"

#include "driver/library.h"
#include "runtime/gpu/gpu.h"
#include "runtime/machine.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle {
namespace {

/// Modules compile in parallel. Their number does not depend on the machine, so that saves are reproducible.
constexpr int64_t kModuleKernels = 16;
/// Scans need the forward progress that came with it.
constexpr int kOldestArchitecture = 70;

/// Those that the user names must all be known to NVRTC. Of this machine's GPUs, one that is too old for it is left
/// out, and one that is too new gets code for the nearest that it knows.
std::set<int> architectures_for(const Target& target, const Nvrtc& nvrtc, bool are_named) {
  std::set<int> known = nvrtc.architectures();
  known.erase(known.begin(), known.lower_bound(kOldestArchitecture));
  std::set<int> taken;
  for (const int wanted : target.architectures) {
    const auto after = known.upper_bound(wanted);
    if (after != known.begin() && (!are_named || known.contains(wanted))) taken.insert(*std::prev(after));
  }
  if (are_named ? taken == target.architectures : !taken.empty()) return taken;
  const auto spell = [](int number) { return fmt::format("sm_{}", number); };
  std::set<int> missing = target.architectures;
  std::erase_if(missing, [&](int number) { return taken.contains(number); });
  fail("{} compiles for {}, and not for {}{}", nvrtc.name(), join(known, spell), join(missing, spell),
       *missing.begin() == kOldestArchitecture ? "; set CUDA_HOME to a toolkit of CUDA 12" : "");
}

void add_cuda_code(Signature& signature, std::span<const Launch> launches, const Target& target,
                   const CompileOptions& options) {
  const Nvrtc nvrtc = load_nvrtc(options);
  const std::set<int> architectures =
      architectures_for(target, nvrtc, !find_target(options.target).architectures.empty());
  const auto modules = static_cast<size_t>(ceil_divide(std::ssize(launches), kModuleKernels));
  std::vector<GpuCode>& code = signature.gpu_code;
  for (const int architecture : architectures)
    code.push_back({GpuCode::kCubin, architecture, std::vector<std::string>(modules)});
  // The driver compiles this for later GPUs.
  code.push_back({GpuCode::kPtx, code[0].architecture, std::vector<std::string>(modules)});
  for_each_in_parallel(
      modules * architectures.size(), usable_cpus(), "compiling for CUDA", options.progress, [&](size_t job) {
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

Nvrtc load_nvrtc(const CompileOptions& options) {
  std::vector<std::string> chosen = {environment("CUDA_HOME"), environment("CUDA_PATH")};
  std::erase(chosen, "");
  std::vector<std::string> others = options.cuda_homes;
  others.emplace_back("/usr/local/cuda");
  return Nvrtc(find_toolkit(chosen, others, cuda_driver_version()));
}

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
