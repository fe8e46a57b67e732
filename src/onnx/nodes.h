#pragma once

// The nodes of a file, made ready to import one after another.

#include <set>

#include "onnx/reader.h"

namespace treadle::onnx {

/// What errors call it.
std::string label_of(const NodeProto& node);
/// Its op, after its domain and a dot unless that is the default one.
std::string full_name(const NodeProto& node);

/// Its inputs, and what its subgraphs read from around them.
std::set<std::string> names_read_by(const NodeProto& node);

/// A sequence that a subgraph makes by adding items to the end of one from around it. All are given by name.
struct Appended {
  std::string sequence;
  std::vector<std::string> items;
};
/// How an output of the subgraph comes about, if it is by nothing but SequenceInsert at the end, and Identity.
std::optional<Appended> find_appended(const GraphProto& graph, size_t output);

/// Each after those whose results it reads, and otherwise as they are listed. A cycle is an `Error`.
std::vector<const NodeProto*> in_order(const std::vector<NodeProto>& nodes);

/// The function of the model that the node calls, or null.
const FunctionProto* find_function(const ModelProto& model, const NodeProto& node);
/// With each call counted as the function's nodes too. Passing `kMaxNodes` or `kMaxNesting` is an `Error`.
int64_t count_nodes(const ModelProto& model);
/// The function's nodes, with the caller's attributes in place of the references to them.
std::vector<NodeProto> instantiate(const FunctionProto& function, const NodeProto& caller);

}  // namespace treadle::onnx
