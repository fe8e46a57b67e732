#include "ops/linear_algebra.h"

#include <algorithm>
#include <map>

#include "ir/printer.h"
#include "ops/elementwise.h"
#include "ops/factorization.h"
#include "ops/table.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

/// A letter's code, or for an axis of the ellipsis, its distance from the end of that, negated.
using Labels = std::vector<int>;

struct Labelled {
  Value value;
  Labels labels;
};

/// `rank` is that of the operand, or else `hidden` says how many axes an ellipsis stands for.
Labels parse_labels(std::string_view text, std::optional<int> rank, int hidden) {
  const size_t dots = text.find("...");
  const int letters = static_cast<int>(text.size()) - (dots == std::string_view::npos ? 0 : 3);
  if (rank && (dots == std::string_view::npos ? letters != *rank : letters > *rank))
    fail("the subscripts {} do not fit an operand with {} dimensions", quote(text), *rank);
  Labels labels;
  for (size_t i = 0; i < text.size(); i += i == dots ? 3 : 1) {
    if (i != dots && !std::isalpha(static_cast<unsigned char>(text[i])))
      fail("the subscripts {} are not all letters", quote(text));
    for (int axis = rank ? *rank - letters : hidden; i == dots && axis > 0; --axis) labels.push_back(-axis);
    if (i != dots) labels.push_back(text[i]);
  }
  return labels;
}

/// The product of one or two operands, summed over all their labels but `kept`.
Labelled contract(GraphBuilder& g, const std::vector<Labelled>& factors, const Labels& kept) {
  std::map<int, Expr> sizes;
  for (const auto& [value, labels] : factors) {
    for (int axis = 0; axis < value.rank(); ++axis) {
      Expr& size = sizes[labels[axis]];
      if (std::ranges::count(labels, labels[axis]) > 1) {
        g.require(eq(value.shape()[axis], value.shape()[std::ranges::find(labels, labels[axis]) - labels.begin()]),
                  "the axes of a diagonal of {} differ", {value.shape()});
      }
      size = size ? broadcast_shapes(g, {size}, {value.shape()[axis]})[0] : value.shape()[axis];
    }
  }
  Labels order = kept;
  for (const auto& [label, size] : sizes) {
    if (std::ranges::count(kept, label) == 0) order.push_back(label);
  }
  Exprs extents;
  for (int label : order) extents.push_back(sizes.at(label));
  const auto term = [&](Indices i, Indices k) {
    const Exprs all = joined(i, k);
    Expr result;
    for (const auto& [value, labels] : factors) {
      Exprs at;
      for (int axis = 0; axis < value.rank(); ++axis) {
        const auto position = std::ranges::find(order, labels[axis]) - order.begin();
        at.push_back(broadcast_indices(g, {value.shape()[axis]}, {extents[position]}, {all[position]})[0]);
      }
      const Expr element = cast(accumulator_type(value.dtype()), value(at));
      result = result ? result * element : element;
    }
    return result;
  };
  const int rank = static_cast<int>(kept.size());
  if (order == kept) return {g.compute("einsum", extents, [&](Indices i) { return term(i, {}); }), kept};
  return {g.reduce("einsum", part(extents, 0, rank), Op::Add, part(extents, rank), term), kept};
}

}  // namespace

Value einsum(GraphBuilder& g, std::string_view equation, const Values& operands) {
  require_numeric(operands[0]);
  require_same_dtype(operands);
  std::string text(equation);
  std::erase(text, ' ');
  const size_t arrow = text.find("->");
  const std::string left = text.substr(0, arrow) + ",";
  if (std::ranges::count(left, ',') != std::ssize(operands))
    fail("the equation {} does not have {} operands", quote(equation), operands.size());
  std::vector<Labelled> terms;
  std::map<int, int> counts;
  for (size_t start = 0; const Value& operand : operands) {
    const size_t end = left.find(',', start);
    terms.push_back({operand, parse_labels(std::string_view(left).substr(start, end - start), operand.rank(), 0)});
    for (int label : terms.back().labels) ++counts[label];
    start = end + 1;
  }
  Labels result;
  if (arrow != std::string::npos) {
    result = parse_labels(text.substr(arrow + 2), {}, counts.empty() ? 0 : -counts.begin()->first);
  } else {
    for (const auto& [label, count] : counts) {
      if (label < 0 || count == 1) result.push_back(label);
    }
  }
  for (int label : result) {
    if (!counts.contains(label) || std::ranges::count(result, label) > 1)
      fail("the result of {} repeats a letter, or has one that no operand has", quote(equation));
  }
  Labelled so_far = terms[0];
  for (size_t next = 1; next + 1 < terms.size(); ++next) {
    const auto is_needed = [&](int label) {
      return std::ranges::count(result, label) > 0 ||
             std::any_of(terms.begin() + static_cast<ptrdiff_t>(next) + 1, terms.end(),
                         [&](const Labelled& t) { return std::ranges::count(t.labels, label) > 0; });
    };
    Labels kept;
    for (const Labels* labels : {&so_far.labels, &terms[next].labels})
      std::ranges::copy_if(*labels, std::back_inserter(kept),
                           [&](int label) { return is_needed(label) && std::ranges::count(kept, label) == 0; });
    so_far = contract(g, {so_far, terms[next]}, kept);
  }
  return astype(g, contract(g, terms.size() == 1 ? terms : std::vector{so_far, terms.back()}, result).value,
                operands[0].dtype());
}

Value determinant(GraphBuilder& g, const Value& x) {
  require_float(x);
  require_rank_at_least(x, 2);
  const Expr& n = x.shape().back();
  require_shape(g, x, replaced(x.shape(), x.rank() - 2, n));
  const Values lu = lu_factor(g, astype(g, x, DType::F64));
  const Value product = g.reduce("determinant", part(x.shape(), 0, -2), Op::Mul, {n}, [&](Indices i, Indices k) {
    const Expr pivot = lu[0](joined(i, {k[0], k[0]}));
    return select(eq(lu[1](joined(i, k)), k[0]), pivot, -pivot);
  });
  return astype(g, product, x.dtype());
}

std::span<const TableRow> linear_algebra_rows() {
  static constexpr TableRow kRows[] = {row<determinant>("determinant")};
  return kRows;
}

}  // namespace treadle::ops
