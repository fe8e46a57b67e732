#include "target/target.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <vector>

#include "support/cpu.h"
#include "support/error.h"
#include "support/fork_guard.h"
#include "support/text.h"

namespace treadle {
namespace {

/// Best first. The cache sizes are the smallest that are common on CPUs with each instruction set.
std::vector<Target> named_targets() {
  return {{"x86-64-v4", "x86_64-unknown-linux-gnu", "x86-64-v4", 64, 32, 1 << 20},
          {"x86-64-v3", "x86_64-unknown-linux-gnu", "x86-64-v3", 32, 16, 256 << 10},
          {"aarch64-linux", "aarch64-unknown-linux-gnu", "generic", 16, 32, 512 << 10}};
}

struct Extension {
  std::string_view name;
  std::string_view feature;  ///< LLVM's name.
  std::string_view target;
};

constexpr Extension kExtensions[] = {{"avx512vnni", "avx512vnni", "x86-64-v4"},
                                     {"avx512bf16", "avx512bf16", "x86-64-v4"},
                                     {"avxvnni", "avxvnni", "x86-64-v3"},
                                     {"dotprod", "dotprod", "aarch64-linux"},
                                     {"fp16", "fullfp16", "aarch64-linux"}};

bool names_gpu(std::string_view name) { return name == str(DeviceKind::Cuda) || name == str(DeviceKind::OpenCl); }

void add_architecture(Target& target, std::string_view name) {
  int number = 0;
  const char* end = name.data() + name.size();
  // Before sm_70, a warp's threads could not wait for other blocks apart from each other.
  if (std::from_chars(name.data() + 3, end, number).ptr != end || number < 70 || number > 999)
    fail("{} is not a CUDA architecture from sm_70 on", quote(name));
  if (target.device != DeviceKind::Cuda) fail("{0} is an extension of cuda, as in cuda+{0}", name);
  target.architectures.insert(number);
}

void extend(Target& target, std::string_view name) {
  if (names_gpu(name)) {
    if (target.has_gpu()) fail("a target has one kind of GPU, not {} and {}", str(target.device), name);
    target.device = name == str(DeviceKind::Cuda) ? DeviceKind::Cuda : DeviceKind::OpenCl;
  } else if (name.starts_with("sm_")) {
    add_architecture(target, name);
  } else if (name == "_wide") {
    target.vector_bytes = 64;
    target.vector_registers = 32;
  } else if (name == "_dots") {
    target.emulates_dots = true;
  } else {
    const Extension* found = std::ranges::find(kExtensions, name, &Extension::name);
    if (found == std::end(kExtensions) || found->target != target.name) {
      fail("{} has no extension {}; the extensions are {}", target.name, quote(name),
           join(kExtensions, [](const Extension& e) { return fmt::format("{}+{}", e.target, e.name); }));
    }
    target.extensions.emplace(found->feature);
  }
}

Target detect_target() {
  for (Target& target : named_targets()) {
    if (!host_can_run(target.name)) continue;
    if (const int64_t l2 = sysconf(_SC_LEVEL2_CACHE_SIZE); l2 > 0) target.l2_bytes = std::max<int64_t>(l2, 256 << 10);
    target.l1_bytes = std::max<int64_t>(sysconf(_SC_LEVEL1_DCACHE_SIZE), target.l1_bytes);

    for (const Extension& extension : kExtensions) {
      if (extension.target == target.name && host_has_feature(std::string(extension.feature)))
        extend(target, extension.name);
    }
    return target;
  }
  fail("this CPU is not supported: Treadle needs x86-64 with AVX2 and FMA, or AArch64");
}

}  // namespace

bool Target::has(const MatrixInstruction& instruction) const {
  return feature_for(instruction) || (emulates_dots && instruction.architecture == "x86_64");
}

std::optional<std::string> Target::feature_for(const MatrixInstruction& instruction) const {
  if (!triple.starts_with(instruction.architecture)) return std::nullopt;
  for (const std::string_view feature : instruction.features) {
    if (extensions.contains(std::string(feature))) return std::string(feature);
  }
  return instruction.features[0].empty() ? std::optional<std::string>("") : std::nullopt;
}

Target find_target(std::string_view name) {
  if (name.find(',') != std::string_view::npos) fail("only a compile takes several targets; choose one of {}", name);
  if (size_t plus = name.find('+'); plus != std::string_view::npos) {
    Target target = find_target(name.substr(0, plus));
    while (plus != std::string_view::npos) {
      name.remove_prefix(plus + 1);
      plus = name.find('+');
      extend(target, name.substr(0, plus));
    }
    return target;
  }
  if (names_gpu(name)) return find_target("native+" + std::string(name));
  if (name == "native") {
    const ForkGuard guard;
    static const Target native = detect_target();
    return native;
  }
  const std::vector<Target> targets = named_targets();
  const auto found = std::ranges::find(targets, name, &Target::name);
  if (found != targets.end()) return *found;
  fail("unknown target {}; the targets are native, {}, cuda, opencl", quote(name),
       join(targets, [](const Target& target) { return target.name; }));
}

std::string str(const Target& t) {
  return fmt::format("{} ({}) {} {} {} {} {} {} ({})", t.name, join(t.extensions), t.vector_bytes, t.vector_registers,
                     t.l1_bytes, t.l2_bytes, t.emulates_dots, str(t.device),
                     join(t.architectures, [](int number) { return std::to_string(number); }));
}

}  // namespace treadle
