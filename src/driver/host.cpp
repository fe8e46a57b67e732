#include "driver/host.h"

#include <algorithm>

#include "driver/library.h"
#include "driver/user_passes.h"
#include "ir/builder.h"

namespace treadle {
namespace {

class HostWriter {
 public:
  HostWriter(const FusedGraph& fused, const Target& target, const std::vector<UserPass>& passes)
      : fused_(fused), target_(target), passes_(passes) {}

  Module run(const Values& inputs) {
    Exprs sizes;
    for (const Value& input : inputs) sizes.insert(sizes.end(), input.shape().begin(), input.shape().end());
    const Buffer pointers = make_buffer("inputs", DType::Pointer, {inputs.size()});
    const Buffer dims = make_buffer("dims", DType::I64, {sizes.size()});
    for (const Expr& symbol : free_variables(sizes)) {
      b_.add(let(symbol, load(dims, {std::ranges::find(sizes, symbol.get(), &Expr::get) - sizes.begin()})));
    }
    for (size_t i = 0; i < inputs.size(); ++i)
      places_[fused_.inputs[i]] = b_.let(inputs[i].name(), load(pointers, {i}));
    write(fused_.program, true);
    const Buffer weights = make_buffer("weights", DType::U8, {module_.weights.size()});
    module_.kernels = kernels_.finish(pointers, dims, weights, replace_buffer(b_.finish(), weights_, weights));
    return std::move(module_);
  }

 private:
  Expr place_of(const Buffer& buffer) {
    const auto constant = fused_.constants.find(buffer);
    return constant == fused_.constants.end() ? places_.at(buffer)
                                              : address(weights_, {module_.weights.add(constant->second)});
  }

  void allocate(const Segment& segment) {
    Exprs offsets = {0};
    for (const Segment::Slot& slot : segment.slots)
      offsets.push_back(b_.let("offset", offsets.back() + ceil_div(slot.bytes, kAlignment) * kAlignment));
    const Buffer arena = b_.view("arena", DType::U8, {offsets.back()},
                                 call(Service::kSegment, DType::Pointer, {segments_++, offsets.back()}));
    for (size_t i = 0; i < segment.slots.size(); ++i) {
      const Expr slot = b_.let("slot", address(arena, {offsets[i]}));
      for (const Buffer& buffer : segment.slots[i].buffers) places_[buffer] = slot;
    }
  }

  void allocate_output(size_t number, const Buffer& output) {
    const Buffer shape = b_.alloc("shape", DType::I64, {output->shape.size()});
    for (size_t axis = 0; axis < output->shape.size(); ++axis) b_.store(shape, {axis}, output->shape[axis]);
    places_[output] = b_.let(output->name, call(Service::kOutput, DType::Pointer, {number, address(shape, {0})}));
  }

  /// Gives each call of a callback or C function its number among the model's externals, as a first argument.
  Kernel number_callees(const Kernel& kernel) {
    return with_body(kernel, rewrite_exprs(kernel.body, [&](const Expr& e) {
                       if (!e->callee) return e;
                       module_.cpu_features.insert(e->callee->features.begin(), e->callee->features.end());
                       if (e->callee->kind == Callee::Kind::Intrinsic) return e;
                       Callees& callees = module_.callees;
                       const auto known = std::ranges::find(callees, e->callee);
                       Exprs args = {known - callees.begin()};
                       if (known == callees.end()) callees.push_back(e->callee);
                       args.insert(args.end(), e->args.begin(), e->args.end());
                       return with_args(e, args);
                     }));
  }

  void write(const Group& group) {
    const auto is_constant = [&](const Buffer& buffer) { return fused_.constants.contains(buffer); };
    const auto [implemented, preparations] = group.schedule ? implement(*group.schedule, is_constant, target_)
                                                            : implement(group.kernel, is_constant, target_);
    const Kernel kernel =
        number_callees(group.is_hook ? implemented : run_user_passes(implemented, passes_, group.results));
    for (const Preparation& preparation : preparations) {
      std::vector<Weights::Constant> operands;
      for (const Buffer& buffer : preparation.kernel.buffers)
        operands.push_back(buffer == preparation.result ? nullptr : fused_.constants.at(buffer));
      places_[preparation.result] = address(weights_, {module_.weights.add(preparation, operands)});
    }
    Exprs args = kernel.scalars;
    for (const Buffer& buffer : kernel.buffers) args.push_back(place_of(buffer));
    const std::string& name = kernels_.add(kernel);
    b_.add(invoke(name, args));
    const Work work = work_of(group.kernel);
    b_.add(evaluation(call(Service::kCheckpoint, DType::I32, {module_.call_sites.size(), work.flops, work.bytes})));
    module_.call_sites.push_back({name, group.sources});
  }

  void write(const Bind& bind) {
    b_.add(let(bind.symbol, rewrite(bind.value, [&](const Expr& e) {
                 if (e->op != Op::Load) return e;
                 return load(b_.view(e->buffer->name, e->dtype, {product(e->buffer->shape)}, place_of(e->buffer)),
                             {offset_in(e->buffer, e->args)});
               })));
  }

  void write(const Require& require) { b_.add(evaluation(require.check)); }

  /// An arm's results stay where it put them: its segments are its own for the rest of the call.
  void write(const Choice& choice) {
    const Buffer pointers = b_.alloc("results", DType::Pointer, {choice.results.size()});
    const Buffer sizes = b_.alloc("sizes", DType::I64, {choice.symbols.size()});
    const auto write_arm = [&](const Program& arm) {
      write(arm, false);
      for (size_t i = 0; i < choice.results.size(); ++i) {
        b_.store(pointers, {i}, places_.at(arm.outputs[i]));
        for (size_t axis = 0; axis < arm.outputs[i]->shape.size(); ++axis) {
          const auto symbol = std::ranges::find(choice.symbols, choice.results[i]->shape[axis].get(), &Expr::get);
          if (symbol != choice.symbols.end())
            b_.store(sizes, {symbol - choice.symbols.begin()}, arm.outputs[i]->shape[axis]);
        }
      }
    };
    b_.when(choice.condition, [&] { write_arm(*choice.arms[0]); }, [&] { write_arm(*choice.arms[1]); });
    for (size_t i = 0; i < choice.symbols.size(); ++i) b_.add(let(choice.symbols[i], load(sizes, {i})));
    for (size_t i = 0; i < choice.results.size(); ++i)
      places_[choice.results[i]] = b_.let(choice.results[i]->name, load(pointers, {i}));
  }

  void write(const Program& program, bool is_main) {
    const std::vector<Segment> segments = plan_memory(program, !is_main);
    auto segment = segments.begin();
    for (size_t i = 0; i < program.steps.size(); ++i) {
      if (segment != segments.end() && segment->first_step == i) allocate(*segment++);
      const auto* group = std::get_if<Group>(&program.steps[i]);
      for (size_t number = 0; is_main && group && number < program.outputs.size(); ++number) {
        if (std::ranges::count(group->results, program.outputs[number]) > 0)
          allocate_output(number, program.outputs[number]);
      }
      std::visit([&](const auto& step) { write(step); }, program.steps[i]);
    }
  }

  const FusedGraph& fused_;
  const Target& target_;
  const std::vector<UserPass>& passes_;
  Buffer weights_ = make_buffer("weights", DType::U8, {0});  ///< Stands in until the size is known.
  std::unordered_map<Buffer, Expr> places_;
  int64_t segments_ = 0;
  KernelSet kernels_;
  Module module_;
  Builder b_;
};

}  // namespace

Module assemble(const Graph& graph, const FusedGraph& fused, const Target& target,
                const std::vector<UserPass>& passes) {
  return HostWriter(fused, target, passes).run(graph.inputs);
}

}  // namespace treadle
