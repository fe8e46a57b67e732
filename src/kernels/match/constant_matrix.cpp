#include "kernels/match/constant_matrix.h"

#include "arith/facts.h"
#include "ir/interpreter.h"
#include "ir/visit.h"

namespace treadle {
namespace {

/// The values of `e` in each iteration of the loops.
std::vector<int64_t> tabulate(const Expr& e, const std::vector<Loop>& loops) {
  const Buffer table = make_buffer("table", DType::I64, extents_of(loops));
  Interpreter interpreter;
  std::vector<int64_t> values(*as_int(product(table->shape)));
  interpreter.bind(table, values.data());
  interpreter.run(nest(loops, store(table, vars_of(loops), e)));
  return values;
}

}  // namespace

std::optional<ConstantMatrix> as_constant_matrix(const Expr& read, const std::vector<Loop>& features,
                                                 const std::vector<Loop>& reduced, const ConstantOf& constant_of) {
  if (read->op != Op::Load || !constant_of(read->buffer) || !as_ints(extents_of(features)) ||
      !as_ints(extents_of(reduced)))
    return std::nullopt;
  const Expr offset = Facts().inside(features).inside(reduced).simplify(offset_in(read->buffer, read->args));
  if (offset->has_load || offset->has_check) return std::nullopt;
  const Polynomial whole(offset);
  Polynomial along_k;
  for (const Term& term : whole.terms()) {
    if (uses_any(product(term.atoms), vars_of(reduced))) along_k = along_k + Polynomial(term);
  }
  const Expr rest = (whole - along_k).expr();
  if (!free_variables(block({nest(reduced, invoke("", {along_k.expr()})), nest(features, invoke("", {rest}))})).empty())
    return std::nullopt;
  return ConstantMatrix{constant_of(read->buffer), tabulate(rest, features), tabulate(along_k.expr(), reduced)};
}

}  // namespace treadle
