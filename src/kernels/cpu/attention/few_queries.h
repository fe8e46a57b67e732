#pragma once

// Attention for decoding: a few queries, and many keys that are read where they lie.

#include "ir/builder.h"
#include "ir/routine.h"
#include "target/target.h"

namespace treadle {

/// Whether an operand over these two loops has neighbours along `inner` next to each other in memory.
bool lies_along(const Expr& operand, const Loop& outer, const Loop& inner);

bool suits_few_queries(const routines::Attention& attention, const Target& target);

/// `query_by_query` is the definition, which runs again if a result is not finite.
void generate_few_queries(Builder& b, const routines::Attention& attention, const Stmt& query_by_query,
                          const Target& target);

}  // namespace treadle
