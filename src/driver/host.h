#pragma once

#include "driver/compile.h"
#include "plan/plan.h"
#include "runtime/format/image.h"

namespace treadle {

/// A whole model as loop IR.
struct Module {
  std::vector<Kernel> kernels;  ///< The last is the host program.
  std::vector<size_t> on_gpu;   ///< The places of those whose buffers are on a GPU.
  std::vector<KernelInfo> call_sites;
  Callees callees;
  std::map<size_t, Choices> choices;  ///< By call site.
  std::set<std::string> cpu_features;
};

/// Collects the kernels of a complete plan, and writes the host program: it binds symbols, checks them, lays out the
/// arena, and invokes the kernels. The inputs of `graph` say which dimension binds which symbol. `watcher` is as in
/// `CompileOptions`.
Module write_module(const Graph& graph, const Plan& plan, const Target& target,
                    const std::shared_ptr<const Callee>& watcher);

}  // namespace treadle
