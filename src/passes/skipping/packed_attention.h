#pragma once

// Attention over packed tokens. Each sequence becomes a head's own range of them, and masks and biases get the tokens'
// positions from a table.

#include "passes/skipping/masks.h"
#include "passes/skipping/packing.h"

namespace treadle {

/// Which keys an attention hides from all its queries, by data.
Expr padding_of(const StandardAttention& attention, const Editor& editor);

/// An attention for the current sequence, whose heads are the rest of its own.
struct SequenceAttention : routines::Attention {
  Digit sequences;  ///< Among the heads that it had.
  Facts facts;
  Expr padding;  ///< False unless its keys may be the tokens.
  Expr visible;
  bool packs_queries = false;
  bool packs_keys = false;
};

/// Queries that are as many as the tokens get the loop `tokens.row`, and such keys get `key`.
std::optional<SequenceAttention> open_attention(Editor& editor, const Packing& tokens, const Loop& key,
                                                const Node& node, const Digit& sequences);

/// Whether some query of the current sequence may see no key. For a token that `is_needed`, its own key stands for all.
Expr has_blind_query(Editor& editor, const Packing& tokens, const Node& node, const SequenceAttention& a,
                     const Expr& is_needed);

/// Writes the node again, once `tokens` has its tables. Returns its result.
Buffer pack_attention(Editor& editor, Packing& tokens, const Node& node, SequenceAttention a);

}  // namespace treadle
