#include "ir/routine.h"

namespace treadle {
namespace {

template <class T>
void append(std::vector<T*>& pointers, T& field) {
  pointers.push_back(&field);
}

template <class T>
void append(std::vector<T*>& pointers, std::vector<T>& fields) {
  for (T& field : fields) pointers.push_back(&field);
}

template <class T, class... Fields>
std::vector<T*> pointers_to(Fields&... fields) {
  std::vector<T*> pointers;
  (append(pointers, fields), ...);
  return pointers;
}

constexpr auto kLoops = [](auto&... fields) { return pointers_to<Loop>(fields...); };
constexpr auto kExprs = [](auto&... fields) { return pointers_to<Expr>(fields...); };

RoutineFields fields(routines::PackMask& r) { return {kLoops(r.axes), kExprs(r.condition), kExprs(r.words, r.counts)}; }

RoutineFields fields(routines::Compact& r) {
  return {kLoops(r.axes), kExprs(r.values), kExprs(r.results, r.words, r.counts)};
}

RoutineFields fields(routines::Scan& r) { return {kLoops(r.axes), kExprs(r.terms), kExprs(r.results, r.outputs)}; }

RoutineFields fields(routines::Rank& r) { return {kLoops(r.axes), kExprs(r.key), kExprs(r.result, r.count)}; }

RoutineFields fields(routines::Suppress& r) {
  return {kLoops(r.axes), kExprs(r.box), kExprs(r.result, r.threshold, r.most_kept, r.candidates)};
}

RoutineFields fields(routines::SparseRow& r) {
  return {kLoops(r.block_row, r.entry, r.row_in_block, r.column_in_block, r.columns),
          kExprs(r.first_entry, r.block_column, r.weight, r.dense), kExprs(r.row)};
}

RoutineFields fields(routines::Attention& r) {
  Expr* const bounds[] = {&r.query_count, &r.first_key, &r.end_key};
  std::vector<Expr*> operands = kExprs(r.q, r.k, r.v, r.logit);
  for (Expr* bound : bounds) {
    if (*bound) operands.push_back(bound);
  }
  return {kLoops(r.heads, r.query, r.key, r.head_dim, r.value_dim), operands, kExprs(r.result, r.score)};
}

}  // namespace

RoutineFields fields_of(Routine& routine) {
  return std::visit([](auto& definition) { return fields(definition); }, routine.definition);
}

std::vector<Loop> axes_of(Routine routine) {
  std::vector<Loop> axes;
  for (const Loop* axis : fields_of(routine).axes) axes.push_back(*axis);
  return axes;
}

Exprs operands_of(Routine routine) {
  Exprs operands;
  for (const Expr* operand : fields_of(routine).operands) operands.push_back(*operand);
  return operands;
}

}  // namespace treadle
