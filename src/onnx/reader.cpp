// The field numbers are those of onnx.proto.

#include "onnx/reader.h"

#include <algorithm>
#include <charconv>
#include <protozero/pbf_reader.hpp>

#include "onnx/external_files.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

using protozero::pbf_reader;
using Wire = protozero::pbf_wire_type;

// A field is matched by its number and its wire type together, so damaged bytes are never read as the wrong type.
constexpr uint32_t number(uint32_t field) { return protozero::tag_and_type(field, Wire::varint); }
constexpr uint32_t nested(uint32_t field) { return protozero::tag_and_type(field, Wire::length_delimited); }
constexpr uint32_t single(uint32_t field) { return protozero::tag_and_type(field, Wire::fixed32); }
constexpr uint32_t twice(uint32_t field) { return protozero::tag_and_type(field, Wire::fixed64); }

template <class T, class Range>
void append(std::vector<T>& items, const Range& range) {
  for (const auto item : range) items.push_back(item);
}

void read_pair(pbf_reader in, std::map<std::string, std::string>& pairs) {
  std::string key;
  std::string value;
  while (in.next()) {
    switch (in.tag_and_type()) {
      case nested(1): key = in.get_string(); break;
      case nested(2): value = in.get_string(); break;
      default: in.skip();
    }
  }
  pairs[key] = value;
}

void read_shape(pbf_reader in, std::vector<DimensionProto>& shape) {
  while (in.next(1, Wire::length_delimited)) {
    if (shape.size() == kMaxRank) fail("a value has more than {} dimensions, which is the limit", kMaxRank);
    DimensionProto& dimension = shape.emplace_back();
    for (pbf_reader field = in.get_message(); field.next();) {
      switch (field.tag_and_type()) {
        case number(1): dimension.size = field.get_int64(); break;
        case nested(2): dimension.name = field.get_string(); break;
        case nested(3): dimension.denotation = field.get_string(); break;
        default: field.skip();
      }
    }
  }
}

void read_tensor_type(pbf_reader in, ValueProto& value) {
  value.kind.clear();
  while (in.next()) {
    switch (in.tag_and_type()) {
      case number(1): value.type = in.get_int32(); break;
      case nested(2): read_shape(in.get_message(), value.shape.emplace()); break;
      default: in.skip();
    }
  }
}

void read_type(pbf_reader in, ValueProto& value) {
  while (in.next()) {
    const bool is_optional = in.tag_and_type() == nested(9);
    if (in.tag_and_type() == nested(1)) {
      read_tensor_type(in.get_message(), value);
    } else if ((is_optional || in.tag_and_type() == nested(4)) && !value.is_sequence &&
               !(is_optional && value.is_optional)) {
      (is_optional ? value.is_optional : value.is_sequence) = true;
      if (pbf_reader element = in.get_message(); element.next(1, Wire::length_delimited))
        read_type(element.get_message(), value);
    } else {
      if (in.tag() != 6)
        value.kind = in.tag() == 5 ? "a map" : in.tag() == 8 ? "a sparse tensor" : "a nest of sequences or optionals";
      in.skip();
    }
  }
}

ValueProto read_value(pbf_reader in) {
  ValueProto value;
  while (in.next()) {
    switch (in.tag_and_type()) {
      case nested(1): value.name = in.get_string(); break;
      case nested(2): read_type(in.get_message(), value); break;
      default: in.skip();
    }
  }
  return value;
}

std::optional<int64_t> read_default_opset(pbf_reader in) {
  std::string domain;
  int64_t version = 0;
  while (in.next()) {
    switch (in.tag_and_type()) {
      case nested(1): domain = in.get_string(); break;
      case number(2): version = in.get_int64(); break;
      default: in.skip();
    }
  }
  return domain.empty() || domain == "ai.onnx" ? std::optional(version) : std::nullopt;
}

class Reader {
 public:
  Reader(const Bytes& bytes, std::optional<std::string> path) : path_(std::move(path)) { model_.bytes = bytes; }

  ModelProto read() {
    bool has_graph = false;
    bool has_opsets = false;
    for (pbf_reader in(model_.bytes.data(), model_.bytes.size()); in.next();) {
      switch (in.tag_and_type()) {
        case nested(7):
          model_.graph = read_graph(in.get_message());
          has_graph = true;
          break;
        case nested(8):
          model_.opset = read_default_opset(in.get_message()).value_or(model_.opset);
          has_opsets = true;
          break;
        case nested(14): read_pair(in.get_message(), model_.metadata); break;
        case nested(25): {
          FunctionProto function = read_function(in.get_message());
          model_.functions.try_emplace(function.call.callee(), std::move(function));
          break;
        }
        case nested(2): model_.producer = in.get_string(); break;
        case nested(4): model_.domain = in.get_string(); break;
        case number(5): model_.version = in.get_int64(); break;
        case nested(6): model_.description = in.get_string(); break;
        default: in.skip();
      }
    }
    if (!has_graph) fail("not an ONNX model, or a truncated one: it holds no graph");
    if (!has_opsets) fail("the ONNX model is truncated or damaged: it names no opset");
    return std::move(model_);
  }

 private:
  /// A few bytes of the file can stand for hundreds in memory.
  void count_entry() {
    if (++entries_ > kMaxEntries)
      fail("the model has more than {} attributes, tensors, inputs and outputs, which is the limit", kMaxEntries);
  }

  ValueProto read_declaration(pbf_reader in) {
    count_entry();
    return read_value(in);
  }

  static void add_operand(std::vector<std::string>& names, std::string name) {
    if (std::ssize(names) == kMaxOperands)
      fail("a node has more than {} inputs or outputs, which is the limit", kMaxOperands);
    names.push_back(std::move(name));
  }

  Bytes read_external(std::map<std::string, std::string> fields) {
    const std::string& location = fields["location"];
    if (!path_) fail("its data is in the file {}, so the model has to be given by its path", quote(location));
    auto file = model_.external_files.find(location);
    if (file == model_.external_files.end())
      file = model_.external_files.emplace(location, read_file(find_external_file(*path_, location))).first;
    const auto field = [&](const char* key, uint64_t otherwise) {
      const std::string& text = fields[key];
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), otherwise);
      if (text.empty() || (error == std::errc() && end == text.data() + text.size())) return otherwise;
      fail("the {} of its data is {}, which is not a size", key, quote(text));
    };
    const uint64_t size = file->second.size();
    const uint64_t offset = field("offset", 0);
    const uint64_t length = field("length", size - std::min(offset, size));
    if (offset > size || length > size - offset) {
      fail("the file {} is truncated: it has {} bytes, but the data is {} bytes from offset {}", quote(location), size,
           length, offset);
    }
    return file->second.share(file->second.view().substr(offset, length));
  }

  TensorProto read_tensor(pbf_reader in) {
    count_entry();
    TensorProto tensor;
    std::map<std::string, std::string> external;
    bool is_external = false;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case number(1): tensor.shape.push_back(in.get_int64()); break;
        case nested(1): append(tensor.shape, in.get_packed_int64()); break;
        case number(2): tensor.type = in.get_int32(); break;
        case single(4): tensor.reals.push_back(in.get_float()); break;
        case nested(4): append(tensor.reals, in.get_packed_float()); break;
        case twice(10): tensor.reals.push_back(in.get_double()); break;
        case nested(10): append(tensor.reals, in.get_packed_double()); break;
        case number(5):
        case number(7):
        case number(11): tensor.integers.push_back(in.get_int64()); break;
        case nested(5):
        case nested(7):
        case nested(11): append(tensor.integers, in.get_packed_int64()); break;
        case nested(8): tensor.name = in.get_string(); break;
        case nested(9): {
          const protozero::data_view data = in.get_view();
          tensor.raw = model_.bytes.share({data.data(), data.size()});
          break;
        }
        case nested(13): read_pair(in.get_message(), external); break;
        case number(14): is_external = in.get_int64() == 1; break;
        default: in.skip();
      }
    }
    try {
      if (is_external) tensor.raw = read_external(external);
    } catch (const Error& error) {
      tensor.read_error = error.what();
    }
    return tensor;
  }

  SparseTensorProto read_sparse_tensor(pbf_reader in) {
    count_entry();
    SparseTensorProto tensor;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case nested(1): tensor.values = read_tensor(in.get_message()); break;
        case nested(2): tensor.indices = read_tensor(in.get_message()); break;
        case number(3): tensor.shape.push_back(in.get_int64()); break;
        case nested(3): append(tensor.shape, in.get_packed_int64()); break;
        default: in.skip();
      }
    }
    return tensor;
  }

  void read_attribute(pbf_reader in, NodeProto& node) {
    count_entry();
    std::string name;
    AttributeProto attribute;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case nested(1): name = in.get_string(); break;
        case single(2): attribute.real = in.get_float(); break;
        case number(3): attribute.integer = in.get_int64(); break;
        case nested(4): attribute.text = in.get_string(); break;
        case nested(5): attribute.tensor = read_tensor(in.get_message()); break;
        case nested(6): attribute.graph = std::make_shared<GraphProto>(read_graph(in.get_message())); break;
        case nested(9): attribute.texts.push_back(in.get_string()); break;
        case nested(14): read_type(in.get_message(), attribute.type.emplace()); break;
        case nested(21): attribute.reference = in.get_string(); break;
        case nested(22): attribute.sparse_tensor = read_sparse_tensor(in.get_message()); break;
        case single(7): attribute.reals.push_back(in.get_float()); break;
        case nested(7): append(attribute.reals, in.get_packed_float()); break;
        case number(8): attribute.integers.push_back(in.get_int64()); break;
        case nested(8): append(attribute.integers, in.get_packed_int64()); break;
        case number(20): {
          // A writer may leave out a value that is zero, but it always gives the type.
          const int64_t type = in.get_int64();
          if (type == 1) attribute.real = attribute.real.value_or(0);
          if (type == 2) attribute.integer = attribute.integer.value_or(0);
          if (type == 3) attribute.text = attribute.text.value_or("");
          break;
        }
        default: in.skip();
      }
    }
    node.attributes[name] = std::move(attribute);
  }

  NodeProto read_node(pbf_reader in) {
    if (++nodes_ > kMaxNodes) fail("the model has more than {} nodes, which is the limit", kMaxNodes);
    NodeProto node;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case nested(1): add_operand(node.inputs, in.get_string()); break;
        case nested(2): add_operand(node.outputs, in.get_string()); break;
        case nested(3): node.name = in.get_string(); break;
        case nested(4): node.op = in.get_string(); break;
        case nested(5): read_attribute(in.get_message(), node); break;
        case nested(7): node.domain = in.get_string(); break;
        case nested(8): node.overload = in.get_string(); break;
        case nested(9): read_pair(in.get_message(), node.metadata); break;
        default: in.skip();
      }
    }
    if (node.domain == "ai.onnx") node.domain.clear();
    return node;
  }

  FunctionProto read_function(pbf_reader in) {
    count_entry();
    FunctionProto function;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case nested(1): function.call.op = in.get_string(); break;
        case nested(4): add_operand(function.call.inputs, in.get_string()); break;
        case nested(5): add_operand(function.call.outputs, in.get_string()); break;
        case nested(7): function.nodes.push_back(read_node(in.get_message())); break;
        case nested(9): function.opset = read_default_opset(in.get_message()).value_or(function.opset); break;
        case nested(10): function.call.domain = in.get_string(); break;
        case nested(11): read_attribute(in.get_message(), function.call); break;
        case nested(13): function.call.overload = in.get_string(); break;
        default: in.skip();
      }
    }
    return function;
  }

  GraphProto read_graph(pbf_reader in) {
    if (++depth_ > kMaxNesting) fail("subgraphs are nested more than {} deep", kMaxNesting);
    GraphProto graph;
    while (in.next()) {
      switch (in.tag_and_type()) {
        case nested(1): graph.nodes.push_back(read_node(in.get_message())); break;
        case nested(2): graph.name = in.get_string(); break;
        case nested(5): graph.initializers.push_back(read_tensor(in.get_message())); break;
        case nested(11): graph.inputs.push_back(read_declaration(in.get_message())); break;
        case nested(12): graph.outputs.push_back(read_declaration(in.get_message())); break;
        case nested(15): graph.sparse_initializers.push_back(read_sparse_tensor(in.get_message())); break;
        default: in.skip();
      }
    }
    --depth_;
    return graph;
  }

  std::optional<std::string> path_;
  ModelProto model_;
  int64_t nodes_ = 0;
  int64_t entries_ = 0;
  int depth_ = 0;
};

/// What a file is, if it is one of the things that get passed for an ONNX model.
const char* lookalike(std::string_view bytes) {
  if (bytes.empty()) return "the file is empty";
  if (bytes.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer; fetch the real file with `git lfs pull`";
  if (bytes.starts_with("PK\x03\x04"))
    return "it is a zip archive, such as a PyTorch checkpoint (.pt); export the model with torch.onnx.export";
  if (bytes.size() > 1 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5) {
    return "it is a Python pickle, such as a PyTorch checkpoint (.pt); export the model with torch.onnx.export";
  }
  if (bytes.starts_with("\x89TDL")) return "it is an already compiled Treadle model (.tdl); load it instead";
  if (bytes.size() > 10 && bytes.substr(4, 6) == std::string_view("\0\0\0\0{\"", 6))
    return "it is a safetensors file, which holds weights but no graph";
  if (bytes.starts_with("<!") || bytes.starts_with("<html")) return "it is a web page; download the raw file";
  return nullptr;
}

}  // namespace

ModelProto read_model(const Bytes& bytes, const std::optional<std::string>& path) {
  if (const char* what = lookalike(bytes.view())) fail("not an ONNX model: {}", what);
  // Every writer starts with the IR version, which tells a cut-off model from some other file.
  const bool starts_right = bytes.view().starts_with('\x08');
  try {
    return Reader(bytes, path).read();
  } catch (const protozero::end_of_buffer_exception&) {
    if (starts_right)
      fail("the ONNX model is truncated: the file ends, after {} bytes, in the middle of its data", bytes.size());
  } catch (const protozero::exception&) {
    if (starts_right) fail("the ONNX model is damaged: it is not a valid protocol buffer");
  }
  fail("not an ONNX model: it is not a protocol buffer");
}

}  // namespace treadle::onnx
