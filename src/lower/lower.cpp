#include "lower/lower.h"

#include "arith/facts.h"
#include "arith/long_sums.h"
#include "ir/verifier.h"
#include "ir/visit.h"
#include "support/error.h"

namespace treadle {
namespace {

struct Pass {
  const char* name;
  Kernel (*run)(const Kernel&, const Target&);
};

template <Kernel (*Run)(const Kernel&)>
Kernel for_any_target(const Kernel& kernel, const Target& /*target*/) {
  return Run(kernel);
}

/// Code without loops, such as most host programs, has no indices to gain on.
Kernel simplify_kernel(const Kernel& kernel) {
  return has_loop(kernel.body) ? with_body(kernel, simplify(kernel.body)) : kernel;
}

Kernel cut_sums(const Kernel& kernel) { return with_body(kernel, cut_long_sums(kernel.body)); }

constexpr Pass kLowering[] = {
    {"fuse-multiply-adds", for_any_target<fuse_multiply_adds>},
    {"flatten-buffers", for_any_target<flatten_buffers>},
    {"unroll", for_any_target<unroll_loops>},
    {"simplify", for_any_target<simplify_kernel>},
    {"vectorize", [](const Kernel& kernel, const Target& target) { return vectorize_loops(kernel, target.lanes()); }},
    {"cut-long-sums", for_any_target<cut_sums>},
    {"spell-out-dots", spell_out_dots},
    {"widen-half-floats", for_any_target<widen_half_floats>},
    {"expand-math", for_any_target<expand_math>},
};

void blame_a_pass(Kernel kernel, const Target& target) {
  for (const Pass& pass : kLowering) {
    kernel = pass.run(kernel, target);
    try {
      verify(kernel);
    } catch (const Error& error) {
      bug("after the pass {}: {}", pass.name, error.what());
    }
  }
}

}  // namespace

Kernel lower_until_vectors(const Kernel& kernel) {
  Kernel result = kernel;
  for (const Pass* pass = kLowering; std::string_view(pass->name) != "vectorize"; ++pass)
    result = pass->run(result, {});
  return result;
}

Kernel lower(const Kernel& kernel, const Target& target) {
  Kernel result = kernel;
  for (const Pass& pass : kLowering) result = pass.run(result, target);
  try {
    verify(result);
  } catch (const Error&) {
    blame_a_pass(kernel, target);
    throw;
  }
  return result;
}

}  // namespace treadle
