#pragma once

#include <functional>

#include "driver/records.h"
#include "graph/graph.h"
#include "onnx/import.h"
#include "plan/passes.h"
#include "runtime/format/image.h"
#include "schedule/final_stores.h"

namespace treadle {

/// Called on the compiling thread. It may throw, which ends the compile.
using Progress = std::function<void(std::string_view phase, size_t done, size_t total)>;

using Callees = std::vector<std::shared_ptr<const Callee>>;

/// An input whose value in each call is what an output was in the call before.
struct StatePair {
  std::string input;
  std::string output;
  std::string initial;  ///< The bytes of its first value. Empty stands for zeros.
};

struct CompileOptions {
  std::string target = "native";  ///< Or several, with commas between them.
  Progress progress;
  /// Sees each kernel as plain loops. One that it leaves alone is implemented as usual.
  std::function<void(Schedule&)> schedule;
  std::set<std::string> scheduled_tensors;  ///< Each must be a stage of some kernel.
  std::vector<UserPass> passes;
  /// By tensor: a callback that gets it, writable, once it is computed.
  std::map<std::string, std::shared_ptr<const Callee>> hooks;
  Precision precision = Precision::Float32;
  int weight_bits = 0;  ///< If not 0, the constant matrix of each large product is quantized to that many.
  std::optional<std::string> padding;  ///< The input that is 0 at padded tokens, where the outputs then are 0 too.
  std::vector<StatePair> state;
  bool finds_state = false;             ///< Whether inputs and outputs with the usual names for state are paired too.
  std::vector<std::string> cuda_homes;  ///< Toolkits to try before the system's.
  std::optional<std::map<std::string, Record>> winners;  ///< See `find_winners`.
  /// Set by the tuner, whose winners are only candidates. After each kernel that has knobs, it gets the kernel's place
  /// among the signature's, and one of its results, writable. With a GPU it is first asked, with no arguments, whether
  /// it wants that.
  std::shared_ptr<const Callee> watcher;
  Note note;
  std::vector<FinalStores> final_stores;  ///< Each of another tensor.
};

/// Sets `winners` from a file of tuning records.
void use_records(CompileOptions& options, const std::string& path);

/// Sets `precision` and `weight_bits` from the words that users give for them. An empty `weights` leaves them as
/// they are.
void set_precision(CompileOptions& options, std::string_view precision, std::string_view weights);

/// An ONNX model in a file, or in memory.
struct OnnxSource {
  std::optional<std::string> path;
  Bytes bytes;
};

onnx::ModelProto read(const OnnxSource& source);

struct Compiled {
  Image image;
  Callees callees;  ///< One for each external of the image's signature.
  std::map<size_t, Choices>
      choices;  ///< With `winners`: those of each kernel that has knobs, by its place in the signature.
};

Compiled compile(const Graph& graph, const CompileOptions& options);

/// The key in the disk cache for a model that `source` describes whole. `options` has no user's code.
std::string cache_key(const CompileOptions& options, std::string source);

/// Goes through the disk cache, so a second compile of the same file is a load. `options` has no user's code.
Image compile(const OnnxSource& source, const onnx::ImportOptions& import, const CompileOptions& options);

/// The graph owns copies of its constants, so the files may change afterwards.
Graph import_onnx(const OnnxSource& source, const onnx::ImportOptions& import);

/// What work a compile would skip, or why it could not. A compiled model's remarks also describe users' loops.
std::vector<std::string> explain(const Graph& graph, const CompileOptions& options);

/// The kernels and the host program that a compile would turn into code.
std::vector<Kernel> lower_to_loops(const Graph& source, const CompileOptions& options);

/// The stages that `show` can print, in the pipeline's order.
constexpr std::string_view kStages[] = {"graph", "fused", "loops", "gpu", "llvm", "asm"};

/// The model as text, at one of `kStages`. Loops have their run-time checks only `with_checks`.
std::string show(const Graph& graph, const CompileOptions& options, std::string_view stage, bool with_checks = false);

/// The model as an SVG picture, at the stage "graph" or "fused".
std::string draw(const Graph& graph, const CompileOptions& options, std::string_view stage);

}  // namespace treadle
