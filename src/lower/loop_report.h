#pragma once

// What `td.explain` says of a kernel's loops. The verdicts come from the vectorizer itself.

#include "ir/stmt.h"

namespace treadle {

/// Text that says whether the kernel uses threads, and for each vectorized or innermost loop whether it runs in
/// vectors, why not, and what each of its accesses costs. It starts with `title`.
std::string report_on_loops(const std::string& title, const Kernel& kernel, int lanes);

/// A sentence for each loop that is marked as vectorized, and will stay scalar.
std::vector<std::string> refused_vectors(const Kernel& kernel, int lanes);

}  // namespace treadle
