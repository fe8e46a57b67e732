#pragma once

// ONNX's sequences and optionals. They exist only while importing: the graph sees tensors.

#include <unordered_map>

#include "graph/builder.h"

namespace treadle::onnx {

/// A row of a layout is an item's offset in the data, its rank, and its dimensions.
constexpr int kLayoutWidth = 10;

/// An optional tensor is a sequence of one.
struct Container {
  bool is_sequence = true;
  bool is_optional = false;
  DType dtype = DType::F32;
  int rank = -1;  ///< Of the items, if it is known. Reading an item of another rank is an error.
  /// The items, if their number is fixed. Otherwise they are packed into `data` and `layout`.
  std::optional<Values> items;
  Value data;
  Value layout;
  Value present;  ///< A bool; null means true.

  static Container of(Values items, DType dtype);

  Expr length() const { return items ? Expr(items->size()) : layout.shape()[0]; }

  /// The data, the layout, and whether it is present: how it passes into a branch, a loop or a model.
  Values packed(GraphBuilder& g) const;
  Container repacked(std::span<const Value> parts) const;
  /// The names of those three, as inputs or outputs.
  std::vector<std::string> part_names(const std::string& name) const;

  // A negative position counts from the end.
  Value at(GraphBuilder& g, const Expr& position) const;
  Container inserted(GraphBuilder& g, const Expr& position, const Value& item) const;
  Container erased(GraphBuilder& g, const Expr& position) const;
};

/// Each container goes by a value that stands in for it.
class Containers {
 public:
  Value add(Container container);
  /// Null if `value` is a tensor.
  const Container* find(const Value& value) const;

  /// Each container as its three parts.
  Values flatten(GraphBuilder& g, const Values& values) const;
  /// The reverse, for values of the kinds of `models`. It takes those from the front of `parts`.
  Values gather(const Values& models, Values& parts);

 private:
  std::unordered_map<Buffer, Container> containers_;
};

}  // namespace treadle::onnx
