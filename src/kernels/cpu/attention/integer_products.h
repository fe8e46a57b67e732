#pragma once

// Attention's two products on int16 codes. It rounds what the float kernel has packed, and fills that kernel's buffers.
//
// Each query and each key has a scale. So has each key's value, and that scale moves into the key's weight. A key that
// a mask hides therefore has no part in any scale, whatever it holds.

#include "kernels/cpu/gemm/rounding.h"
#include "kernels/cpu/gemm/tile.h"

namespace treadle {

struct KeyRange {
  Expr first;
  Expr count;
};

class IntegerProducts {
 public:
  /// The instruction, if this attention gains by it.
  static const MatrixInstruction* instruction_for(const routines::Attention& a, Precision precision,
                                                  const Target& target);

  IntegerProducts(Builder& b, const MatrixInstruction& instruction, const routines::Attention& a,
                  const TileShape& qk_tile, const TileShape& pv_tile);

  /// `keys` is (panel, head_dim, key) and `values` is (panel, key, value_dim), where all values are finite.
  void open_head(const Buffer& keys, const Buffer& values);
  /// Rounds one panel of keys, and their values.
  void round_panel(const Expr& panel);
  void finish_head();

  /// Rounds `count` queries. `queries` has been filled for at least one row more, and for at least 8.
  void open_block(const Buffer& queries, const Expr& count, const Expr& longest_chunk);
  /// Fills `count` rows of `scores` for a chunk of keys, which starts a panel.
  void multiply_keys(const Buffer& queries, const Buffer& scores, const Expr& count, const KeyRange& chunk);
  /// Rounds the weights that the softmax has left in a row of `scores`.
  void round_weights(const Buffer& scores, const Expr& row, const KeyRange& chunk);
  /// Fills some rows of `results` for a panel of values.
  void multiply_values(const Buffer& results, const Expr& panel, const Expr& first, int height, const KeyRange& chunk);

 private:
  void round_values(const Expr& first_key, const Expr& count);
  void redo_non_finite(const Buffer& queries, const Buffer& scores, const Expr& count, const KeyRange& chunk);

  Builder& b_;
  MatrixInstruction instruction_;
  TileShape qk_tile_;
  TileShape pv_tile_;
  int64_t head_dim_;
  // Of the head.
  Expr key_count_;
  Buffer keys_;
  Buffer values_;
  Buffer key_words_;
  Buffer value_words_;
  Buffer value_scales_;
  Expr has_large_keys_;
  // Of the block of queries.
  Buffer query_words_;
  Expr has_large_;
  Buffer weight_words_;
  Buffer weight_scales_;
};

}  // namespace treadle
