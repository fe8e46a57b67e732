#pragma once

#include <functional>

#include "graph/graph.h"

namespace treadle {

/// What stands for a "{}" in a message: text, a number or a shape. Numbers show their values at run time.
struct Detail {
  Detail(std::string_view words);
  Detail(const std::string& words) : Detail(std::string_view(words)) {}
  Detail(const Expr& number) : text("{}"), numbers{number} {}
  Detail(int number) : Detail(Expr(number)) {}
  Detail(const Exprs& shape);

  std::string text;
  Exprs numbers;
};

/// The interface that ops are written against. An op is a free function that checks its operands, works out its
/// shape, and states its definition here once.
class GraphBuilder {
 public:
  using Indices = const Exprs&;
  using Arm = std::function<Values(GraphBuilder&)>;

  GraphBuilder() = default;

  /// Given to every node that is added from now on.
  Origin origin;
  Attributes attributes;

  const Facts& facts() const { return graph_.facts; }

  /// Each dimension is a constant or a variable of `Sort::Size`. All inputs come before any node.
  Value input(std::string name, DType dtype, Exprs shape, Exprs sparse_shape = {});
  /// Lets ops here read a value that was made elsewhere.
  Value remember(const Value& value);
  Value constant(Tensor tensor, std::string name = "constant");
  Value scalar(DType dtype, double value);
  /// A tensor with these elements, which are expressions over symbols.
  Value from_elements(const Exprs& elements, DType dtype, const std::vector<int64_t>& shape);

  Value compute(const OpKind& op, const Exprs& shape, const std::function<Expr(Indices)>& element);
  /// `term` takes the output's indices and those within `extents`.
  Value reduce(const OpKind& op, const Exprs& shape, Op reducer, const Exprs& extents,
               const std::function<Expr(Indices, Indices)>& term, const std::vector<std::string>& loop_names = {},
               std::vector<int> order = {});
  /// The general form of the two above.
  Value add_compute(const OpKind& op, Compute compute);
  /// A value for `add_loops` to fill.
  Value declare(const std::string& name, DType dtype, const Exprs& shape);
  void add_loops(const OpKind& op, const Values& outputs, Loops loops);

  /// Builds only the arm that is taken, if the facts decide `condition`. Ranks are static, so if the arms' results
  /// differ in rank, or one arm cannot be built, the other one (by default the first) is taken under a check.
  Values branch(const Expr& condition, const Arm& then, const Arm& otherwise);

  /// What one iteration of `repeat` gives.
  struct Iteration {
    Values carried;
    Values stacked;
    Expr proceeds = true;
  };
  using Body = std::function<Iteration(GraphBuilder&, const Expr& iteration, const Values& carried)>;
  /// Runs `body` up to `limit` times. Returns the last carried values, whose dimensions may change on the way, and then
  /// the stacked ones, with a new first axis. `body` may be built more than once.
  Values repeat(const Expr& limit, const Values& initial, const Body& body);

  /// The same value under another name. Only for the value that was made last.
  Value named(const Value& value, const std::string& name);

  /// An element as an expression over symbols. If it depends on data, a new symbol is bound to it at run time.
  Expr element(const Value& value, int64_t position);
  /// An int64 expression as one that is safe to do index arithmetic on: values beyond `kMaxSize` are clamped.
  Expr to_index(const Expr& e);
  /// A symbol that is given `value` at run time.
  Expr bind(const std::string& name, const Expr& value, Sort sort);
  /// A new size, bound at run time to `value`, which may read tensors and is from 0 to `most`.
  Expr bind_size(const std::string& name, const Expr& value, const Expr& most);

  /// What the facts disprove is an `Error` now. What they cannot prove is checked at run time, and known from then on.
  void require(const Expr& condition, std::string_view message, const std::vector<Detail>& details = {});
  /// The same, with an error of this kind.
  void require(ErrorKind kind, const Expr& condition, std::string_view message, const std::vector<Detail>& details);
  /// `value`, or an error at this node when an element is computed for which `condition` does not hold.
  Expr checked(const Expr& condition, const Expr& value, std::string_view message,
               const std::vector<Detail>& details = {}, ErrorKind kind = ErrorKind::General) const;

  /// Adds attributes to the nodes of the op that made `value`.
  void tag(const Value& value, const Attributes& added);
  /// Requires a Check expression's condition, with its message.
  void require(const Expr& check);

  Graph finish(std::vector<Output> outputs);
  /// All that was built, dead nodes too, to be replayed as a part of another graph.
  Graph finish_fragment();

 private:
  explicit GraphBuilder(const GraphBuilder* outer);

  const Value& value_of(const Buffer& buffer) const;
  Values values_read_by(const Stmt& code, const std::vector<Buffer>& own) const;
  Exprs settle_shape(const Exprs& shape);
  Values join_arms(const Expr& condition, std::array<Graph, 2> arms, uint64_t newest_outer);
  Repeat build_body(const Expr& limit, const Values& initial, const Body& body);
  void place_checks();

  const GraphBuilder* outer_ = nullptr;
  Graph graph_;
  std::unordered_map<Buffer, Value> values_;
  std::vector<Bind> bindings_;
  Exprs checks_;
  uint64_t newest_input_symbol_ = 0;
};

}  // namespace treadle
