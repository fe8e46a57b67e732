#pragma once

// ONNX's sequences and optionals. They exist only while importing: the graph sees tensors.

#include <unordered_map>

#include "graph/builder.h"

namespace treadle::onnx {

/// A row of a layout is an item's offset in the data, its rank, and its dimensions.
constexpr int kLayoutWidth = 10;

/// The row for an item of this shape.
Exprs layout_row(const Expr& offset, const Exprs& shape);

/// An optional tensor is a sequence of one.
struct Container {
  bool is_sequence = true;
  bool is_optional = false;
  DType dtype = DType::F32;
  int rank = -1;  ///< Of the items, if it is known. Reading an item of another rank is an error.
  /// The items, if their number is fixed. Otherwise, or as well, they are packed into `data` and `layout`.
  std::optional<Values> items;
  Value data;
  Value layout;
  Value present;  ///< A bool; null means true.

  /// Empty, or for each axis the size that all the items have on it, or null. Then they all have `rank`.
  Exprs sizes;
  /// The rows of `layout` that are in use, so that erasing at either end copies nothing. A null `count` means all.
  Expr first = 0;
  Expr count;

  static Container of(Values items, DType dtype);

  Expr length() const { return items ? Expr(items->size()) : count ? count : layout.shape()[0]; }

  /// The data, the layout, and whether it is present: how it passes into a branch, a loop or a model.
  Values packed(GraphBuilder& g) const;
  /// The same items, in a `data` and a `layout` with no unused rows.
  Container compacted(GraphBuilder& g) const;
  /// A container of this kind that holds those three.
  Container repacked(std::span<const Value> parts) const;
  /// The names of those three, as inputs or outputs.
  std::vector<std::string> part_names(const std::string& name) const;

  // A negative position counts from the end.
  Value at(GraphBuilder& g, const Expr& position) const;
  Container inserted(GraphBuilder& g, const Expr& position, const Value& item) const;
  Container erased(GraphBuilder& g, const Expr& position) const;
  /// With the items of `more` at the end. A loop that carries the sequence does this in place.
  Container extended(GraphBuilder& g, const Container& more) const;
};

/// Each container goes by a value that stands in for it.
class Containers {
 public:
  Value add(Container container);
  /// Null if `value` is a tensor.
  const Container* find(const Value& value) const;

  /// If `value` stands for a fixed number of items, packs them in `g`, once for all their later readers.
  void pack(GraphBuilder& g, const Value& value);

  /// Each container as its three parts.
  Values flatten(GraphBuilder& g, const Values& values) const;
  /// The reverse, for values of the kinds of `models`. It takes those from the front of `parts`.
  Values gather(const Values& models, Values& parts);

 private:
  std::unordered_map<Buffer, Container> containers_;
};

}  // namespace treadle::onnx
