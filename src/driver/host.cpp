#include "driver/host.h"

#include <algorithm>
#include <unordered_set>

#include "codegen/llvm/codegen.h"
#include "driver/library.h"
#include "driver/poison.h"
#include "ir/builder.h"
#include "lower/lower.h"
#include "runtime/abi.h"
#include "runtime/machine.h"
#include "support/text.h"

namespace treadle {
namespace {

class HostWriter {
 public:
  HostWriter(const Plan& plan, const Target& target, std::shared_ptr<const Callee> watcher)
      : plan_(plan), target_(target), watcher_(std::move(watcher)) {
    if (is_checking_mode() && !target.has_gpu()) poisoner_.emplace(b_, kernels_, places_);
  }

  Module run(const Values& inputs) {
    Exprs sizes;
    for (const Value& input : inputs) sizes.insert(sizes.end(), input.shape().begin(), input.shape().end());
    const Buffer pointers = make_buffer("inputs", DType::Pointer, {inputs.size()});
    const Buffer dims = make_buffer("dims", DType::I64, {sizes.size()});
    for (const Expr& symbol : free_variables(sizes)) {
      b_.add(let(symbol, load(dims, {std::ranges::find(sizes, symbol.get(), &Expr::get) - sizes.begin()})));
    }
    for (size_t i = 0; i < inputs.size(); ++i)
      places_[plan_.program.inputs[i]] = b_.let(inputs[i].name(), load(pointers, {i}));
    if (target_.has_gpu()) {
      device_weights_ =
          b_.view("weights", DType::Pointer, weights_->shape, call(Service::kDeviceWeights, DType::Pointer, {}));
    }
    for (size_t i = 0; i < plan_.program.outputs.size(); ++i) {
      if (!plan_.program.carries_in_place(i)) continue;
      places_[plan_.program.outputs[i]] = places_.at(plan_.program.inputs[i]);
      unwritten_states_.insert(plan_.program.outputs[i]);
    }
    write(plan_.program, true, {});
    module_.on_gpu = kernels_.on_gpu();
    module_.kernels = kernels_.finish(pointers, dims, weights_, b_.finish());
    return std::move(module_);
  }

 private:
  /// A model with a GPU has its weights in both memories.
  Expr place_of(const Buffer& buffer) {
    const auto offset = plan_.weight_offsets.find(buffer);
    if (offset == plan_.weight_offsets.end()) return places_.at(buffer);
    return weight_in(target_.has_gpu() ? device_weights_ : weights_, offset->second);
  }

  Expr weight_in(const Buffer& pieces, int64_t offset) {
    const auto start = std::ranges::upper_bound(piece_starts_, offset) - 1;
    const Expr piece = load(pieces, {start - piece_starts_.begin()});
    return offset == *start ? piece : inside(piece, DType::U8, offset - *start);
  }

  Expr inside(const Expr& pointer, DType dtype, const Expr& offset) {
    return address(b_.view("whole", dtype, {kMaxSize}, pointer), {offset});
  }

  void copy(const Expr& to, const Expr& from, const Buffer& buffer, abi::Direction direction) {
    b_.add(evaluation(call(Service::kCopy, DType::I32, {to, from, bytes_of(buffer), int{direction}})));
  }

  /// Copies a whole buffer within the memory where kernels run.
  void copy_whole(const Expr& to, const Buffer& buffer) {
    if (target_.has_gpu()) {
      copy(to, places_.at(buffer), buffer, abi::kOnDevice);
      return;
    }
    const Expr count = b_.let("count", product(buffer->shape));
    const Buffer target = b_.view("to", buffer->dtype, {count}, to);
    const Buffer source = b_.view("from", buffer->dtype, {count}, places_.at(buffer));
    b_.loop("i", count, is_int(count, 1) ? LoopKind::Plain : LoopKind::Vectorized,
            [&](const Expr& at) { b_.store(target, {at}, load(source, {at})); });
  }

  /// Makes a segment at least this large, and keeps what it holds.
  Expr grow(int64_t segment, const Expr& bytes) {
    return b_.let("grown", call(Service::kGrow, DType::Pointer, {segment, bytes}));
  }

  /// With a `turn`, which is 0 or 1, there are two segments to take turns with.
  void allocate(const Segment& segment, const Expr& turn) {
    const Expr number = turn ? turn + segments_ : segments_;
    segments_ += turn ? 2 : 1;
    const int64_t guard = poisoner_ ? Poisoner::kGuardBytes : 0;
    Exprs offsets = {0};
    for (const Segment::Slot& slot : segment.slots)
      offsets.push_back(b_.let("offset", offsets.back() + ceil_div(slot.bytes + guard, kAlignment) * kAlignment));
    const Buffer arena = b_.view("arena", DType::U8, {offsets.back()},
                                 call(Service::kSegment, DType::Pointer, {number, offsets.back()}));
    if (poisoner_) poisoner_->fill(address(arena, {0}), offsets.back());
    for (size_t i = 0; i < segment.slots.size(); ++i) {
      const Expr slot = b_.let("slot", address(arena, {offsets[i]}));
      for (const Segment::Tenant& tenant : segment.slots[i].tenants) places_[tenant.buffer] = slot;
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
                       if (!e->callee || e->callee->kind == Callee::Kind::Intrinsic) return e;

                       Callees& callees = module_.callees;
                       const auto known = std::ranges::find(callees, e->callee);
                       Exprs args = {known - callees.begin()};
                       if (known == callees.end()) callees.push_back(e->callee);
                       args.insert(args.end(), e->args.begin(), e->args.end());
                       return with_args(e, args);
                     }));
  }

  void show_to_watcher(const Buffer& result, const Program& program) {
    const auto watch = [&](const Exprs& args) {
      return number_callees({.body = evaluation(call(watcher_, DType::I32, args))}).body->args[0];
    };
    const auto show_at = [&](const Expr& place) {
      b_.add(view(result, place));
      const Expr whole = view_argument(result, Exprs(result->shape.size(), 0), result->shape, true);
      b_.add(evaluation(watch({module_.call_sites.size(), whole})));
    };
    if (!target_.has_gpu()) return b_.add(b_.capture([&] { show_at(place_of(result)); }));
    // Copies would spoil the timings, so the watcher is asked first.
    b_.when(ne(b_.let("is_watching", watch({})), 0), [&] {
      const auto [owner, offset] = program.region_of(result);
      const Expr own = address(b_.alloc(owner->name, owner->dtype, {product(owner->shape)}), {0});
      copy(own, place_of(owner), owner, abi::kToHost);
      show_at(inside(own, owner->dtype, owner == result ? 0 : offset));
      copy(place_of(owner), own, owner, abi::kToDevice);
    });
  }

  /// Runs a CPU kernel on copies of the GPU's buffers.
  void invoke_on_copies(const std::string& name, const Kernel& kernel, const Step& step, const Program& program) {
    const auto is_result = [&](const Buffer& buffer) { return std::ranges::count(step.results, buffer) > 0; };
    std::unordered_map<Buffer, Expr> copies;
    std::vector<Buffer> written;
    Exprs args = kernel.scalars;
    for (const Buffer& buffer : kernel.buffers) {
      if (plan_.weight_offsets.contains(buffer)) {
        args.push_back(weight_in(weights_, plan_.weight_offsets.at(buffer)));
        continue;
      }
      const auto [owner, offset] = program.region_of(buffer);
      Expr& own = copies[owner];
      if (!own) {
        own = address(b_.alloc(owner->name, owner->dtype, {product(owner->shape)}), {0});
        if (!is_result(owner)) copy(own, place_of(owner), owner, abi::kToHost);
      }
      if (is_result(buffer) && std::ranges::count(written, owner) == 0) written.push_back(owner);
      args.push_back(owner == buffer ? own : inside(own, owner->dtype, offset));
    }
    b_.add(invoke(name, args));
    for (const Buffer& owner : written) copy(place_of(owner), copies.at(owner), owner, abi::kToDevice);
  }

  /// Returns the name to invoke it by.
  const std::string& add_kernel(const Kernel& given, bool is_on_gpu) {
    // Steps that share their code have the very same statement.
    std::string& name = names_[{given.body, given.buffers}];
    if (!name.empty()) return name;
    const Kernel kernel = number_callees(given);
    if (!is_on_gpu) module_.cpu_features.merge(features_needed(kernel, target_));
    return name = kernels_.add(kernel, is_on_gpu);
  }

  void write_kernel(const Step& step, const Program& program) {
    const KernelStep& chosen = *step.kernel();
    const Kernel& kernel = chosen.implementation.kernel;
    const std::string& name = add_kernel(kernel, chosen.is_on_gpu);
    if (target_.has_gpu() && !chosen.is_on_gpu) {
      b_.add(b_.capture([&] { invoke_on_copies(name, kernel, step, program); }));
    } else {
      Exprs args = chosen.arguments.scalars(kernel.scalars);
      for (const Buffer& buffer : kernel.buffers) args.push_back(place_of(chosen.arguments(buffer)));
      b_.add(invoke(name, args));
    }

    const size_t site = module_.call_sites.size();
    const auto& [flops, bytes] = chosen.implementation.work;
    b_.add(evaluation(call(Service::kCheckpoint, DType::I32, chosen.arguments.scalars({site, flops, bytes}))));
    if (!chosen.choices.key.empty()) {
      module_.choices[site] = chosen.choices;
      for (const Buffer& result : watcher_ ? step.results : std::vector<Buffer>()) show_to_watcher(result, program);
    }
    module_.call_sites.push_back({name, chosen.sources, chosen.is_on_gpu});
  }

  void write_binding(const Bind& bind) {
    const Expr value = rewrite(bind.value, [&](const Expr& e) {
      if (e->op != Op::Load) return e;
      return load(b_.view(e->buffer->name, e->dtype, {product(e->buffer->shape)}, place_of(e->buffer)),
                  {offset_in(e->buffer, e->args)});
    });
    b_.add(let(bind.symbol, target_.has_gpu() ? with_fetches(value) : value));
  }

  /// Takes tensors, and the sizes of theirs that are symbols, out of a scope.
  struct Handover {
    std::vector<Buffer> buffers;
    Exprs symbols;
    Buffer pointers;
    Buffer sizes;
  };

  Handover open_handover(const std::vector<Buffer>& buffers, const Exprs& symbols) {
    Handover handover{buffers, symbols, b_.alloc("results", DType::Pointer, {buffers.size()}),
                      b_.alloc("sizes", DType::I64, {symbols.size()})};
    for (size_t i = 0; i < symbols.size(); ++i) b_.store(handover.sizes, {i}, 0);
    return handover;
  }

  /// Where the handover keeps a dimension; null if it does not.
  static Expr size_in(const Handover& handover, const Expr& dimension) {
    const auto symbol = std::ranges::find(handover.symbols, dimension.get(), &Expr::get);
    return symbol == handover.symbols.end() ? Expr() : load(handover.sizes, {symbol - handover.symbols.begin()});
  }

  void give(const Handover& handover, size_t i, const Expr& pointer, const Exprs& shape) {
    b_.store(handover.pointers, {i}, pointer);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const Expr size = size_in(handover, handover.buffers[i]->shape[axis])) b_.set(size, shape[axis]);
    }
  }

  void give(const Handover& handover, std::span<const Buffer> buffers) {
    for (size_t i = 0; i < buffers.size(); ++i) give(handover, i, places_.at(buffers[i]), buffers[i]->shape);
  }

  void take(const Handover& handover) {
    for (const Expr& symbol : handover.symbols) b_.add(let(symbol, size_in(handover, symbol)));
    for (size_t i = 0; i < handover.buffers.size(); ++i)
      places_[handover.buffers[i]] = b_.let(handover.buffers[i]->name, load(handover.pointers, {i}));
  }

  /// An arm's results stay where it put them: its segments are its own for the rest of the call.
  void write_branch(const BranchOf<Program>& branch, const Step& step) {
    const Handover results = open_handover(step.results, branch.symbols);
    const auto write_arm = [&](const Program& arm) {
      write(arm, false, {});
      give(results, arm.outputs);
    };
    b_.when(branch.condition, [&] { write_arm(*branch.arms[0]); }, [&] { write_arm(*branch.arms[1]); });
    take(results);
  }

  /// Copies an iteration's output number `i` to the end of its stack, which is the segment with this number.
  void stack(const Step& step, const Handover& results, size_t i, int64_t segment) {
    const RepeatOf<Program>& loop = *step.as<RepeatOf<Program>>();
    const Buffer& part = loop.body->outputs[i];
    Exprs shape = {loop.iteration + 1};
    for (const Expr& size : part->shape) {
      if (const Expr before = size_in(results, step.results[i]->shape[shape.size()])) {
        b_.add(assertion(
            eq(loop.iteration, 0) | eq(before, size),
            escape_braces(step.place) + ": a stacked result changes a dimension from {} to {} in iteration {}",
            {before, size, loop.iteration}));
      }
      shape.push_back(size);
    }
    const Expr place = grow(segment, shape[0] * bytes_of(part));
    copy_whole(inside(place, part->dtype, loop.iteration * product(part->shape)), part);
    give(results, i, place, shape);
  }

  /// The body's segments take turns, so an iteration reads the carried values where the last one wrote them. A value
  /// that is updated in place has a segment of its own.
  void write_loop(const RepeatOf<Program>& loop, const Step& step) {
    std::vector<Buffer> initial;
    for (const Value& value : loop.initial) initial.push_back(value.buffer);
    const size_t count = loop.initial.size();
    const Program& body = *loop.body;
    const Handover carried = open_handover(body.inputs, loop.varying);
    const Handover results = open_handover(step.results, loop.symbols);
    for (size_t i = 0; i < count; ++i) {
      if (!body.carries_in_place(i)) continue;
      const Expr place = grow(segments_, bytes_of(initial[i]));
      copy_whole(place, initial[i]);
      places_[initial[i]] = place;
      growing_[body.outputs[i]] = {segments_++, body.inputs[i]};
    }
    give(carried, initial);
    give(results, initial);
    const int64_t first_stack = segments_;
    for (size_t i = count; i < step.results.size(); ++i) give(results, i, grow(segments_++, 0), {});

    const Expr done = b_.cell("done", 0);
    const Expr proceeds = b_.cell("proceeds", true);
    b_.repeat_while(proceeds & (done < loop.limit), [&] {
      b_.add(let(loop.iteration, done));
      take(carried);
      for (size_t i = 0; i < count; ++i) {
        if (body.carries_in_place(i)) places_[body.outputs[i]] = places_.at(body.inputs[i]);
      }
      write(body, false, loop.iteration % 2);
      for (const Handover* next : {&carried, &results}) give(*next, std::span(body.outputs).first(count));
      for (size_t i = count; i < step.results.size(); ++i)
        stack(step, results, i, first_stack + static_cast<int64_t>(i - count));
      b_.add(evaluation(call(Service::kCheckpoint, DType::I32, {-1, 0, 0})));
      b_.set(proceeds, loop.proceeds);
      b_.set(done, loop.iteration + 1);
    });
    take(results);
  }

  /// Gets the memory for a kernel's result, if that is not in the arena and this is its first write.
  void allocate_outside_arena(const Buffer& owner, const Program& program, bool is_main) {
    const auto output = std::ranges::find(program.outputs, owner);
    if (is_main && output != program.outputs.end() && (!places_.contains(owner) || unwritten_states_.erase(owner) > 0))
      allocate_output(output - program.outputs.begin(), owner);
    if (const auto first_write = growing_.extract(owner)) {
      const auto& [number, input] = first_write.mapped();
      places_[owner] = places_[input] = grow(number, bytes_of(owner));
    }
  }

  void write(const Program& program, bool is_main, const Expr& turn) {
    auto segment = program.segments.begin();
    for (size_t i = 0; i < program.steps.size(); ++i) {
      const Step& step = program.steps[i];
      if (segment != program.segments.end() && segment->first_step == i) allocate(*segment++, turn);
      for (const Buffer& result : step.kernel() ? step.results : std::vector<Buffer>())
        allocate_outside_arena(program.region_of(result).owner, program, is_main);
      // A buffer inside another is found anew for each step, since growing may have moved its owner.
      for (const Buffer& buffer : buffers_used(step)) {
        const auto [owner, offset] = program.region_of(buffer);
        if (owner != buffer) places_[buffer] = b_.let(buffer->name, inside(places_.at(owner), owner->dtype, offset));
      }

      if (step.kernel()) write_kernel(step, program);
      if (const auto* bind = step.as<Bind>()) write_binding(*bind);
      if (const auto* require = step.as<Require>()) b_.add(evaluation(require->check));
      if (const auto* branch = step.as<BranchOf<Program>>()) write_branch(*branch, step);
      if (const auto* loop = step.as<RepeatOf<Program>>()) write_loop(*loop, step);
      if (poisoner_) poisoner_->after_step(program, i);
    }
  }

  const Plan& plan_;
  const Target& target_;
  std::shared_ptr<const Callee> watcher_;
  std::vector<int64_t> piece_starts_ = plan_.weights.piece_starts();
  Buffer weights_ = make_buffer("weights", DType::Pointer, {piece_starts_.size()});
  Buffer device_weights_;
  std::unordered_map<Buffer, Expr> places_;
  /// A loop's next values that are updated in place, until their first write: the segment and the carried value.
  std::unordered_map<Buffer, std::pair<int64_t, Buffer>> growing_;
  /// The same for the model's state. The runtime makes such an output from its input, which may move.
  std::unordered_set<Buffer> unwritten_states_;
  int64_t segments_ = 0;
  KernelSet kernels_;
  std::map<std::pair<Stmt, std::vector<Buffer>>, std::string> names_;
  Module module_;
  Builder b_;
  std::optional<Poisoner> poisoner_;
};

}  // namespace

Module write_module(const Graph& graph, const Plan& plan, const Target& target,
                    const std::shared_ptr<const Callee>& watcher) {
  return HostWriter(plan, target, watcher).run(graph.inputs);
}

}  // namespace treadle
