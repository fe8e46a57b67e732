#pragma once

#include <set>

#include "graph/builder.h"
#include "onnx/reader.h"

namespace treadle::onnx {

/// What a model that failed to import would have needed to know of its inputs.
struct Needs {
  std::set<std::string> values;
  std::set<std::string> shapes;
};

using CustomImporter = std::function<Values(GraphBuilder&, const NodeProto&, const Values& inputs)>;

struct ImportOptions {
  Pins pins;
  /// Inputs with a default value that the caller feeds. The others become constants.
  std::vector<std::string> fed_defaults;
  std::map<std::string, Tensor> values;  ///< Inputs that become constants, and new values for initializers.
  bool ignores_names = false;            ///< Makes each dimension of each input a symbol of its own.
  /// Three rare cases make every later shape harder to reason about: a computed 0 in a Reshape, an empty operand of a
  /// Concat that differs from the others, and a pool's window that is larger than its input. Where one depends on
  /// symbols, it fails a check at run time unless this is set.
  bool allows_degenerate_sizes = false;
  /// By the op's name, after its domain and a dot. They come before the built-in importers.
  std::map<std::string, CustomImporter> custom;
  Needs* needs = nullptr;
};

/// A model with ops that are not supported gets one error that lists them all.
Graph import_model(const ModelProto& model, const ImportOptions& options = {});

/// The nodes of each op that the model uses, apart from its own functions.
std::map<std::string, std::vector<std::string>> ops_in(const ModelProto& model);

/// The names of the supported ops, sorted.
std::vector<std::string> supported_ops();

}  // namespace treadle::onnx
