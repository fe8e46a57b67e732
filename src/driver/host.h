#pragma once

#include "driver/compile.h"
#include "driver/weights.h"
#include "runtime/image.h"
#include "transform/program.h"

namespace treadle {

/// A whole model as loop IR.
struct Module {
  std::vector<Kernel> kernels;  ///< The last is the host program.
  std::vector<size_t> on_gpu;   ///< The places of those whose buffers are on a GPU.
  std::vector<KernelInfo> call_sites;
  Weights weights;
  Callees callees;
  std::map<size_t, Choices> choices;  ///< By call site.
  std::set<std::string> cpu_features;
};

/// Implements each group, and writes the host program: it binds symbols, checks them, lays out the arena, and invokes
/// the kernels. `fused` comes from `graph`, whose inputs say which dimension binds which symbol.
Module assemble(const Graph& graph, const FusedGraph& fused, const Target& target, const CompileOptions& options);

}  // namespace treadle
