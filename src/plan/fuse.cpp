#include <algorithm>
#include <numeric>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "graph/uses.h"
#include "ir/sharing.h"
#include "plan/grouping.h"
#include "plan/passes.h"

namespace treadle {
namespace {

using Kind = FusionGroup::Kind;

/// Adds a node that copies `value`. With `is_kept`, the copy is stored row-major and joins no other kernel.
Value add_copy(std::vector<Node>& nodes, const Value& value, const std::string& name, bool is_kept) {
  std::vector<int> order(is_kept ? value.rank() : 0);
  std::iota(order.begin(), order.end(), 0);
  Value copy{
      make_buffer(name.empty() || name == value.name() ? value.name() + ".copy" : name, value.dtype(), value.shape())};
  const std::vector<Loop> axes = make_loops("i", value.shape());
  nodes.push_back(
      {"copy", {value}, {copy}, Compute{.axes = axes, .value = value(vars_of(axes)), .order = order}, {copy.name()}});
  return copy;
}

/// Takes an op's attributes off the nodes that only prepare its operands, such as a convolution's padding. Those may
/// become kernels of their own, or join the kernel of an earlier op.
Graph with_untagged_operands(Graph graph) {
  const Uses uses(graph);
  std::unordered_set<const Node*> preparing;
  for (Node& node : graph.nodes | std::views::reverse) {
    if (node.attributes.empty() || !node.has(Trait::Elementwise) || uses.is_output(node.outputs[0])) continue;
    const auto is_prepared_for = [&](const Node* reader) {
      return reader->origin.serial == node.origin.serial && !reader->has(Trait::Hook) &&
             (preparing.contains(reader) || (reader->attributes == node.attributes &&
                                             (node.has(Trait::Padding) || !reader->has(Trait::Elementwise))));
    };
    if (!std::ranges::all_of(uses.consumers(node.outputs[0]), is_prepared_for)) continue;
    preparing.insert(&node);
    node.attributes.clear();
  }
  return graph;
}

/// A loop carries row-major values, so it starts from such copies.
Graph with_own_initial_values(Graph graph) {
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    if (auto* repeat = std::get_if<Repeat>(&node.definition)) {
      for (Value& value : repeat->initial) value = node.inputs.emplace_back(add_copy(nodes, value, "", true));
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

/// Gives each output a node of this graph that writes it row-major and writes nothing else, so that it aliases nothing.
Graph with_own_outputs(Graph graph) {
  std::unordered_set<Buffer> unclaimed;
  for (const Node& node : graph.nodes) {
    if (!node.definition.bodies().empty()) continue;
    for (const Value& output : node.outputs) unclaimed.insert(output.buffer);
  }
  const Layouts layouts = choose_layouts(graph);
  for (auto& [name, value] : graph.outputs) {
    const auto layout = layouts.find(value.buffer);
    const bool is_transposed =
        layout != layouts.end() && !is_row_major(layout->second.loops, graph.facts.simplify(value.shape()));
    if (is_transposed || unclaimed.erase(value.buffer) == 0) value = add_copy(graph.nodes, value, name, is_transposed);
  }
  return graph;
}

/// The physical buffer of each value, in the graph and all its subgraphs.
using Storage = std::unordered_map<Buffer, Buffer>;

/// A kernel's step, while it is being written.
struct Draft : KernelStep {
  std::vector<Buffer> results;

  Step step() const { return {static_cast<const KernelStep&>(*this), results}; }
};

class ProgramWriter {
 public:
  ProgramWriter(const Graph& graph, bool for_schedules, Storage& storage, Plan& plan)
      : graph_(with_own_outputs(with_own_initial_values(with_untagged_operands(graph)))),
        layouts_(choose_layouts(graph_)),
        for_schedules_(for_schedules),
        storage_(storage),
        plan_(plan) {}

  Program run(bool is_loop_body = false) {
    Program program{.facts = std::make_shared<const Facts>(graph_.facts)};
    for (const Value& input : graph_.inputs) program.inputs.push_back(stored(input.buffer));
    for (const Node& node : graph_.nodes) {
      for (const Value& input : node.inputs) {
        if (input.constant) plan_.constants[stored(input.buffer)] = input.constant;
      }
    }
    std::vector<FusionGroup> groups = group_nodes(graph_, layouts_, is_loop_body ? graph_.inputs : Values());
    find_readers(groups);
    // From the last, since a whole may itself be a part of a later one.
    for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
      if (group->node && !group->corners.empty()) place_parts(*std::exchange(group->node, {}), group->corners, program);
    }
    for (const FusionGroup& group : groups) {
      if (group.node) {
        program.steps.push_back(write_single(*group.node, group.sources));
      } else if (!group.nests.empty()) {
        program.steps.push_back(write_group(group));
      }
    }
    for (const Output& output : graph_.outputs) program.outputs.push_back(stored(output.value.buffer));
    return program;
  }

 private:
  /// How far from where it is computed a value is read.
  enum class Reach : uint8_t { LoopNest, Group, Program };

  Buffer buffer_like(const Buffer& value, const std::vector<int>& order) const {
    return make_buffer(value->name, value->dtype, graph_.facts.simplify(value->shape), order);
  }

  const Buffer& stored(const Buffer& value) {
    Buffer& buffer = storage_[value];
    if (!buffer)
      buffer = buffer_like(value, layouts_.contains(value) ? layouts_.at(value).storage : std::vector<int>());
    return buffer;
  }

  void place_parts(const Node& node, const std::vector<Exprs>& corners, Program& program) {
    const Buffer whole = stored(node.outputs[0].buffer);
    const auto [owner, first] = program.region_of(whole);
    for (size_t i = 0; i < corners.size(); ++i) {
      const Value& part = node.inputs[i];
      const Buffer& placed = storage_[part.buffer] =
          make_strided_buffer(part.name(), part.dtype(), graph_.facts.simplify(part.shape()), whole->strides);
      program.aliases[placed] = {Alias::Kind::Part, whole, {owner, first + offset_in(whole, corners[i])}};
    }
  }

  bool is_unread(const Node& node) const {
    return (node.as<Loops>() || node.as<Compute>()) && !has_effects(node) &&
           std::ranges::none_of(node.outputs, [&](const Value& output) { return reach_.contains(output.buffer); });
  }

  /// Works back from the outputs. Members that simplification left unread are dropped.
  void find_readers(std::vector<FusionGroup>& groups) {
    for (const Output& output : graph_.outputs) reach_[output.value.buffer] = Reach::Program;
    for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
      if (group->node && is_unread(*group->node)) group->node.reset();
      for (const Value& input : group->node ? group->node->inputs : Values()) reach_[input.buffer] = Reach::Program;
      std::unordered_map<Buffer, const LoopNest*> own;
      for (const LoopNest& nest : group->nests) {
        for (const FusedNode& member : nest) own[member.result] = &nest;
      }
      for (auto nest = group->nests.rbegin(); nest != group->nests.rend(); ++nest) {
        for (auto member = nest->rbegin(); member != nest->rend(); ++member) {
          if (!reach_.contains(member->result)) continue;
          for (const Expr& read : loads_in(member->compute)) {
            const Reach reach = !own.contains(read->buffer)   ? Reach::Program
                                : own[read->buffer] == &*nest ? Reach::LoopNest
                                                              : Reach::Group;
            reach_[read->buffer] = std::max(reach_[read->buffer], reach);
          }
        }
        std::erase_if(*nest, [&](const FusedNode& member) { return !reach_.contains(member.result); });
      }
      std::erase_if(group->nests, [](const LoopNest& nest) { return nest.empty(); });
    }
  }

  Expr physical(const Expr& value) {
    return rewrite(value, [&](const Expr& e) { return e->op == Op::Load ? load(stored(e->buffer), e->args) : e; });
  }

  static void collect_buffers(Draft& draft) {
    Stmts code;
    for (const Buffer& temporary : draft.staged.temporaries) code.push_back(alloc(temporary));
    for (const Stage& stage : draft.staged.stages) code.insert(code.end(), {code_of(stage), code_of(stage.routine)});
    draft.staged.buffers = free_buffers(block(code));
    for (const Buffer& result : draft.results) {
      if (std::ranges::count(draft.staged.buffers, result) == 0) draft.staged.buffers.push_back(result);
    }
  }

  std::shared_ptr<const Program> write_subgraph(const Graph& graph, bool is_loop_body = false) {
    return std::make_shared<const Program>(ProgramWriter(graph, for_schedules_, storage_, plan_).run(is_loop_body));
  }

  /// They keep their own symbols, which is how the host program knows what to bind.
  std::vector<Buffer> results_of_subgraphs(const Node& node) {
    std::vector<Buffer> results;
    for (const Value& output : node.outputs) results.push_back(storage_[output.buffer] = output.buffer);
    return results;
  }

  Step write_single(const Node& node, const std::vector<std::string>& sources) {
    if (const auto* bind = node.as<Bind>()) return {Bind{bind->symbol, physical(bind->value)}};
    if (const auto* require = node.as<Require>()) return {*require};
    // What a subgraph captures gets its layout here, in the graph that owns it.
    for (const Value& input : node.inputs) stored(input.buffer);
    if (const auto* branch = node.as<Branch>()) {
      const std::array arms = {write_subgraph(*branch->arms[0]), write_subgraph(*branch->arms[1])};
      return {BranchOf<Program>{branch->condition, arms, branch->symbols}, results_of_subgraphs(node)};
    }
    if (const auto* repeat = node.as<Repeat>()) {
      Values initial;
      for (const Value& value : repeat->initial) initial.push_back({stored(value.buffer)});
      for (const Value& carried : repeat->body->inputs) storage_[carried.buffer] = carried.buffer;
      const RepeatOf<Program> loop{
          repeat->limit,   repeat->iteration, repeat->proceeds, initial, write_subgraph(*repeat->body, true),
          repeat->varying, repeat->symbols};
      return {loop, results_of_subgraphs(node), node.origin.place};
    }

    const Loops& loops = *node.as<Loops>();
    Draft draft{{{node.op.name(), {}, loops.temporaries, loops.stages, node.attributes, node.op.precision()}, sources}};
    for (const Value& output : node.outputs) draft.results.push_back(stored(output.buffer));
    const auto redirect = [&](const Access& a) {
      return storage_.contains(a.buffer) ? Access{storage_.at(a.buffer), a.indices} : a;
    };
    for (Stage& stage : draft.staged.stages) {
      for (Loop& loop : stage.loops) loop.extent = graph_.facts.simplify(loop.extent);
      stage = rewrite_accesses(stage, redirect);
    }
    collect_buffers(draft);
    draft.plain = draft.staged;
    draft.is_hook = node.has(Trait::Hook);
    return draft.step();
  }

  /// A stage's loops in a member's order, and the indices that they stand for. A loop of one iteration is left out.
  static Exprs open_loops(Stage& stage, const std::vector<Loop>& axes, const std::vector<int>& order) {
    Exprs indices(axes.size(), 0);
    for (int axis : order) {
      if (is_int(axes[axis].extent, 1)) continue;
      indices[axis] = stage.loops.emplace_back(Loop{variable(axes[axis].var->text), axes[axis].extent}).var;
    }
    return indices;
  }

  Stage write_reduction(const FusedNode& member, const Buffer& target) {
    Stage stage =
        stage_of(rewrite_exprs(member.compute,
                               [&](const Expr& e) { return e->op == Op::Load ? load(stored(e->buffer), e->args) : e; }),
                 target);
    std::erase_if(stage.loops, [](const Loop& loop) { return loop.mark == LoopMark::Independent; });
    const std::vector<Loop> reduction = std::exchange(stage.loops, {});
    Substitution to_stage(vars_of(member.compute.axes), open_loops(stage, member.compute.axes, member.loop_order));
    for (const Loop& loop : reduction) {
      if (is_int(loop.extent, 1)) {
        to_stage.set(loop.var, 0);
      } else {
        stage.loops.push_back(loop);
      }
    }
    return to_stage(stage);
  }

  StagedKernel write_plain(const FusionGroup& group, const Draft& draft) {
    StagedKernel plain{draft.staged.name, draft.staged.buffers, {}, {}, group.attributes};
    Storage own;
    const auto place_of = [&](const Buffer& value) { return own.contains(value) ? own.at(value) : stored(value); };
    for (const LoopNest& nest : group.nests) {
      for (const FusedNode& member : nest) {
        if (reach_.at(member.result) != Reach::Program)
          own[member.result] = plain.temporaries.emplace_back(buffer_like(member.result, member.loop_order));
        const auto to_physical = [&](const Expr& e) {
          return e->op == Op::Load ? load(place_of(e->buffer), e->args) : e;
        };
        plain.stages.push_back(stage_of(rewrite_exprs(member.compute, to_physical), place_of(member.result)));
      }
    }
    return plain;
  }

  /// Where a member's result goes, if it is read outside its nest.
  Buffer target_of(const FusedNode& member, Draft& draft) {
    const Reach reach = reach_.at(member.result);
    if (reach == Reach::Program) return draft.results.emplace_back(stored(member.result));
    if (reach == Reach::LoopNest) return nullptr;
    return draft.staged.temporaries.emplace_back(storage_[member.result] =
                                                     buffer_like(member.result, member.loop_order));
  }

  Stage write_nest(const LoopNest& nest, const std::vector<int>& order, Draft& draft, const Storage& sums = {}) {
    Stage stage{nest.back().result->name};
    const Exprs at = open_loops(stage, nest[0].compute.axes, order);
    std::unordered_map<Buffer, Expr> computed;
    for (const auto& [value, buffer] : sums) computed[value] = load(buffer, at);
    Stmts body;
    for (const FusedNode& member : nest) {
      Expr value = rewrite(Substitution(vars_of(member.compute.axes), at)(member.compute.value), [&](const Expr& e) {
        if (e->op != Op::Load) return e;
        return computed.contains(e->buffer) ? computed.at(e->buffer) : load(stored(e->buffer), e->args);
      });
      if (&member != &nest.back()) {
        body.push_back(let(computed[member.result] = variable_for(member.result->name, value), value));
        value = computed[member.result];
      }
      if (const Buffer target = target_of(member, draft)) body.push_back(store(target, at, value));
    }
    stage.body = name_shared_parts(block(body));
    return stage;
  }

  /// The sums go to a temporary that a schedule can keep in registers, and only the second stage writes results.
  void write_with_epilogue(const FusionGroup& group, Draft& draft) {
    const FusedNode& anchor = group.nests[0][0];
    const Buffer sums = draft.staged.temporaries.emplace_back(buffer_like(anchor.result, anchor.loop_order));
    draft.staged.stages.push_back(write_reduction(anchor, sums));
    LoopNest epilogue = group.nests.size() > 1 ? group.nests[1] : LoopNest();
    if (reach_.at(anchor.result) == Reach::Program) {
      epilogue.insert(
          epilogue.begin(),
          {anchor.result, {.axes = anchor.compute.axes, .value = load(anchor.result, vars_of(anchor.compute.axes))}});
    }
    draft.staged.stages.push_back(write_nest(epilogue, anchor.loop_order, draft, {{anchor.result, sums}}));
  }

  Step write_group(const FusionGroup& group) {
    Draft draft{{.staged = {.attributes = group.attributes}, .is_helper = true}};
    for (const LoopNest& nest : group.nests) {
      for (const FusedNode& member : nest) {
        draft.is_helper &= member.op.declares(Trait::UserDefined) || member.op.declares(Trait::Padding);
        if (std::ranges::count(draft.staged.name, '_') < 3)
          draft.staged.name += (draft.staged.name.empty() ? "" : "_") + member.op.name();
        std::ranges::copy_if(member.sources, std::back_inserter(draft.sources), [&](const std::string& source) {
          return !source.empty() && std::ranges::count(draft.sources, source) == 0;
        });
      }
    }
    if (group.kind == Kind::Reduction && !group.nests[0][0].compute.reduction.empty()) {
      draft.staged.precision = group.nests[0][0].op.precision();
      write_with_epilogue(group, draft);
    } else {
      for (const LoopNest& nest : group.nests) {
        const FusedNode& first = nest[0];
        draft.staged.stages.push_back(first.compute.reduction.empty()
                                          ? write_nest(nest, first.loop_order, draft)
                                          : write_reduction(first, target_of(first, draft)));
      }
    }
    collect_buffers(draft);
    if (for_schedules_) draft.plain = write_plain(group, draft);
    return draft.step();
  }

  Graph graph_;
  Layouts layouts_;
  bool for_schedules_;
  Storage& storage_;
  Plan& plan_;
  std::unordered_map<Buffer, Reach> reach_;
};

}  // namespace

Plan fuse(const Graph& graph, bool for_schedules) {
  Plan plan;
  Storage storage;
  plan.program = ProgramWriter(graph, for_schedules, storage, plan).run();
  return plan;
}

}  // namespace treadle
