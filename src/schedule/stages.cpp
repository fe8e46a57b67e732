// The rewrites that add, remove or move whole stages.

#include <algorithm>

#include "arith/bounds_checks.h"
#include "ir/printer.h"
#include "ir/visit.h"
#include "schedule/schedule.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

std::vector<Access> reads_from(const Stmt& code, const Buffer& buffer) {
  std::vector<Access> reads = reads_of(code);
  std::erase_if(reads, [&](const Access& read) { return read.buffer != buffer; });
  return reads;
}

Stmt init_and_body(const Stage& stage) { return block({stage.init, stage.body}); }

bool writes(const Stage& stage, const Buffer& buffer) {
  return std::ranges::count(writes_of(init_and_body(stage)), buffer, &Access::buffer) > 0;
}

/// Whether a stage's extents or guards read the buffer.
bool is_bounded_by(Stage stage, const Buffer& buffer) {
  stage.init = stage.body = nullptr;
  return !reads_from(code_of(stage), buffer).empty();
}

bool reads_result_of(const Stage& reader, const Stage& writer) {
  return std::ranges::any_of(writes_of(writer.body),
                             [&](const Access& write) { return !reads_from(code_of(reader), write.buffer).empty(); });
}

std::vector<Buffer> results_of(const Stage& stage) {
  std::vector<Buffer> buffers;
  for (const Access& write : writes_of(stage.body)) buffers.push_back(write.buffer);
  return buffers;
}

/// The indices of an axis that one iteration of some outer loops reads.
struct Range {
  Expr start;
  Expr size;
};

/// A load counts as a symbol if nothing in the scope changes it: `is_fixed` says so.
Range range_of(const Expr& index, const Range& whole, std::span<const Loop> inner, const Facts& facts,
               const std::function<bool(const Expr&)>& is_fixed) {
  const Exprs inner_vars = vars_of(inner);
  const Polynomial sum = without_checks(facts.simplify(index));
  Range range{0, 1};
  for (const Term& term : sum.terms()) {
    const Expr atoms = product(term.atoms);
    const auto loop = std::ranges::find(inner, atoms.get(), [](const Loop& l) { return l.var.get(); });
    const Interval bounds = facts.range(Polynomial(term));
    if (!uses_any(atoms, inner_vars) && is_fixed(atoms)) {
      range.start = range.start + atoms * term.coefficient;
    } else if (loop != inner.end() && !uses_any(loop->extent, inner_vars) && !loop->extent->may_wrap) {
      range.start = range.start + (loop->extent - 1) * std::min<int64_t>(term.coefficient, 0);
      range.size = range.size + (loop->extent - 1) * std::abs(term.coefficient);
    } else if (bounds.low > -kLargestWindow && bounds.high < kLargestWindow) {
      range = {range.start + bounds.low, range.size + (bounds.high - bounds.low)};
    } else {
      return whole;
    }
  }
  return {Facts().simplify(range.start), Facts().simplify(max(range.size, 0))};
}

Range unite(const Range& a, const Range& b, const Range& whole) {
  const auto gap = Polynomial(b.start - a.start).as_constant();
  if (!gap) return whole;
  const int64_t lead = std::min<int64_t>(*gap, 0);
  return {Facts().simplify(a.start + lead), Facts().simplify(max(a.size, b.size + *gap) - lead)};
}

/// Whether an iteration of `loops` reads only what the same iteration wrote.
bool stays_in_iteration(const Access& write, const Access& read, std::span<const Loop> loops) {
  return std::ranges::all_of(loops, [&](const Loop& loop) {
    for (size_t axis = 0; axis < write.indices.size(); ++axis) {
      if (write.indices[axis].is(loop.var) && read.indices[axis].is(loop.var)) return true;
    }
    return is_int(loop.extent, 1);
  });
}

/// Copies of a stage's independent loops from `from` on, with fresh variables, which `renamed` learns.
std::vector<Loop> fresh_loops(const Stage& stage, size_t from, Substitution& renamed) {
  std::vector<Loop> loops;
  for (const Loop& loop : std::span(stage.loops).subspan(from)) {
    if (loop.mark != LoopMark::Independent) continue;
    loops.push_back({variable(loop.var->text), renamed(loop.extent)});
    renamed.set(loop.var, loops.back().var);
  }
  return loops;
}

Exprs guards_without(const Stage& stage, const Exprs& vars) {
  Exprs guards = stage.guards;
  std::erase_if(guards, [&](const Expr& guard) { return uses_any(guard, vars); });
  return guards;
}

/// Requires that the digits of each axis follow on from each other, so that no two elements share a place.
void require_one_to_one(const std::vector<Schedule::Digit>& layout, const Buffer& buffer) {
  for (size_t axis = 0; axis < buffer->shape.size(); ++axis) {
    std::vector<Schedule::Digit> digits = layout;
    std::erase_if(digits, [&](const Schedule::Digit& digit) { return digit.axis != axis; });
    std::ranges::sort(digits, {},
                      [](const Schedule::Digit& digit) { return std::pair(digit.divisor, digit.modulus == 0); });
    int64_t next = 1;
    for (const Schedule::Digit& digit : digits)
      next = digit.divisor == next && next < (1 << 30) && next > 0 && digit.modulus >= 0 && digit.modulus < (1 << 30)
                 ? next * digit.modulus
                 : -1;
    if (next != 0)
      fail("the index map does not give each index of axis {} of {} a place of its own", axis, quote(buffer->name));
  }
  if (std::ranges::any_of(layout, [&](const Schedule::Digit& digit) { return digit.axis >= buffer->shape.size(); })) {
    fail("the index map has more axes than {}", quote(buffer->name));
  }
}

}  // namespace

std::string Schedule::unused_name(const std::string& wanted) const {
  return unique_name(
      wanted, [&](const std::string& name) { return std::ranges::count(kernel_.stages, name, &Stage::name) == 0; });
}

/// A stage that writes each element of its results at its own independent loops' indices.
const Stage& Schedule::movable_stage(const std::string& step, size_t stage) const {
  const Stage& found = kernel_.stages.at(stage);
  if (!is_untouched(stage))
    fail("{}: the stage's loops have been changed; move a stage first, and schedule it afterwards", step);
  if (has_effects(init_and_body(found)))
    fail("{}: the stage calls a function, so it cannot be moved or recomputed", step);
  const Exprs axes = vars_of(loops_marked(found, LoopMark::Independent));
  const auto is_at_axes = [&](const Access& write) { return same(write.indices, axes); };
  if (!std::ranges::all_of(writes_of(init_and_body(found)), is_at_axes) ||
      !loops_marked(found, LoopMark::Serial).empty()) {
    fail("{}: the stage is not a computation of one element at a time", step);
  }
  return found;
}

void Schedule::inline_stage(size_t stage) {
  const std::string step = fmt::format("inline({})", kernel_.stages.at(stage).name);
  const Stage producer = movable_stage(step, stage);
  if (producer.init || producer.body->kind != StmtKind::Store)
    fail("{}: a reduction cannot be inlined, nor can a very large expression", step);
  const Buffer& result = producer.body->buffer;
  if (std::ranges::count(kernel_.temporaries, result) == 0)
    fail("{}: other kernels or the caller need its result", step);
  for (const Stage& reader : kernel_.stages) {
    visit_exprs(reader.body, [&](const Expr& e) {
      if (e->buffer == result && (e->op == Op::Address || tensorized_.contains(reader.name)))
        fail("{}: stage {} needs it in memory", step, quote(reader.name));
    });
    // A stage that follows a producer's loops is placed by what it reads.
    if (&reader != &kernel_.stages[stage] && reads_result_of(reader, producer)) {
      for (const Stage& source : kernel_.stages) {
        if (reads_result_of(producer, source) && shared_loops(source, reader) > 0 &&
            &source != &kernel_.stages[stage]) {
          fail("{}: stage {} runs inside the loops of {}", step, quote(reader.name), quote(source.name));
        }
      }
    }
  }
  kernel_.stages.erase(kernel_.stages.begin() + static_cast<ptrdiff_t>(stage));
  std::erase(kernel_.temporaries, result);
  for (Stage& reader : kernel_.stages) {
    reader = rewrite_exprs(reader, [&](const Expr& e) {
      return e->buffer == result ? Substitution(vars_of(producer.loops), e->args)(producer.body->args[0]) : e;
    });
  }
  is_changed_ = true;
}

void Schedule::compute_at(size_t stage, const Expr& loop) {
  const std::string step = fmt::format("compute_at({}, {})", kernel_.stages.at(stage).name, loop->text);
  Stage moved = movable_stage(step, stage);
  free_loop(step, loop, false);
  const Stage host = kernel_.stages[owner_of(loop)];
  const size_t depth = *position_in(host, loop) + 1;
  if (owner_of(loop) <= stage) fail("{}: the loop must belong to a later stage, which reads this one", step);

  const auto is_fixed_in = [&](const Stage& reader, const Expr& e) {
    bool is_conditional = false;
    visit_exprs(init_and_body(reader), [&](const Expr& part) { is_conditional |= part->op == Op::If; });
    bool is_local = false;
    visit(reader.body, [&](const Stmt& s) {
      is_conditional |= s->kind != StmtKind::Block && !s->body.empty();
      is_local |= s->var && uses(e, s->var);
    });
    const auto is_written = [&](const Expr& read) {
      return std::ranges::any_of(kernel_.stages, [&](const Stage& s) { return writes(s, read->buffer); });
    };
    return !is_local && !e->has_call && !((e->has_load || e->has_check) && is_conditional) &&
           std::ranges::none_of(loads_in(e), is_written);
  };
  const std::vector<Loop> axes = loops_marked(moved, LoopMark::Independent);
  std::vector<std::optional<Range>> ranges(axes.size());
  bool is_read = false;
  for (const Buffer& result : results_of(moved)) {
    if (std::ranges::count(kernel_.temporaries, result) == 0)
      fail("{}: other kernels or the caller need all of its result", step);
    for (size_t i = stage + 1; i < kernel_.stages.size(); ++i) {
      const Stage& reader = kernel_.stages[i];
      if (reads_from(code_of(reader), result).empty()) continue;
      if (shared_loops(reader, host) < depth) fail("{}: stage {} reads it outside that loop", step, quote(reader.name));
      if (is_bounded_by(reader, result) || !reads_from(block({reader.init}), result).empty() ||
          has_effects(reader.body)) {
        fail("{}: stage {} needs it for its bounds, its initial value or a call", step, quote(reader.name));
      }
      is_read = true;
      for (const Access& read : reads_from(reader.body, result)) {
        for (size_t axis = 0; axis < axes.size(); ++axis) {
          const Range whole{0, axes[axis].extent};
          const Range own =
              range_of(read.indices[axis], whole, std::span(reader.loops).subspan(depth), Facts().inside(reader.loops),
                       [&](const Expr& e) { return is_fixed_in(reader, e); });
          ranges[axis] = ranges[axis] ? unite(*ranges[axis], own, whole) : own;
        }
      }
    }
  }
  if (!is_read) fail("{}: nothing inside that loop reads it", step);

  std::vector<Loop> loops(host.loops.begin(), host.loops.begin() + static_cast<ptrdiff_t>(depth));
  for (Loop& borrowed : loops) std::tie(borrowed.mark, borrowed.is_borrowed) = std::pair(LoopMark::Independent, true);
  Exprs guards = guards_without(host, vars_of(std::span(host.loops).subspan(depth)));
  Substitution in_range;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const Expr index =
        ranges[axis]->start + loops.emplace_back(Loop{variable(axes[axis].var->text), ranges[axis]->size}).var;
    in_range.set(axes[axis].var, index);
    for (const Expr& guard : {index >= 0, index < axes[axis].extent}) {
      if (!Facts().inside(loops).proves(guard)) guards.push_back(guard);
    }
  }
  moved = in_range(moved);
  std::ranges::copy(loops_marked(moved, LoopMark::Reduction), std::back_inserter(loops));
  moved.loops = std::move(loops);
  moved.guards = std::move(guards);

  auto& stages = kernel_.stages;
  stages.erase(stages.begin() + static_cast<ptrdiff_t>(stage));
  stages.insert(std::ranges::find_if(stages, [&](const Stage& s) { return shared_loops(s, host) >= depth; }),
                std::move(moved));
  touch(loop);
}

void Schedule::reverse_compute_at(size_t stage, const Expr& loop) {
  const std::string step = fmt::format("reverse_compute_at({}, {})", kernel_.stages.at(stage).name, loop->text);
  Stage moved = movable_stage(step, stage);
  free_loop(step, loop, false);
  auto& stages = kernel_.stages;
  const Stage owner = stages[owner_of(loop)];
  const size_t depth = *position_in(owner, loop) + 1;

  // Everything that it reads must be finished before these loops start, or come from one stage inside them.
  const Stage* host = nullptr;
  bool has_started = false;
  for (const Stage& source : std::span(stages).first(stage)) {
    has_started |= shared_loops(source, owner) > 0;
    if (!has_started || !reads_result_of(moved, source)) continue;
    if (host || shared_loops(source, owner) < depth)
      fail("{}: it also reads stage {}, which is not finished in that loop; inline one of them", step,
           quote(source.name));
    host = &source;
  }
  if (!host) fail("{}: it reads nothing that is computed in that loop", step);
  for (const Loop& outer : std::span(host->loops).first(depth)) {
    if (outer.mark != LoopMark::Independent || outer.is_borrowed)
      fail("{}: stage {} has not finished an element within loop {}", step, quote(host->name), quote(outer.var->text));
  }
  if (!host->reducer &&
      (host->init || host->body->kind != StmtKind::Store || !loops_marked(*host, LoopMark::Serial).empty())) {
    fail("{}: stage {} is not a computation of one element at a time", step, quote(host->name));
  }

  // It takes over the host's independent loops, so it visits exactly the elements that the host writes.
  Substitution renamed;
  std::vector<Loop> loops(host->loops.begin(), host->loops.begin() + static_cast<ptrdiff_t>(depth));
  std::ranges::copy(fresh_loops(*host, depth, renamed), std::back_inserter(loops));
  const Access written = writes_of(host->body)[0];
  Exprs axes;
  for (const Buffer& result : results_of(*host)) {
    for (const Access& read : reads_from(code_of(moved), result)) {
      Exprs own = read.indices;
      for (size_t axis = 0; axis < own.size(); ++axis) {
        if (is_int(result->shape[axis], 1) && is_int(own[axis], 0)) continue;
        const auto position = position_in(moved, own[axis]);
        if (!position || moved.loops[*position].mark != LoopMark::Independent ||
            !Facts().proves_equal(moved.loops[*position].extent, result->shape[axis]) ||
            std::ranges::count(own, own[axis].get(), &Expr::get) > 1) {
          fail("{}: it reads {} at {}, not at its own loops", step, quote(result->name), str(read.indices));
        }
      }
      if (is_bounded_by(moved, result) || (!axes.empty() && !same(axes, own)))
        fail("{}: it reads more than one element of {}", step, quote(result->name));
      axes = std::move(own);
    }
  }
  Substitution taken;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis]->op == Op::Var) taken.set(axes[axis], renamed(written.indices[axis]));
  }
  moved = taken(moved);
  std::ranges::copy_if(moved.loops, std::back_inserter(loops),
                       [&](const Loop& own) { return !uses_any(own.var, free_variables(axes)); });
  moved.loops = std::move(loops);
  moved.guards = renamed(guards_without(*host, vars_of(loops_marked(*host, LoopMark::Reduction))));

  stages.erase(stages.begin() + static_cast<ptrdiff_t>(stage));
  const auto last =
      std::find_if(stages.rbegin(), stages.rend(), [&](const Stage& s) { return shared_loops(s, owner) >= depth; });
  stages.insert(last.base(), std::move(moved));
  touch(loop);
}

void Schedule::share_loops(size_t stage, const Expr& loop) {
  Stage moved = kernel_.stages.at(stage);
  const std::string step = fmt::format("share_loops({}, {})", moved.name, loop->text);
  const Stage& host = kernel_.stages.at(stage - 1);
  const std::span<const Loop> shared = std::span(host.loops).first(position_in(host, loop).value() + 1);
  if (moved.loops.size() < shared.size() || !host.guards.empty() || !moved.guards.empty())
    fail("{}: the stage's first loops do not match", step);
  for (size_t i = 0; i < shared.size(); ++i) {
    const Loop own = moved.loops[i];
    if (own.mark != LoopMark::Independent || shared[i].mark != LoopMark::Independent ||
        !Facts().proves_equal(own.extent, shared[i].extent)) {
      fail("{}: loops {} and {} must be independent and of one extent", step, quote(own.var->text),
           quote(shared[i].var->text));
    }
    moved = Substitution(own.var, shared[i].var)(moved);
    moved.loops[i] = shared[i];
  }
  for (const Stage& producer : std::span(kernel_.stages).first(stage)) {
    if (shared_loops(producer, host) == 0) continue;
    for (const Access& write : writes_of(producer.body)) {
      const auto is_local = [&](const Access& read) { return stays_in_iteration(write, read, shared); };
      if (is_bounded_by(moved, write.buffer) ||
          !std::ranges::all_of(reads_from(init_and_body(moved), write.buffer), is_local)) {
        fail("{}: it reads elements of {} that other iterations write", step, quote(write.buffer->name));
      }
    }
  }
  kernel_.stages[stage] = std::move(moved);
  touch(loop);
}

std::string Schedule::stage(size_t user, const std::string& buffer, const std::vector<Digit>& given_layout,
                            const Expr& loop) {
  Schedule next = *this;
  auto& stages = next.kernel_.stages;
  Stage& target = stages.at(user);
  const std::string step = fmt::format("stage({})", buffer);
  const std::vector<Buffer> used = free_buffers(init_and_body(target));
  const auto found = std::ranges::find(used, buffer, &BufferNode::name);
  if (found == used.end())
    fail("{}: stage {} uses only {}", step, quote(target.name),
         join(used, [](const Buffer& b) { return quote(b->name); }));
  const Buffer& original = *found;
  const bool is_result = writes(target, original);
  if (tensorized_.contains(target.name) || has_effects(target.body))
    fail("{}: stage {} is tensorized or calls a function", step, quote(target.name));
  for (const Stage& other : stages) {
    const bool is_partner = is_result ? &other != &target : writes(other, original);
    if (is_partner && shared_loops(other, target) > 0 &&
        (writes(other, original) || !reads_from(code_of(other), original).empty())) {
      fail("{}: stage {} uses it inside the same loops", step, quote(other.name));
    }
    if (is_result && &other != &target && writes(other, original))
      fail("{}: stage {} writes it too", step, quote(other.name));
  }

  std::vector<Digit> layout = given_layout;
  for (size_t axis = 0; given_layout.empty() && axis < original->shape.size(); ++axis) layout.push_back({axis});
  at_place(step, [&] { require_one_to_one(layout, original); });
  const auto mapped = [&](const Exprs& indices) {
    Exprs digits;
    for (const Digit& d : layout)
      digits.push_back(d.modulus ? indices[d.axis] / d.divisor % d.modulus : indices[d.axis] / d.divisor);
    return digits;
  };
  Exprs shape;
  for (const Digit& d : layout)
    shape.push_back(d.modulus ? d.modulus : Facts().simplify(ceil_div(original->shape[d.axis], d.divisor)));
  const std::string name = unused_name(buffer + ".staged");
  const Buffer copy = next.kernel_.temporaries.emplace_back(make_buffer(name, original->dtype, shape));
  const auto redirect = [&](const Access& a) { return a.buffer == original ? Access{copy, mapped(a.indices)} : a; };
  target.init = rewrite_accesses(target.init, redirect);
  target.body = rewrite_accesses(target.body, redirect);

  const Stage host = target;
  Stage copier{name, make_loops("i", is_result ? original->shape : shape)};
  const Exprs at = vars_of(copier.loops);
  const auto is_with_host = [&](const Stage& s) { return s.name == host.name || shared_loops(s, host) > 0; };
  size_t position = 0;
  if (is_result) {
    if (!given_layout.empty()) fail("{}: a result is staged in its own layout", step);
    if (std::ranges::count(host.loops, true, &Loop::is_borrowed) > 0)
      fail("{}: stage {} is computed at another's loop already", step, quote(host.name));
    copier.body = store(original, at, load(copy, at));
    position = std::find_if(stages.rbegin(), stages.rend(), is_with_host).base() - stages.begin();
  } else {
    // What a digit adds past the end is zero.
    Exprs source(original->shape.size(), 0);
    for (size_t i = 0; i < layout.size(); ++i)
      source[layout[i].axis] = source[layout[i].axis] + at[i] * layout[i].divisor;
    Expr exists = true;
    for (size_t axis = 0; axis < source.size(); ++axis) exists = exists & (source[axis] < original->shape[axis]);
    copier.body =
        store(copy, at,
              if_else(Facts().inside(copier.loops).simplify(exists), load(original, source), number(copy->dtype, 0)));
    position = std::ranges::find_if(stages, is_with_host) - stages.begin();
  }
  stages.insert(stages.begin() + static_cast<ptrdiff_t>(position), std::move(copier));
  next.is_changed_ = true;
  if (loop) std::invoke(is_result ? &Schedule::reverse_compute_at : &Schedule::compute_at, next, position, loop);
  *this = std::move(next);
  return name;
}

std::string Schedule::rfactor(const Expr& loop) {
  const std::string step = fmt::format("rfactor({})", loop->text);
  const Loop factored = free_loop(step, loop, false);
  const size_t index = owner_of(loop);
  Stage partial = kernel_.stages[index];
  if (factored.mark != LoopMark::Reduction || !partial.reducer)
    fail("{}: loop {} is not a reduction", step, quote(loop->text));
  if (uses_any(factored.extent, vars_of(partial.loops)) || factored.extent->has_load)
    fail("{}: its extent {} varies; split it, and use the inner loop", step, str(factored.extent));
  for (const Stage& other : kernel_.stages) {
    if (other.name != partial.name && shared_loops(other, partial) > 0)
      fail("{}: stage {} shares its loops; use rfactor first", step, quote(other.name));
  }
  if (tensorized_.contains(partial.name)) fail("{}: the stage is tensorized", step);

  Stage total{partial.name};
  partial.name = unused_name(total.name + ".partial");
  partial.loops[*position_in(partial, loop)].mark = LoopMark::Independent;
  const std::vector<Buffer> results = results_of(partial);
  const Exprs at = writes_of(partial.body)[0].indices;
  Exprs partial_at = at;
  partial_at.push_back(loop);
  std::vector<Buffer> partials;
  for (const Buffer& result : results) {
    Exprs shape = result->shape;
    shape.push_back(factored.extent);
    partials.push_back(kernel_.temporaries.emplace_back(make_buffer(result->name + ".partial", result->dtype, shape)));
  }

  Substitution renamed;
  total.loops = fresh_loops(partial, 0, renamed);
  const Loop across{renamed(loop), factored.extent, LoopMark::Reduction};
  std::erase_if(total.loops, [&](const Loop& l) { return l.var.is(across.var); });
  total.loops.push_back(across);
  total.guards = renamed(guards_without(partial, vars_of(loops_marked(partial, LoopMark::Reduction))));
  total.reducer = partial.reducer;
  total.init = renamed(partial.init);
  Exprs terms;
  for (const Buffer& buffer : partials) terms.push_back(load(buffer, renamed(partial_at)));
  total.body = total.reducer->update(results, renamed(at), terms);

  partial.init = Reducer::assign(partials, partial_at, partial.reducer->identity);
  partial.init_before = {};
  partial.body = rewrite_accesses(partial.body, [&](const Access& a) {
    const auto result = std::ranges::find(results, a.buffer);
    return result == results.end() ? a : Access{partials[result - results.begin()], partial_at};
  });
  touched_.insert({partial.name, total.name});
  is_changed_ = true;
  kernel_.stages[index] = std::move(total);
  return kernel_.stages.insert(kernel_.stages.begin() + static_cast<ptrdiff_t>(index), std::move(partial))->name;
}

void Schedule::replace_stage(size_t stage, const Stmt& code) {
  Stage& old = kernel_.stages.at(stage);
  old = {old.name, {}, {}, block({code})};
}

void Schedule::insert_stage(size_t position, Stage stage) {
  auto& stages = kernel_.stages;
  stage.name = unused_name(stage.name);
  if (std::ranges::any_of(stages, [&](const Stage& other) { return shared_loops(other, stage) > 0; }))
    touched_.insert(stage.name);
  stages.insert(stages.begin() + static_cast<ptrdiff_t>(position), std::move(stage));
}

void Schedule::expose(const Buffer& temporary) {
  std::erase(kernel_.temporaries, temporary);
  kernel_.buffers.push_back(temporary);
}

}  // namespace treadle
