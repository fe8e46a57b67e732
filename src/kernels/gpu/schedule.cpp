// The default schedule for GPUs. The loops that a kernel's stages share make its rows. A row goes to one thread, or to
// several lanes of a block, which share out each stage and then add up their partial results. Rows that are too few to
// fill the GPU and long are cut up among blocks, a launch for each stage.

#include <algorithm>
#include <bit>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "kernels/cpu/default_schedule.h"
#include "kernels/gpu/blocks.h"
#include "kernels/gpu/gpu.h"
#include "support/bytes.h"

namespace treadle {
namespace gpu {
namespace {

constexpr int64_t kFewRows = 128;
constexpr int64_t kLongRow = 16 << 10;
/// Of a long reduction, for one block.
constexpr int64_t kPiece = 8 << 10;
constexpr int64_t kMostUnrolled = 8;

int64_t power_of_two(int64_t wanted, int64_t most) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted, 1, most)));
}

std::span<const Loop> inner_loops(const Stage& stage, size_t depth) { return std::span(stage.loops).subspan(depth); }

class RowWriter {
 public:
  RowWriter(const StagedKernel& staged, size_t depth, Choices& choices)
      : stages_(staged.stages), rows_(stages_[0].loops), depth_(depth) {
    rows_.resize(depth);
    for (Stage& stage : stages_) {
      for (const Expr& guard : stage.guards) stage.body = if_then(guard, stage.body);
    }
    choose_lanes(choices);
    for (const Buffer& temporary : staged.temporaries) localize(temporary);
  }

  Stmt run() {
    if (lanes_ == 1) {
      for (Stage stage : stages_) {
        stage.loops.erase(stage.loops.begin(), stage.loops.begin() + static_cast<ptrdiff_t>(depth_));
        locals_.push_back(nest(stage));
      }
      b_.add(spread(rows_, Substitution(slot_, 0)(block(locals_))));
      return b_.finish();
    }
    each_block(b_, ceil_div(count_of(rows_), slots_), [&](const Expr& block) {
      first_row_ = block * slots_;
      for (const Stmt& local : locals_) b_.add(local);
      for (const Stage& stage : stages_) write(stage);
    });
    return b_.finish();
  }

 private:
  void choose_lanes(Choices& choices) {
    int64_t length = 1;
    bool is_ragged = false;
    for (const Stage& stage : stages_) {
      const Expr steps = count_of(inner_loops(stage, depth_));
      // A row of unknown length may have work for every thread of the block.
      length = std::max(length, as_int(steps).value_or(kThreads));
      is_ragged |= uses_any(steps, vars_of(stage.loops));
    }
    const int64_t rows = as_int(Facts().simplify(count_of(rows_))).value_or(kMaxSize);
    const bool is_sparse = stages_[0].routine != nullptr;
    runs_along_rows_ = is_sparse || rows == 1 || (!is_ragged && std::ranges::all_of(stages_, reads_along_rows));
    if (runs_along_rows_) {
      lanes_ = is_sparse ? 32 : length <= 8 ? 1 : power_of_two(length / 4, kThreads);
    } else if (!is_ragged && length >= 64 && estimate(count_of(rows_)) < 32 << 10) {
      lanes_ = kThreads / power_of_two(rows, rows < 4096 ? 8 : 32);
    }
    if (lanes_ > 1) {
      std::vector<int64_t> options;
      for (int64_t lanes = std::max<int64_t>(lanes_ / 8, 2); lanes <= std::min(lanes_ * 4, kThreads); lanes *= 2)
        options.push_back(lanes);
      lanes_ = choices.pick("row_lanes", options, lanes_);
    }
    slots_ = lanes_ == 1 ? 1 : std::clamp<int64_t>(rows, 1, kThreads / lanes_);
  }

  /// Cuts a temporary down to the rows of one block, if each row has a part of its own.
  void localize(const Buffer& temporary) {
    std::vector<Access> accesses;
    for (const Stage& stage : stages_) {
      for (const auto& found : {reads_of(code_of(stage)), writes_of(code_of(stage))})
        std::ranges::copy_if(found, std::back_inserter(accesses),
                             [&](const Access& a) { return a.buffer == temporary; });
    }
    std::vector<size_t> kept;
    Exprs shape = {slots_};
    for (const int axis : storage_order(temporary)) {
      const bool is_row = std::ranges::any_of(rows_, [&](const Loop& row) {
        return std::ranges::all_of(accesses, [&](const Access& a) { return a.indices[axis].is(row.var); });
      });
      if (!is_row) shape.push_back(temporary->shape[kept.emplace_back(axis)]);
    }
    if (temporary->shape.size() - kept.size() < rows_.size()) return b_.add(alloc(temporary));
    const Buffer local = make_buffer(temporary->name, temporary->dtype, shape);
    locals_.push_back(alloc(local));
    for (Stage& stage : stages_) {
      stage = rewrite_accesses(stage, [&](const Access& access) {
        if (access.buffer != temporary) return access;
        Access own{local, {slot_}};
        for (const size_t axis : kept) own.indices.push_back(access.indices[axis]);
        return own;
      });
    }
  }

  /// Runs what `body` writes on the first so many lanes of each of the block's rows.
  void on_lanes(int64_t count, const Each& body) {
    b_.loop("row", slots_, runs_along_rows_ ? LoopKind::ThreadY : LoopKind::ThreadX, [&](const Expr& slot) {
      b_.loop("lane", count, runs_along_rows_ ? LoopKind::ThreadX : LoopKind::ThreadY, [&](const Expr& lane) {
        const Expr row = b_.let("row", first_row_ + slot);
        const Stmt code = Substitution(slot_, slot)(b_.capture([&] { body(lane); }));
        b_.add(if_then(row < count_of(rows_), at_position(rows_, row)(code)));
      });
    });
  }

  /// A lane's share of the iterations of `loops`.
  Stmt shared_out(std::span<const Loop> loops, const Expr& lane, const Stmt& body) const {
    const size_t first = is_box(loops) ? 0 : loops.size() - 1;
    Expr count = 1;
    for (const Loop& loop : loops.subspan(first)) count = count * max(loop.extent, 0);
    // What a lane keeps between stages stays in registers only if its iterations are unrolled.
    const int64_t iterations = ceil_divide(as_int(Facts().simplify(count)).value_or(kMaxSize), lanes_);
    const bool is_unrolled = iterations <= kMostUnrolled && !has_loop(body);
    const Loop iteration{variable("iteration"), is_unrolled ? iterations : ceil_div(count - lane, lanes_),
                         loops.back().mark, is_unrolled ? LoopKind::Unrolled : LoopKind::Plain};
    const Expr position = iteration.var * lanes_ + lane;
    const Stmt step = at_position(loops.subspan(first), position)(body);
    return nest(loops.first(first), for_loop(iteration, is_unrolled ? if_then(position < count, step) : step));
  }

  void write(Stage stage) {
    stage.loops.erase(stage.loops.begin(), stage.loops.begin() + static_cast<ptrdiff_t>(depth_));
    const std::vector<Loop> own = loops_marked(stage, LoopMark::Independent);
    if (!own.empty()) {
      stage.loops = loops_marked(stage, LoopMark::Reduction);
      on_lanes(lanes_, [&](const Expr& lane) { b_.add(shared_out(own, lane, nest(stage))); });
    } else if (stage.reducer && !stage.loops.empty()) {
      write_reduction(stage);
    } else {
      on_lanes(1, [&](const Expr&) { b_.add(nest(stage)); });
    }
  }

  void write_reduction(const Stage& stage) {
    const Reducer& reducer = *stage.reducer;
    const std::vector<Access> writes = writes_of(stage.body);
    std::vector<Buffer> results;
    std::vector<Buffer> partials;
    for (const Access& write : writes) {
      results.push_back(write.buffer);
      partials.push_back(b_.alloc("partial", write.buffer->dtype, {slots_, lanes_ + 1}));
    }
    const auto partial = [&](const Expr& lane) {
      Exprs members;
      for (const Buffer& buffer : partials) members.push_back(load(buffer, {slot_, lane}));
      return members;
    };
    // What `body` folds into them is left as the lane's partial result.
    const auto fold = [&](const Expr& lane, const std::function<void(const std::vector<Buffer>&)>& body) {
      std::vector<Buffer> cells;
      Exprs held;
      for (const Expr& identity : reducer.identity)
        cells.push_back(held.emplace_back(b_.cell("held", identity))->buffer);
      body(cells);
      b_.add(Reducer::assign(partials, {slot_, lane}, held));
    };
    on_lanes(lanes_, [&](const Expr& lane) {
      fold(lane, [&](const std::vector<Buffer>& cells) {
        b_.add(shared_out(stage.loops, lane, rewrite_accesses(stage.body, [&](const Access& access) {
                            const auto result = std::ranges::find(results, access.buffer);
                            return result == results.end() ? access : Access{cells[result - results.begin()], {}};
                          })));
      });
    });
    const int64_t left = lanes_ > 32 ? 16 : lanes_;
    if (left < lanes_) {
      on_lanes(left, [&](const Expr& lane) {
        fold(lane, [&](const std::vector<Buffer>& cells) {
          b_.loop("part", lanes_ / left, LoopMark::Reduction,
                  [&](const Expr& part) { b_.add(reducer.update(cells, {}, partial(part * left + lane))); });
        });
      });
    }
    on_lanes(1, [&](const Expr&) {
      b_.add(stage.init);
      b_.loop("part", left, LoopMark::Reduction, [&](const Expr& part) {
        Exprs held;
        for (const Access& write : writes) held.push_back(load(write.buffer, write.indices));
        Exprs next = reducer.combine(held, partial(part));
        for (Expr& member : next) member = b_.let("next", member);
        for (size_t i = 0; i < next.size(); ++i) b_.set(held[i], next[i]);
      });
    });
  }

  std::vector<Stage> stages_;
  std::vector<Loop> rows_;
  size_t depth_;
  int64_t lanes_ = 1;
  int64_t slots_ = 1;  ///< The rows of a block.
  bool runs_along_rows_ = false;
  Expr slot_ = variable("slot");
  Expr first_row_;
  Stmts locals_;
  Builder b_;
};

Stmt write_rows(const Stage& stage, Choices& choices) {
  const size_t depth = count_spreadable(stage.loops);
  return depth == stage.loops.size() && !stage.init ? spread(stage, choices)
                                                    : RowWriter({.stages = {stage}}, depth, choices).run();
}

/// Blocks reduce pieces of each row, and a second launch their results.
Stmt write_in_pieces(const Stage& stage, Choices& choices) {
  const std::vector<Loop> reduction = loops_marked(stage, LoopMark::Reduction);
  if (!stage.reducer || reduction.empty()) return write_rows(stage, choices);
  Schedule s({.stages = {stage}});
  Expr whole = reduction[0].var;
  for (const Loop& loop : std::span(reduction).subspan(1)) whole = s.fuse(whole, loop.var);
  Exprs order = vars_of(loops_marked(stage, LoopMark::Independent));
  order.insert(order.begin(), s.split(whole, kPiece).first);
  s.rfactor(order[0]);
  s.reorder(order);
  Stmts code;
  for (const Buffer& temporary : s.kernel().temporaries) code.push_back(alloc(temporary));
  for (const Stage& part : s.kernel().stages) code.push_back(write_rows(part, choices));
  return block(code);
}

/// A stage with serial loops, or with loops in its body.
Stmt write_in_order(Stage stage, const Target& target) {
  if (has_loop(stage.body, is_bound)) return nest(stage);
  if (const auto scatter = generate_scatter(stage, target)) return *scatter;
  const size_t depth = count_spreadable(stage.loops);
  const std::vector<Loop> outer(stage.loops.begin(), stage.loops.begin() + static_cast<ptrdiff_t>(depth));
  stage.loops.erase(stage.loops.begin(), stage.loops.begin() + static_cast<ptrdiff_t>(depth));
  std::vector<Loop> inner;
  for (; !stage.init && !stage.loops.empty() && stage.loops.back().mark == LoopMark::Independent;
       stage.loops.pop_back())
    inner.insert(inner.begin(), stage.loops.back());
  if (inner.empty() || !is_box(inner)) {
    stage.body = nest(inner, stage.body);
    return outer.empty() ? spread_top_loops(nest(stage)) : spread(outer, nest(stage));
  }
  Builder b;
  stage.body = b.capture(
      [&] { each_thread(b, count_of(inner), [&](const Expr& t) { b.add(at_position(inner, t)(stage.body)); }); });
  each_block(b, count_of(outer), [&](const Expr& block) { b.add(at_position(outer, block)(nest(stage))); });
  return b.finish();
}

Stmt stage_by_stage(const StagedKernel& staged, Stmt (*write)(const Stage&, Choices&), const Target& target,
                    Choices& choices) {
  Stmts code;
  for (const Buffer& temporary : staged.temporaries) code.push_back(alloc(temporary));
  for (const Stage& stage : staged.stages)
    code.push_back(is_free(stage) ? write(stage, choices) : write_in_order(stage, target));
  return block(code);
}

}  // namespace
}  // namespace gpu

Stmt spread_top_loops(const Stmt& code) {
  if (code->kind == StmtKind::Block) {
    Stmts parts = code->body;
    for (Stmt& part : parts) part = spread_top_loops(part);
    return block(parts);
  }
  if (has_loop(code, is_bound)) return code;
  std::vector<Loop> loops;
  Stmt body = code;
  unnest(body, [&](const Stmt& s) {
    loops.push_back(loop_of(s));
    if (gpu::count_spreadable(loops) == loops.size()) return true;
    loops.pop_back();
    return false;
  });
  return loops.empty() ? code : gpu::spread(loops, body);
}

Stmt gpu_default_schedule(const StagedKernel& staged, const Target& target, Choices& choices) {
  using namespace gpu;
  if (!std::ranges::all_of(staged.stages, is_free) || (staged.stages.size() == 1 && !staged.stages[0].init))
    return stage_by_stage(staged, write_rows, target, choices);
  Schedule shared(staged);
  const size_t depth = std::min(share_outer_loops(shared), count_spreadable(staged.stages[0].loops));
  Expr longest = 0;
  bool is_known = true;
  for (const Stage& stage : staged.stages) {
    longest = max(longest, count_of(inner_loops(stage, depth)));
    is_known &= is_box(stage.loops) && !longest->has_load;
  }
  const Expr rows = count_of(std::span(staged.stages[0].loops).first(depth));
  const Expr cuts_rows = is_known ? Facts().simplify((rows < kFewRows) & (longest > kLongRow)) : false;
  const Stmt whole = is_int(cuts_rows, 1) ? Stmt() : RowWriter(shared.kernel(), depth, choices).run();
  return if_then(cuts_rows, is_int(cuts_rows, 0) ? Stmt() : stage_by_stage(staged, write_in_pieces, target, choices),
                 whole);
}

}  // namespace treadle
