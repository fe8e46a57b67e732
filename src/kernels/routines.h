#pragma once
// A generator for each kind of routine that is a kernel by itself. Each writes the kernel's body.

#include "ir/builder.h"
#include "ir/stage.h"
#include "schedule/choices.h"
#include "support/target.h"

namespace treadle {

// They take a routine that is `flattened`.
void generate_pack_mask(Builder& b, const Routine& routine, const Target& target);
void generate_compaction(Builder& b, const Routine& routine, const Target& target);
void generate_scan(Builder& b, const Routine& routine, const Target& target);
void generate_rank(Builder& b, const Routine& routine, const Target& target);
void generate_suppression(Builder& b, const Routine& routine, const Target& target);

void generate_attention(Builder& b, const Routine& routine, const Stmt& query_by_query, const Target& target,
                        Choices& choices);

}  // namespace treadle
