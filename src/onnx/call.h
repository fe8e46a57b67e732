#pragma once

#include <set>
#include <span>

#include "onnx/containers.h"
#include "onnx/reader.h"
#include "ops/common.h"

namespace treadle::onnx {

using ops::Ints;

/// What all the nodes of one import share.
struct Shared {
  Containers containers;
  Values undecided;                             ///< Each would have had to be known while compiling.
  std::unordered_map<Buffer, Expr> fills;       ///< The element of each result of ConstantOfShape.
  std::unordered_map<Buffer, Value> unblocked;  ///< For each image with its channels in blocks, the plain one.
  bool allows_degenerate_sizes = false;         ///< As in `ImportOptions`.
};

/// One node as an importer sees it. Each accessor raises an `Error` if what it asks for is missing or of the wrong
/// kind.
struct Call {
  GraphBuilder& g;
  Shared& shared;
  const NodeProto& node;
  int64_t opset;
  Values inputs;  ///< Null where an optional input is left out.
  std::function<Values(GraphBuilder&, const GraphProto&, const Values& inputs)> import_subgraph;
  mutable std::set<std::string> attributes_read;
  mutable size_t inputs_read = 0;  ///< One past the last input that the importer has asked for.

  const Value& operator[](size_t input) const;
  Value optional(size_t input) const;
  /// Every input, of which there is at least one.
  const Values& all() const;

  /// The one element of an input, as an expression over symbols.
  Expr scalar(size_t input) const;
  /// The elements of an integer vector of fixed length, as indices.
  Exprs sizes(size_t input) const;
  /// The same, for a vector that decides ranks or axes, and so must be known at compile time.
  Ints constants(size_t input) const;
  /// What older opsets give as an attribute, and newer ones as an input.
  std::optional<Ints> constants(const std::string& attribute, size_t input) const;
  std::optional<Exprs> sizes(const std::string& attribute, size_t input) const;

  bool has(const std::string& attribute) const {
    return node.attributes.contains(*attributes_read.insert(attribute).first);
  }
  const AttributeProto& attribute(const std::string& name) const;
  int64_t integer(const std::string& name, std::optional<int64_t> otherwise = {}) const;
  bool flag(const std::string& name, bool otherwise = false) const { return integer(name, otherwise) != 0; }
  double real(const std::string& name, double otherwise) const;
  /// Empty if the attribute is left out.
  Ints integers(const std::string& name) const;
  std::optional<double> optional_real(const std::string& name) const {
    return has(name) ? std::optional(real(name, 0)) : std::nullopt;
  }
  std::string text(const std::string& name) const;
  DType dtype(const std::string& name, DType otherwise) const {
    return integer(name, 0) == 0 ? otherwise : dtype_of(integer(name));
  }
  /// A subgraph, which must have as many outputs, and at least as many inputs.
  const GraphProto& graph(const std::string& name, size_t input_count, size_t output_count) const;
  /// Whether the node names this output.
  bool wants(size_t output) const { return output < node.outputs.size() && !node.outputs[output].empty(); }
  /// The one element of an integer input, as an index.
  Expr size(size_t input) const { return g.to_index(cast(DType::I64, scalar(input))); }

  /// Refuses an integer attribute unless it has its usual value.
  void require_default(const std::string& name, int64_t usual = 0) const;
  /// Refuses the inputs from `first` on. `names` has what errors call them.
  void require_absent(size_t first, const std::vector<std::string_view>& names) const;

  /// The position of a string attribute among `choices`. The first is the default.
  size_t choice(const std::string& name, const std::vector<std::string>& choices) const;

  /// The results of another op of the default domain, with this node's attributes.
  Values as(const std::string& op, Values operands, std::optional<int64_t> version = {}) const;
};

/// Each axis once, counted from the start.
Ints distinct_axes(const Ints& axes, int rank);

/// What an importer returns: one value, or one for each output.
struct Results {
  Results(const Value& value) : values{value} {}
  Results(Values all) : values(std::move(all)) {}
  Values values;
};

struct Importer {
  std::string_view op;
  Results (*run)(const Call&);
  bool takes_containers = false;
};

/// Null if there is none. The name of an op outside the default domain starts with its domain and a dot.
const Importer* find_importer(std::string_view op);

std::span<const Importer> elementwise_importers();
std::span<const Importer> tensor_importers();
std::span<const Importer> nn_importers();
std::span<const Importer> selection_importers();
std::span<const Importer> control_flow_importers();
std::span<const Importer> quantized_importers();
std::span<const Importer> packed_importers();
std::span<const Importer> fused_importers();
std::span<const Importer> blocked_importers();
std::span<const Importer> attention_importers();
std::span<const Importer> expert_importers();
std::span<const Importer> recurrent_importers();
std::span<const Importer> signal_importers();
std::span<const Importer> norm_importers();
std::span<const Importer> image_importers();
std::span<const Importer> sequence_importers();

}  // namespace treadle::onnx
