#pragma once

#include <functional>

#include "graph/graph.h"
#include "onnx/import.h"
#include "runtime/image.h"

namespace treadle {

/// Called on the compiling thread. It may throw, which ends the compile.
using Progress = std::function<void(std::string_view phase, size_t done, size_t total)>;

struct CompileOptions {
  std::string target = "native";
  Progress progress;
};

/// An ONNX model in a file, or in memory.
struct OnnxSource {
  std::optional<std::string> path;
  Bytes bytes;
};

Image compile(const Graph& graph, const CompileOptions& options);

/// Goes through the disk cache, so a second compile of the same file is a load.
Image compile(const OnnxSource& source, const onnx::ImportOptions& import, const CompileOptions& options);

/// The graph owns copies of its constants, so the files may change afterwards.
Graph import_onnx(const OnnxSource& source, const onnx::ImportOptions& import);

/// The stages that `show` can print, in the pipeline's order.
constexpr std::string_view kStages[] = {"graph", "fused", "loops", "llvm", "asm"};

/// The model as text, at one of `kStages`.
std::string show(const Graph& graph, const CompileOptions& options, std::string_view stage);

const char* version();

}  // namespace treadle
