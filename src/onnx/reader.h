#pragma once

// Reads the parts of an ONNX file that the importer needs. Tensor data stays where it is in the file.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/tensor.h"

namespace treadle::onnx {

struct TensorProto {
  std::string name;
  int type = 0;
  std::vector<int64_t> shape;
  std::optional<Bytes> raw;
  std::vector<int64_t> integers;  ///< The fields that older files use in place of `raw`.
  std::vector<double> reals;
  std::string read_error;  ///< Why its external data is missing. That is no error if the caller replaces the tensor.
};

struct SparseTensorProto {
  TensorProto values;
  TensorProto indices;  ///< A row-major position for each value, or a row of coordinates.
  std::vector<int64_t> shape;
};

struct DimensionProto {
  int64_t size = -1;
  std::string name;
  std::string denotation;
};

struct ValueProto {
  std::string name;
  std::string kind = "a value with no type";  ///< Empty for a tensor, or a sequence or optional of them.
  bool is_sequence = false;
  bool is_optional = false;
  int type = 0;
  std::optional<std::vector<DimensionProto>> shape;
};

struct GraphProto;

struct AttributeProto {
  std::optional<int64_t> integer;
  std::optional<double> real;
  std::optional<std::string> text;
  std::vector<int64_t> integers;
  std::vector<double> reals;
  std::optional<TensorProto> tensor;
  std::optional<SparseTensorProto> sparse_tensor;
  std::shared_ptr<GraphProto> graph;
  std::vector<std::string> texts;
  std::optional<ValueProto> type;
  std::string reference;  ///< In a function: the attribute of its caller that this one stands for.
};

struct NodeProto {
  std::string name;
  std::string op;
  std::string domain;
  std::string overload;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, AttributeProto> attributes;
  std::map<std::string, std::string> metadata;

  /// What tells functions apart.
  std::vector<std::string> callee() const { return {domain, op, overload}; }
};

struct GraphProto {
  std::string name;
  std::vector<NodeProto> nodes;
  std::vector<TensorProto> initializers;
  std::vector<ValueProto> inputs;
  std::vector<ValueProto> outputs;
  std::vector<SparseTensorProto> sparse_initializers;
};

struct FunctionProto {
  NodeProto call;  ///< Its name, its inputs and outputs, and the defaults of its attributes.
  std::vector<NodeProto> nodes;
  int64_t opset = 0;
};

struct ModelProto {
  GraphProto graph;
  int64_t opset = 0;                                            ///< Of the default domain.
  std::map<std::vector<std::string>, FunctionProto> functions;  ///< By `NodeProto::callee`.
  std::map<std::string, std::string> metadata;
  std::string producer;
  std::string domain;
  std::string description;
  int64_t version = 0;
  Bytes bytes;
  std::map<std::string, Bytes> external_files;  ///< By the location that the model gives.
};

/// External data is looked for beside `path`; a model given as bytes has none. If the bytes are something else
/// that people mistake for a model, the error says what.
ModelProto read_model(const Bytes& bytes, const std::optional<std::string>& path);

/// An unsupported element type is an `Error`.
DType dtype_of(int64_t type);
Tensor to_tensor(const TensorProto& proto);
Tensor to_tensor(const SparseTensorProto& proto);

}  // namespace treadle::onnx
