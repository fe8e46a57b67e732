#include "graph/tracking.h"

#include <algorithm>

namespace treadle {
namespace {

constexpr int64_t kMostElements = 64;
constexpr uint32_t kLargestExpression = 200;

Expr element_of(const Value& value, int64_t position) {
  if (value.constant) return {value.dtype(), value.constant->get(position)};
  return value.elements ? (*value.elements)[position] : Expr();
}

void mark_inlined(const Value& value) {
  if (value.is_inlined) *value.is_inlined = true;
}

Expr resolve_load(const Expr& e, const Values& inputs, const Facts& facts) {
  if (e->op != Op::Load) return e;
  const auto indices = as_ints(facts.simplify(e->args));
  const auto shape = as_ints(e->buffer->shape);
  if (!indices || !shape) return e;
  // An index out of range is in a branch that is not taken, or is an error for the run to report.
  if (!std::ranges::equal(*indices, *shape, [](int64_t index, int64_t size) { return index >= 0 && index < size; }))
    return e;
  const Value& source = *std::ranges::find(inputs, e->buffer, &Value::buffer);
  const Expr known = element_of(source, linearize(to_exprs(*indices), e->buffer->shape)->value.i);
  return known ? known : e;
}

std::optional<int64_t> small_count(const std::vector<Loop>& loops) {
  const auto count = as_ints(extents_of(loops)) ? as_int(count_of(loops)) : std::nullopt;
  return count <= kMostElements ? count : std::nullopt;
}

}  // namespace

Expr known_element(const Value& value, int64_t position) {
  mark_inlined(value);
  return element_of(value, position);
}

std::optional<Exprs> track(const Compute& compute, const Values& inputs, const Facts& facts) {
  const auto count = small_count(compute.axes);
  const auto steps = small_count(compute.reduction);
  if (count == 0) return Exprs();
  const auto is_known = [](const Value& input) { return input.constant || input.elements; };
  if (!count || !steps || compute.custom || compute.init || compute.routine ||
      (!inputs.empty() && std::ranges::none_of(inputs, is_known)))
    return std::nullopt;

  Exprs elements;
  for (int64_t position = 0; position < *count; ++position) {
    const Expr term = at_position(compute.axes, position)(compute.value);
    Expr element = identity_of(compute.reducer, term->dtype);
    for (int64_t step = 0; step < *steps && !element->has_load; ++step) {
      const Substitution at = at_position(compute.reduction, step);
      const Expr value = rewrite(at(term), [&](const Expr& e) { return resolve_load(e, inputs, facts); });
      element = facts.simplify(compute.reduction.empty() ? value : apply(compute.reducer, {element, value}));
    }
    elements.push_back(element->has_load || element->has_check || element->size > kLargestExpression ? Expr()
                                                                                                     : element);
  }
  if (std::ranges::any_of(elements, &Expr::get)) std::ranges::for_each(inputs, mark_inlined);
  return elements;
}

}  // namespace treadle
