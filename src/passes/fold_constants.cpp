#include <algorithm>

#include "kernels/cpu/default_schedule.h"
#include "passes/passes.h"

namespace treadle {
namespace {

class Folder {
 public:
  explicit Folder(int64_t budget) : budget_(budget) {}

  Graph fold(Graph graph, bool may_be_skipped) {
    std::vector<Node> kept;
    for (Node& node : graph.nodes) {
      for (Value& input : node.inputs) update(input);
      if (auto* repeat = std::get_if<Repeat>(&node.definition)) {
        for (Value& value : repeat->initial) update(value);
      }
      node.definition.rewrite_bodies([&](Graph inner) { return fold(std::move(inner), true); });
      if (!add_job(node, may_be_skipped)) kept.push_back(std::move(node));
    }
    graph.nodes = std::move(kept);
    for (Output& output : graph.outputs) update(output.value);
    remove_dead_nodes(graph);
    return graph;
  }

  const std::vector<Job>& jobs() const { return jobs_; }

 private:
  void update(Value& value) const {
    if (const auto found = results_.find(value.buffer); found != results_.end()) value.constant = found->second;
  }

  static bool is_worth_folding(const Node& node) {
    int64_t allowance = 1024;
    for (const Value& input : node.inputs) {
      if (!input.constant) return false;
      // A byte may pack four weights.
      allowance += (input.dtype() == DType::U8 ? 4 : 2) * input.constant->count();
    }
    return std::ranges::all_of(node.outputs, [&](const Value& output) {
      return as_ints(output.shape()) && *as_int(product(output.shape())) <= allowance;
    });
  }

  bool can_afford(const Node& node) {
    int64_t cost = 0;
    for (const Value& output : node.outputs) cost += *as_int(product(output.shape())) * size_of(output.dtype());
    if (cost > budget_) return false;
    budget_ -= cost;
    return true;
  }

  /// A node that can fail is left alone in a subgraph, which may never run.
  bool add_job(Node& node, bool may_be_skipped) {
    if ((!node.as<Compute>() && !node.as<Loops>()) || has_effects(node) || !is_worth_folding(node)) return false;
    const Loops loops = loops_of(node);
    StagedKernel staged{node.op.name(), {}, loops.temporaries, loops.stages};
    for (const Values* values : {&node.inputs, &node.outputs}) {
      for (const Value& value : *values) staged.buffers.push_back(value.buffer);
    }
    Job job{default_schedule(staged, host_), {}};
    bool can_fail = false;
    visit_exprs(job.kernel.body, [&](const Expr& e) { can_fail |= e->has_check; });
    if (!job.kernel.scalars.empty() || (can_fail && may_be_skipped) || !can_afford(node)) return false;

    for (const Value& input : node.inputs) job.memory.push_back(operands_.emplace_back(input.constant)->bytes.data());
    for (const Value& output : node.outputs) {
      const auto result = std::make_shared<const Tensor>(Tensor::allocate(output.dtype(), *as_ints(output.shape())));
      job.memory.push_back((results_[output.buffer] = result)->bytes.data());
    }
    jobs_.push_back(std::move(job));
    return true;
  }

  Target host_ = find_target("native");
  int64_t budget_;
  std::vector<Job> jobs_;
  std::vector<std::shared_ptr<const Tensor>> operands_;  ///< Kept alive until the jobs have run.
  std::unordered_map<Buffer, std::shared_ptr<const Tensor>> results_;
};

int64_t constant_bytes_read(const Graph& graph) {
  int64_t bytes = 0;
  for (const Node& node : graph.nodes) {
    for (const Value& input : node.inputs) bytes += input.constant ? input.constant->bytes.size() : 0;
    for (const auto& inner : node.definition.bodies()) bytes += constant_bytes_read(*inner);
  }
  return bytes;
}

}  // namespace

int64_t folding_budget(const Graph& graph) { return (int64_t{64} << 20) + (64 * constant_bytes_read(graph)); }

Graph fold_constants(Graph graph, int64_t budget, const Evaluator& evaluate) {
  Folder folder(budget);
  graph = folder.fold(std::move(graph), false);
  evaluate(folder.jobs());
  return graph;
}

}  // namespace treadle
