#pragma once

#include "graph/graph.h"
#include "onnx/reader.h"

namespace treadle::onnx {

struct ImportOptions {
  Pins pins;
  /// Inputs with a default value that the caller feeds. The others become constants.
  std::vector<std::string> fed_defaults;
};

/// A model with ops that are not supported gets one error that lists them all.
Graph import_model(const ModelProto& model, const ImportOptions& options = {});

/// The names of the supported ops, sorted.
std::vector<std::string> supported_ops();

}  // namespace treadle::onnx
