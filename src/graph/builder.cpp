#include "graph/builder.h"

#include <algorithm>

#include "graph/tracking.h"
#include "ir/printer.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// A larger dimension becomes a symbol, so that the expressions built on it stay small.
constexpr uint32_t kLargestDimension = 32;

Detail compose(std::string_view message, const std::vector<Detail>& details) {
  Detail whole(std::string_view{});
  auto next = details.begin();
  whole.text = fill_message(message, [&] {
    whole.numbers.insert(whole.numbers.end(), next->numbers.begin(), next->numbers.end());
    return (next++)->text;
  });
  return whole;
}

/// A balanced choice among `elements[first, end)`.
Expr pick(const Exprs& elements, const Expr& position, int64_t first, int64_t end) {
  if (end - first == 1) return elements[first];
  const int64_t middle = (first + end) / 2;
  return select(position < middle, pick(elements, position, first, middle), pick(elements, position, middle, end));
}

}  // namespace

Detail::Detail(std::string_view words) : text(escape_braces(words)) {}

Detail::Detail(const Exprs& shape) : text("(" + join(shape, [](const Expr&) { return "{}"; }) + ")"), numbers(shape) {}

GraphBuilder::GraphBuilder(const GraphBuilder* outer)
    : origin(outer->origin),
      attributes(outer->attributes),
      outer_(outer),
      graph_{.facts = outer->facts()},
      bindings_(outer->bindings_),
      newest_input_symbol_(outer->newest_input_symbol_) {}

Value GraphBuilder::remember(const Value& value) { return values_[value.buffer] = value; }

const Value& GraphBuilder::value_of(const Buffer& buffer) const {
  if (const auto found = values_.find(buffer); found != values_.end()) return found->second;
  if (!outer_) fail("{} belongs to another graph", quote(buffer->name));
  return outer_->value_of(buffer);
}

Values GraphBuilder::values_read_by(const Stmt& code, const std::vector<Buffer>& own) const {
  Values values;
  for (const Buffer& buffer : free_buffers(code)) {
    if (std::ranges::count(own, buffer) == 0) values.push_back(value_of(buffer));
  }
  return values;
}

Value GraphBuilder::input(std::string name, DType dtype, Exprs shape, Exprs sparse_shape) {
  for (const Expr& size : shape) newest_input_symbol_ = std::max(newest_input_symbol_, size->newest);
  at_place("input " + quote(name), [&] { settle_shape(shape); });
  return graph_.inputs.emplace_back(remember(
      {.buffer = make_buffer(std::move(name), dtype, std::move(shape)), .sparse_shape = std::move(sparse_shape)}));
}

Value GraphBuilder::constant(Tensor tensor, std::string name) {
  const Buffer buffer = make_buffer(std::move(name), tensor.dtype, to_exprs(tensor.shape));
  return remember({.buffer = buffer,
                   .constant = std::make_shared<const Tensor>(std::move(tensor)),
                   .is_inlined = std::make_shared<std::atomic<bool>>()});
}

Value GraphBuilder::scalar(DType dtype, double value) { return from_elements({number(dtype, value)}, dtype, {}); }

Value GraphBuilder::from_elements(const Exprs& elements, DType dtype, const std::vector<int64_t>& shape) {
  const Exprs simple = facts().simplify(elements);
  if (std::ranges::all_of(simple, [](const Expr& e) { return e->op == Op::Const; })) {
    const Tensor tensor = Tensor::allocate(dtype, shape);
    for (int64_t i = 0; i < std::ssize(simple); ++i) tensor.set(i, simple[i]->value);
    return constant(tensor);
  }
  Compute compute{make_loops("i", to_exprs(shape))};
  compute.value = pick(simple, linearize(vars_of(compute.axes), to_exprs(shape)), 0, std::ssize(simple));
  Value value =
      remember({make_buffer("sizes", dtype, to_exprs(shape)), nullptr, std::make_shared<const Exprs>(simple)});
  graph_.nodes.push_back({"sizes", {}, {value}, std::move(compute), origin, attributes});
  return value;
}

Exprs GraphBuilder::settle_shape(const Exprs& shape) {
  check_rank(shape.size());
  Exprs settled = facts().simplify(shape);
  std::vector<int64_t> fixed;
  Expr count = 1.0;
  for (Expr& size : settled) {
    require(size >= 0, "the shape {} has a negative dimension", {shape});
    if (size->size > kLargestDimension) size = bind("size", size, Sort::Size);
    if (const auto known = as_int(size)) fixed.push_back(*known);
    count = count * cast(DType::F64, max(size, 1));
  }
  element_count(fixed);
  require(count <= static_cast<double>(kMaxSize), "the shape {} is too large", {settled});
  return settled;
}

Value GraphBuilder::declare(const std::string& name, DType dtype, const Exprs& shape) {
  return remember({make_buffer(name, dtype, settle_shape(shape))});
}

Value GraphBuilder::add_compute(const OpKind& op, Compute compute) {
  const Exprs shape = settle_shape(extents_of(compute.axes));
  for (size_t axis = 0; axis < shape.size(); ++axis) compute.axes[axis].extent = shape[axis];
  const DType dtype = compute.value->dtype;
  Value value{make_buffer(op.name(), dtype, shape)};
  if (has_effects(code_of(compute))) {
    add_loops(op, {value}, {{stage_of(compute, value.buffer)}, {}});
    return remember(value);
  }
  Values inputs = values_read_by(code_of(compute), {});
  if (const auto elements = track(compute, inputs, facts())) {
    const auto is_known = [](const Expr& e) { return static_cast<bool>(e); };
    if (const auto fixed = as_ints(shape); fixed && std::ranges::all_of(*elements, is_known))
      return from_elements(*elements, dtype, *fixed);
    if (std::ranges::any_of(*elements, is_known)) value.elements = std::make_shared<const Exprs>(*elements);
  }
  graph_.nodes.push_back({op, std::move(inputs), {value}, std::move(compute), origin, attributes});
  return remember(value);
}

Value GraphBuilder::compute(const OpKind& op, const Exprs& shape, const std::function<Expr(Indices)>& element) {
  Compute compute{make_loops("i", settle_shape(shape))};
  compute.value = element(vars_of(compute.axes));
  return add_compute(op, std::move(compute));
}

Value GraphBuilder::reduce(const OpKind& op, const Exprs& shape, Op reducer, const Exprs& extents,
                           const std::function<Expr(Indices, Indices)>& term,
                           const std::vector<std::string>& loop_names, std::vector<int> order) {
  const Exprs settled = settle_shape(shape);
  const Exprs reduced = settle_shape(extents);
  Compute compute{make_loops("i", settled), make_loops("k", reduced, LoopMark::Reduction), reducer};
  for (size_t i = 0; i < loop_names.size(); ++i) {
    (i < shape.size() ? compute.axes[i] : compute.reduction[i - shape.size()]).var = variable(loop_names[i]);
  }
  compute.order = std::move(order);
  compute.value = term(vars_of(compute.axes), vars_of(compute.reduction));
  return add_compute(op, std::move(compute));
}

void GraphBuilder::add_loops(const OpKind& op, const Values& outputs, Loops loops) {
  Stmts code;
  for (const Stage& stage : loops.stages) code.insert(code.end(), {nest(stage), code_of(stage.routine)});
  std::vector<Buffer> own = loops.temporaries;
  for (const Value& output : outputs) own.push_back(output.buffer);
  graph_.nodes.push_back({op, values_read_by(block(code), own), outputs, std::move(loops), origin, attributes});
}

Value GraphBuilder::named(const Value& value, const std::string& name) {
  Value renamed = value;
  renamed.buffer = make_buffer(name, value.dtype(), value.shape());
  if (value.constant) return remember(renamed);
  if (graph_.nodes.empty() || graph_.nodes.back().origin.place != origin.place) return value;
  Node& node = graph_.nodes.back();
  const auto output = std::ranges::find(node.outputs, value.buffer, &Value::buffer);
  if (output == node.outputs.end()) return value;
  *output = renamed;
  if (auto* loops = std::get_if<Loops>(&node.definition)) {
    for (Stage& stage : loops->stages) {
      if (stage.name == value.name()) stage.name = name;
      stage = rewrite_accesses(
          stage, [&](const Access& a) { return a.buffer == value.buffer ? Access{renamed.buffer, a.indices} : a; });
    }
  }
  return remember(renamed);
}

Expr GraphBuilder::bind(const std::string& name, const Expr& value, Sort sort) {
  for (const Bind& known : bindings_) {
    if (!value->has_call && same(known.value, value) && known.symbol->sort == sort) return known.symbol;
  }
  const Bind binding = bindings_.emplace_back(Bind{variable(name, value->dtype, sort), value});
  graph_.nodes.push_back({"bind", values_read_by(invoke("", {value}), {}), {}, binding, origin, attributes});
  return binding.symbol;
}

Expr GraphBuilder::element(const Value& value, int64_t position) {
  if (const Expr known = known_element(value, position)) return facts().simplify(known);
  return bind(value.name(), value(facts().simplify(delinearize(position, value.shape()))), Sort::Data);
}

Expr GraphBuilder::to_index(const Expr& e) {
  Expr simple = facts().simplify(e);
  if (!simple->may_wrap) return simple;
  const Expr clamped = facts().simplify(clamp(simple, -kMaxSize, kMaxSize));
  return clamped->may_wrap ? bind("size", clamped, Sort::Index) : clamped;
}

Expr GraphBuilder::bind_size(const std::string& name, const Expr& value, const Expr& most) {
  Expr symbol = bind(name, value, Sort::Size);
  graph_.facts.assume(symbol <= most);
  return symbol;
}

Expr GraphBuilder::checked(const Expr& condition, const Expr& value, std::string_view message,
                           const std::vector<Detail>& details, ErrorKind kind) const {
  const Detail whole = compose(message, details);
  return treadle::checked(condition, value, escape_braces(origin.place.empty() ? "" : origin.place + ": ") + whole.text,
                          whole.numbers, kind);
}

void GraphBuilder::require(const Expr& condition, std::string_view message, const std::vector<Detail>& details) {
  require(ErrorKind::General, condition, message, details);
}

void GraphBuilder::require(ErrorKind kind, const Expr& condition, std::string_view message,
                           const std::vector<Detail>& details) {
  const Expr open = facts().simplify(condition);
  if (is_int(open, 1)) return;
  if (open->op == Op::And) {
    for (const Expr& part : open->args) require(kind, part, message, details);
    return;
  }
  if (is_int(open, 0)) {
    const Detail whole = compose(message, details);
    auto number = whole.numbers.begin();
    throw Error(fill_message(whole.text, [&] { return str(*number++); }), kind);
  }
  require(checked(open, 0, message, details, kind));
}

void GraphBuilder::require(const Expr& given) {
  const Expr check = facts().simplify(given);
  if (check->op != Op::Check) return;
  const Expr& open = checks_.emplace_back(check)[0];
  // The check runs as soon as all its symbols are bound. If its message holds it back past the symbols of the
  // condition, code in between must not rely on it.
  if (check->newest <= std::max(open->newest, newest_input_symbol_)) graph_.facts.assume(open);
}

/// Puts each check directly after the node that binds its newest symbol.
void GraphBuilder::place_checks() {
  std::vector<Node> nodes;
  const auto add_checks_older_than = [&](uint64_t serial) {
    std::erase_if(checks_, [&](const Expr& check) {
      if (check->newest < serial) nodes.push_back({"require", {}, {}, Require{check}});
      return check->newest < serial;
    });
  };
  const auto next_symbol = [&](size_t from) {
    for (size_t i = from; i < graph_.nodes.size(); ++i) {
      if (const Exprs symbols = bound_symbols(graph_.nodes[i]); !symbols.empty()) return symbols[0]->newest;
    }
    return std::numeric_limits<uint64_t>::max();
  };
  add_checks_older_than(next_symbol(0));
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    if (!bound_symbols(nodes.emplace_back(std::move(graph_.nodes[i]))).empty())
      add_checks_older_than(next_symbol(i + 1));
  }
  graph_.nodes = std::move(nodes);
}

void GraphBuilder::tag(const Value& value, const Attributes& added) {
  auto& nodes = graph_.nodes;
  const auto producer = std::ranges::find_if(
      nodes, [&](const Node& node) { return std::ranges::count(node.outputs, value.buffer, &Value::buffer) > 0; });
  if (producer == nodes.end()) return;
  auto node = producer;
  while (node != nodes.begin() && (node - 1)->origin.serial == producer->origin.serial) --node;
  for (; node <= producer; ++node) {
    for (const auto& [key, text] : added) node->attributes[key] = text;
  }
}

Graph GraphBuilder::finish_fragment() {
  place_checks();
  return std::move(graph_);
}

Graph GraphBuilder::finish(std::vector<Output> outputs) {
  place_checks();
  graph_.outputs = std::move(outputs);
  remove_dead_nodes(graph_);
  return std::move(graph_);
}

}  // namespace treadle
