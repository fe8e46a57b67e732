#include "passes/skipping/editor.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "ops/attention.h"
#include "support/limits.h"
#include "support/text.h"

namespace treadle {
namespace {

constexpr int kMostExpansions = 96;
/// As a tree. A gather repeats its index many times in its checks, so this is a few dozen operations.
constexpr uint32_t kLargestExpansion = 3000;
constexpr uint32_t kLargestDefinition = 400;

Stmt code_in(const Node& node) {
  if (const auto* bind = node.as<Bind>()) return invoke("", {bind->value});
  if (const auto* require = node.as<Require>()) return invoke("", {require->check});
  Stmts code;
  for (const Value& output : node.outputs) code.push_back(invoke("", output.shape()));
  if (const auto* compute = node.as<Compute>()) code.push_back(code_of(*compute));
  if (const auto* loops = node.as<Loops>()) {
    for (const Stage& stage : loops->stages) code.insert(code.end(), {code_of(stage), code_of(stage.routine)});
  }
  return block(code);
}

/// `arange` marks its positions as data, since arithmetic on them might overflow. That of a mask does not: it takes at
/// most one product, with a size or a small number.
Expr with_plain_positions(const Expr& e, bool may_multiply = true) {
  if (!e->may_wrap || e->size > kLargestDefinition * 4) return e;
  if (e->op == Op::Cast && e->dtype == DType::I64 && e[0]->op == Op::Cast && e[0]->dtype == DType::U64 &&
      e[0][0]->dtype == DType::I64)
    return with_plain_positions(e[0][0], may_multiply);
  const auto is_small = [](const Expr& factor) {
    return factor->op == Op::Var ? factor->sort == Sort::Size : std::abs(as_int(factor).value_or(kMaxSize)) <= 1 << 16;
  };
  const bool multiplies = e->op == Op::Mul && e->dtype == DType::I64;
  if (multiplies && !(may_multiply && (is_small(e[0]) || is_small(e[1])))) return e;
  Exprs args = e->args;
  for (Expr& arg : args) arg = with_plain_positions(arg, e->dtype != DType::I64 || (may_multiply && !multiplies));
  return with_args(e, std::move(args));
}

/// If `e` sees a loop only through a quotient, as a mask sees a loop over batches and heads, a table needs only that.
Expr divisor_of(const Expr& e, const Loop& loop) {
  Expr quotient;
  visit(e, [&](const Expr& part) {
    if (part->op == Op::Div && part[0].is(loop.var) && as_int(part[1])) quotient = part;
  });
  if (!quotient) return 1;
  const Expr rest = rewrite(e, [&](const Expr& part) { return same(part, quotient) ? variable("") : part; });
  return uses(rest, loop.var) ? 1 : quotient[1];
}

}  // namespace

Editor::Editor(Graph graph) : graph_(std::move(graph)), standard_variables_(3 * kMaxRank) {
  for (Expr& var : standard_variables_) var = variable("i");
  for (const Value& input : graph_.inputs) values_[input.buffer] = input;
  for (const Output& output : graph_.outputs) values_[output.value.buffer] = output.value;
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    const Node& node = graph_.nodes[i];
    for (const Value& input : node.inputs) values_[input.buffer] = input;
    // A binding can move up only with the checks that follow it.
    bool can_move = node.as<Bind>() && is_early(node.as<Bind>()->value);
    for (size_t next = i + 1; can_move && next < graph_.nodes.size() && graph_.nodes[next].as<Require>(); ++next)
      can_move = is_early(graph_.nodes[next].as<Require>()->check);
    if (!can_move) std::ranges::copy(bound_symbols(node), std::back_inserter(late_symbols_));
    note_results(node);
  }
}

void Editor::note_results(const Node& node) {
  const auto is_late = [&](const Value& input) { return !is_early(input.buffer); };
  bool comes_late = std::ranges::any_of(node.inputs, is_late) || node.has(Trait::Contraction) || is_attention(node) ||
                    !node.definition.bodies().empty() || node.has(Trait::TrustsIndices);
  if (!comes_late)
    visit_exprs(code_in(node), [&](const Expr& e) {
      comes_late |= e->op == Op::Call || (e->op == Op::Var && uses_any(e, late_symbols_));
    });
  for (const Value& output : node.outputs) {
    values_.try_emplace(output.buffer, output);
    producers_[output.buffer] = &node;
    if (comes_late) late_.insert(output.buffer);
  }
}

const Node* Editor::producer(const Buffer& buffer) const {
  const auto found = producers_.find(buffer);
  return found == producers_.end() ? nullptr : found->second;
}

bool Editor::is_early(const Expr& e) const {
  return !e->has_call && !uses_any(e, late_symbols_) &&
         std::ranges::all_of(loads_in(e), [&](const Expr& read) { return is_early(read->buffer); });
}

std::vector<std::string> Editor::inputs_behind(const Expr& e) const {
  std::vector<Buffer> open = free_buffers(invoke("", {e}));
  std::unordered_set<Buffer> seen;
  std::set<std::string> names;
  while (!open.empty()) {
    const Buffer buffer = open.back();
    open.pop_back();
    if (!seen.insert(buffer).second || constant(buffer)) continue;
    const Node* node = producer(buffer);
    if (!node) names.insert(buffer->name);
    for (const Value& input : node ? node->inputs : Values()) open.push_back(input.buffer);
  }
  return {names.begin(), names.end()};
}

Expr Editor::definition_of(const Expr& read) const {
  const Node* node = read->op == Op::Load ? producer(read->buffer) : nullptr;
  if (!node || !node->has(Trait::Elementwise) || !is_plain(*node)) return {};
  const Compute& compute = *node->as<Compute>();
  return Substitution(vars_of(compute.axes), read->args)(compute.value);
}

Expr Editor::expand(const Expr& e, const std::function<bool(const Expr&, const Expr&)>& is_wanted) const {
  int left = kMostExpansions;
  std::unordered_multimap<uint64_t, std::pair<Expr, Expr>> done;
  const ExprRewriter expander = [&](const Expr& read) {
    if (read->op != Op::Load) return read;
    for (auto [known, end] = done.equal_range(read->hash); known != end; ++known) {
      if (same(known->second.first, read)) return known->second.second;
    }
    const Expr definition = left > 0 && read->size <= kLargestDefinition ? definition_of(read) : Expr();
    Expr result = read;
    if (definition && is_wanted(read, definition)) {
      --left;
      result = rewrite(definition, expander);
      if (result->size > kLargestExpansion) result = read;
    }
    return done.emplace(read->hash, std::pair(read, result))->second.second;
  };
  return rewrite(e, expander);
}

Expr Editor::through_views(const Expr& e) const {
  return expand(e, [&](const Expr& read, const Expr&) {
    const Node& node = *producer(read->buffer);
    return node.has(Trait::View) && node.as<Compute>()->order.empty() && node.attributes.empty();
  });
}

Expr Editor::formula_for(const Expr& read) const {
  const Tensor* tensor = read->op == Op::Load ? constant(read->buffer) : nullptr;
  if (!tensor || tensor->count() == 0 || read->has_check ||
      (tensor->dtype != DType::Bool && tensor->dtype != DType::I64))
    return {};
  const int64_t first = tensor->get(0).i;
  const int64_t step = tensor->dtype == DType::I64 && tensor->count() > 1 && tensor->get(1).i != first ? 1 : 0;
  if (first < -kMaxSize || first > kMaxSize) return {};
  for (int64_t i = 0; i < tensor->count(); ++i) {
    if (tensor->get(i).i != first + (i * step)) return {};
  }
  return step == 0 ? Expr(tensor->dtype, tensor->get(0)) : linearize(read->args, read->buffer->shape) + first;
}

Expr Editor::resolve(const Expr& e, const Facts& facts) const {
  // Each step is simplified by itself, since the indices of exporters' masks hold checks that repeat them many times.
  int left = kMostExpansions;
  const ExprRewriter resolver = [&](const Expr& read) {
    if (read->op != Op::Load || !is_early(read->buffer)) return read;
    const Expr simple = facts.simplify(with_plain_positions(read));
    const Expr definition = --left <= 0 ? Expr() : constant(read->buffer) ? formula_for(simple) : definition_of(simple);
    const Expr result = definition ? facts.simplify(rewrite(definition, resolver)) : simple;
    return result->size <= kLargestDefinition ? result : simple;
  };
  return facts.simplify(with_plain_positions(rewrite(e, resolver)));
}

const Compute& Editor::flat(const Node& node) {
  const auto [entry, is_new] = flat_.try_emplace(&node, *node.as<Compute>());
  Compute& compute = entry->second;
  if (!is_new) return compute;
  compute.value = through_views(compute.value);
  compute.value = simplify_term(compute, facts().inside(compute.axes).inside(compute.reduction));
  return compute;
}

Node Editor::make_node(const Node& model, const OpKind& op, const Values& outputs,
                       decltype(Node::definition) definition) {
  Node node{op, {}, outputs, std::move(definition), model.origin, model.attributes};
  const std::vector<Buffer> temporaries = node.as<Loops>() ? node.as<Loops>()->temporaries : std::vector<Buffer>();
  for (const Buffer& buffer : free_buffers(code_in(node))) {
    if (std::ranges::count(outputs, buffer, &Value::buffer) == 0 && std::ranges::count(temporaries, buffer) == 0)
      node.inputs.push_back(values_.at(buffer));
  }
  return node;
}

Value Editor::add(const Node& model, const OpKind& op, Compute compute, const std::string& name) {
  // Loop variables have to be newer than the symbols in their extents.
  Substitution renewed;
  for (std::vector<Loop>* loops : {&compute.axes, &compute.reduction}) {
    for (Loop& loop : *loops) {
      const Expr fresh = variable(loop.var->text);
      renewed.set(std::exchange(loop.var, fresh), fresh);
    }
  }
  compute = rewrite_exprs(compute, [&](const Expr& e) { return e->op == Op::Var ? renewed(e) : e; });
  Value result{make_buffer(name.empty() ? op.name() : name, compute.value->dtype, extents_of(compute.axes))};
  note_results(added_.emplace_back(make_node(model, op, {result}, std::move(compute))));
  return result;
}

void Editor::add(const Node& model, const OpKind& op, const Values& outputs, Loops loops) {
  note_results(added_.emplace_back(make_node(model, op, outputs, std::move(loops))));
}

Expr Editor::add_size(const Node& model, const std::string& name, const Expr& value, const Expr& most) {
  Expr symbol = variable(name, DType::I64, Sort::Size);
  added_.push_back(make_node(model, "bind", {}, Bind{symbol, value}));
  graph_.facts.assume(symbol <= most);
  return symbol;
}

Expr Editor::tabulate(const Node& model, const std::string& name, const Expr& e, std::span<const Loop> loops) {
  return tabulate(model, name, e, loops, Op::Add, {});
}

Expr Editor::tabulate(const Node& model, const std::string& name, const Expr& e, std::span<const Loop> loops,
                      Op reducer, std::vector<Loop> folded) {
  Compute table{.reduction = std::move(folded), .reducer = reducer, .value = e};
  Exprs at;
  for (const Loop& loop : loops) {
    if (!uses(e, loop.var)) continue;
    const Expr divisor = divisor_of(e, loop);
    table.axes.push_back({loop.var, facts().simplify(ceil_div(loop.extent, divisor))});
    at.push_back(loop.var / divisor);
    if (!is_int(divisor, 1))
      table.value = rewrite(table.value, [&](const Expr& part) { return same(part, at.back()) ? loop.var : part; });
  }
  for (Loop& loop : table.reduction) loop.mark = LoopMark::Reduction;
  table.order.resize(table.axes.size());
  std::iota(table.order.begin(), table.order.end(), 0);

  Exprs parts = {e, static_cast<int>(reducer)};
  for (const std::vector<Loop>* each : {&table.axes, &table.reduction}) {
    for (const Loop& loop : *each) parts.insert(parts.end(), {loop.var, loop.extent, static_cast<int>(loop.mark)});
  }
  const Expr key = make_expr({.op = Op::Call, .args = parts});
  for (auto [known, end] = tables_.equal_range(key->hash); known != end; ++known) {
    if (same(known->second.key->args, parts)) return known->second.read;
  }
  return tables_.emplace(key->hash, Table{key, add(model, name, std::move(table))(at)})->second.read;
}

std::vector<Loop> Editor::standard_loops(const Exprs& extents, size_t first) const {
  std::vector<Loop> loops;
  for (const Expr& extent : extents) loops.push_back({standard_variables_[first++], facts().simplify(extent)});
  return loops;
}

void Editor::redefine(const Node& node, const OpKind& op, Compute compute) {
  redefined_[&node] = make_node(node, op, {node.outputs[0]}, std::move(compute));
}

void Editor::redefine(const Node& node, const OpKind& op, Loops loops) {
  redefined_[&node] = make_node(node, op, node.outputs, std::move(loops));
}

Graph Editor::finish() {
  if (redefined_.empty()) return std::move(graph_);
  std::vector<const Node*> all;
  for (const Node& node : graph_.nodes) all.push_back(redefined_.contains(&node) ? &redefined_.at(&node) : &node);
  for (const Node& node : added_) all.push_back(&node);
  std::unordered_map<Buffer, size_t> makers;
  std::unordered_map<uint64_t, size_t> binders;
  for (size_t i = 0; i < all.size(); ++i) {
    for (const Value& output : all[i]->outputs) makers[output.buffer] = i;
    if (all[i]->as<Bind>()) binders[all[i]->as<Bind>()->symbol->newest] = i;
  }

  // Before each of the graph's own nodes come all those that it needs, and that have no place yet. Among them the
  // graph's own are in order and read no new ones, and the new ones were added in order.
  std::vector<bool> is_placed(all.size());
  std::vector<Node> nodes;
  for (size_t next = 0; next < graph_.nodes.size(); ++next) {
    if (is_placed[next]) continue;
    is_placed[next] = true;
    std::vector<size_t> needed = {next};
    for (size_t i = 0; i < needed.size(); ++i) {
      const Node& node = *all[needed[i]];
      const auto need = [&](size_t other) {
        if (!is_placed[other]) needed.push_back(other);
        is_placed[other] = true;
      };
      for (const Value& input : node.inputs) {
        if (makers.contains(input.buffer)) need(makers.at(input.buffer));
      }
      if (i == 0 && !redefined_.contains(&graph_.nodes[next])) continue;
      for (const Expr& symbol : free_variables(code_in(node))) {
        if (binders.contains(symbol->newest)) need(binders.at(symbol->newest));
      }
      for (size_t check = needed[i] + 1; node.as<Bind>() && check < all.size() && all[check]->as<Require>(); ++check)
        need(check);
    }
    std::sort(needed.begin() + 1, needed.end());
    std::ranges::rotate(needed, needed.begin() + 1);
    for (const size_t i : needed) nodes.push_back(*all[i]);
  }
  graph_.nodes = std::move(nodes);
  remove_dead_nodes(graph_);
  return std::move(graph_);
}

const routines::Attention* attention_of(const Node& node) {
  return routine_of(node) ? routine_of(node)->as<routines::Attention>() : nullptr;
}

Loops loops_for(const routines::Attention& attention) {
  return {{ops::attention_stage(*with_new_axes({attention}).as<routines::Attention>())}, {}};
}

bool is_plain(const Node& node) {
  const auto* compute = node.as<Compute>();
  return compute && !compute->routine && !compute->custom && !compute->value->has_call && !node.has(Trait::AsWritten) &&
         !node.has(Trait::Scheduled) && !node.has(Trait::Convolution) && !node.has(Trait::TrustsIndices);
}

std::vector<Loop> loops_in(const Compute& compute) {
  std::vector<Loop> loops = compute.axes;
  loops.insert(loops.end(), compute.reduction.begin(), compute.reduction.end());
  return loops;
}

bool has_guarded_load(const Expr& e) {
  bool found = false;
  visit(e, [&](const Expr& part) { found |= part->op == Op::If && part->has_load; });
  return found;
}

Expr without_message(const Expr& e) { return e->op == Op::Check ? checked(e[0], e[1], "") : e; }

OpKind general_kind(const Node& node) {
  OpKind kind(node.op.name());
  for (const Trait trait : {Trait::MatrixProduct, Trait::Dequantize, Trait::UserDefined}) {
    if (node.has(trait)) kind.declare(trait);
  }
  kind.allow(node.op.precision());
  return kind;
}

Expr simplify_term(const Compute& compute, const Facts& facts) {
  const Expr& e = compute.value;
  return !compute.reduction.empty() && e->op == Op::Mul ? facts.simplify(e[0]) * facts.simplify(e[1])
                                                        : facts.simplify(e);
}

std::string place_of(const Node& node) {
  if (!node.origin.place.empty()) return node.origin.place;
  return node.outputs.empty() ? node.op.name() : fmt::format("{} ({})", quote(node.outputs[0].name()), node.op.name());
}

std::string count_words(int64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace treadle
