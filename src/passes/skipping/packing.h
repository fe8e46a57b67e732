#pragma once

// Of `groups` by `rows` rows, only some are kept. A packed value holds just those, in order, on its first axis. The
// nodes that work row by row are written again over that axis, and the others read them through tables.

#include "passes/skipping/editor.h"
#include "passes/skipping/row_layout.h"

namespace treadle {

class Packing {
 public:
  /// The new nodes that belong to no other have the origin of `model`.
  Packing(Editor& editor, const Node& model, const Expr& groups, const Expr& rows);

  const Loop group;
  const Loop row;

  /// Inside the two loops.
  const Facts& facts() const { return facts_; }
  /// The variable of `group`, or 0 if there is only one.
  Expr current_group() const { return is_int(group.extent, 1) ? 0 : group.var; }

  // Finding the rows.

  /// Null if the value is not known to hold the rows.
  const RowLayout* layout_of(const Buffer& buffer) const;
  void set_layout(const Buffer& buffer, const Digit& of_group, const Digit& of_row);
  /// Whether a read stays in the current group and in row `at`. The first such read of a value shows its layout.
  bool reads_row(const Expr& read, const Loop& at, const Facts& facts);
  /// A Compute node for the current row, with the rest of its result for axes. Null if it cannot be packed.
  const Compute* for_one_row(const Node& node);

  // Packing them.

  /// Adds the tables. `is_kept` is in terms of `group` and `row`.
  void keep(const Expr& is_kept, const std::string& name);
  const Expr& count() const { return count_; }
  /// How many rows are kept before this one. The row may be the end of the group.
  Expr slot_of(const Expr& in_group, const Expr& at) const { return slots_({in_group * row.extent + at}); }
  Expr row_in(const Expr& slot) const { return rows_({slot}); }

  bool is_packed(const Buffer& buffer) const { return packed_.contains(buffer); }
  void set_packed(const Buffer& buffer, const Value& packed) { packed_[buffer] = packed; }
  void pack(const Node& node);
  /// Replaces each read of row `at` by one of `slot`. With `gathers`, values that are not packed get a packed copy.
  Expr with_packed_reads(const Expr& e, const Loop& at, const Expr& slot, const Facts& facts, bool gathers);
  /// Makes a node that is not packed take some of its flat reads from packed values. A row that is not kept gives 0.
  void unpack_into(const Node& node, const Exprs& reads);

 private:
  bool shares_matrices(const Compute& product);
  Value add_packed(const Node& model, const OpKind& op, Compute compute, const Loop& slot, const std::string& name);
  const Value& gathered(const Buffer& buffer);

  Editor& editor_;
  const Node& model_;
  Facts facts_;
  std::unordered_map<Buffer, RowLayout> layouts_;
  std::unordered_map<const Node*, std::optional<Compute>> opened_;
  std::unordered_map<Buffer, Value> packed_;
  std::unordered_map<Buffer, Value> copies_;
  Expr count_;
  Value slots_;
  Value groups_;
  Value rows_;
};

}  // namespace treadle
