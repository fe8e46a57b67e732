// If the scanned axis is the innermost, vectors run along it and are scanned in registers. If not, they run across a
// strip of columns. When there are too few rows or strips for the threads, the threads share chunks of the axis:
// each scans one chunk, and then folds its next, whose total the others need.

#include "ops/scan.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

constexpr int64_t kChunkBytes = 96 << 10;  ///< Two of a thread's chunks stay in L2.
constexpr int64_t kWorthSplitting = 32 << 10;
constexpr int64_t kWidestStrip = 2048;
constexpr int kUnrolled = 4;

/// Both sides of a choice are evaluated, as vectors need.
Reducer without_branches(Reducer reducer) {
  for (Expr& member : reducer.combined)
    member = rewrite(member, [](const Expr& e) { return e->op == Op::If ? apply(Op::Select, e->args) : e; });
  return reducer;
}

class ScanGenerator {
 public:
  ScanGenerator(Builder& b, const routines::Scan& routine, const Target& target)
      : b_(b), r_(routine), fold_(*routine.reducer), carry_(*ops::carry_of(routine.reducer)), outer_(routine.axes) {
    const auto serial = std::ranges::find(outer_, LoopMark::Serial, &Loop::mark);
    step_ = *serial;
    has_columns_ = serial + 1 != outer_.end();
    outer_.erase(serial);
    column_ = has_columns_ ? outer_.back() : Loop{variable("column"), 1};
    if (has_columns_) outer_.pop_back();
    for (const Expr& member : fold_.left) element_bytes_ = std::max(element_bytes_, size_of(member->dtype));
    // A function that can fail must see only the operands that are really there.
    if (std::ranges::none_of(fold_.combined, [](const Expr& e) { return e->has_check; })) {
      lanes_ = target.lanes(element_bytes_);
      fold_ = without_branches(fold_);
      carry_ = without_branches(carry_);
    }
  }

  void run() {
    const Expr threads = thread_count(b_);
    const Expr rows = count_of(outer_);
    const Expr share = ceil_div(column_.extent, ceil_div(threads, max(rows, 1)));
    strip_ = b_.let("strip", has_columns_ ? clamp(ceil_div(share, 256) * 256, 256, kWidestStrip) : 1);
    const Expr strips = b_.let("strips", ceil_div(column_.extent, strip_));
    const Expr tasks = b_.let("tasks", select(step_.extent > 0, rows * strips, 0));
    const Expr size = step_.extent * min(strip_, column_.extent);
    streams_ = b_.let("streams", may_stream());

    const auto open = [&](const Expr& task) {
      enter(b_, outer_, task / strips);
      left_ = b_.let("left", task % strips * strip_);
      width_ = b_.let("width", has_columns_ ? min(column_.extent - left_, strip_) : 1);
    };
    b_.when((rows < 64) & (size >= kWorthSplitting) & (tasks < threads),
            [&] {
              b_.loop("task", tasks, LoopMark::Serial, [&](const Expr& task) {
                open(task);
                scan_in_parts(threads);
              });
            },
            [&] {
              b_.parallel("task", tasks, grain_for(size * 4), [&](const Expr& task) {
                open(task);
                walk({.first = 0, .end = step_.extent}, allocate("held", 1));
              });
            });
  }

 private:
  /// For each member of the tuple, some carried values for each column of the strip.
  using State = std::vector<Buffer>;

  struct Walk {
    Expr first;
    Expr end;
    bool writes = true;
    Expr has_start = false;
    State starts;
    Expr part;   ///< Which of `starts` is the fold before `first`.
    Expr ahead;  ///< If set, the steps to prefetch ahead by.
  };

  const Loop& inner() const { return has_columns_ ? column_ : step_; }
  bool writes_forward() const { return is_int(linear_coefficient(r_.results[0][0], inner().var).value_or(Expr()), 1); }

  Expr may_stream() const {
    Expr may = lanes_ > 1 && writes_forward();
    for (const Expr& result : r_.results) {
      const Buffer& buffer = result->buffer;
      const int size = size_of(buffer->dtype);
      may = may & (size * lanes_ >= 16) & (buffer->shape[0] * size >= kStreamingBytes) &
            eq(distance_to_alignment(address(buffer, {0}), kCacheLine), 0);
    }
    return may;
  }

  State allocate(const char* name, const Expr& count) {
    State state;
    const Expr width = has_columns_ ? min(column_.extent, kWidestStrip) : 1;
    for (const Expr& member : carry_.left)
      state.push_back(b_.alloc(name, member->dtype, Facts().simplify({count, width})));
    return state;
  }

  static Exprs read(const State& state, const Expr& part, const Expr& j, int lanes) {
    Exprs values;
    for (const Buffer& member : state) values.push_back(run_at(member, {part, j}, lanes));
    return values;
  }

  Exprs named(Exprs values, int lanes) {
    for (Expr& value : values) value = b_.let("fold", broadcast(value, lanes));
    return values;
  }

  void assign(const Exprs& places, const Exprs& values) {
    const Exprs all = named(values, places[0]->lanes);
    for (size_t i = 0; i < all.size(); ++i) b_.set(places[i], all[i]);
  }

  /// Puts the step `k` and the strip's column `j` in place, but leaves the inner of the two as its variable.
  Expr but_inner(const Expr& e, const Expr& k) const { return has_columns_ ? Substitution(step_.var, k)(e) : e; }
  Expr inner_index(const Expr& k, const Expr& j) const { return has_columns_ ? left_ + j : k; }

  Exprs terms(const Expr& k, const Expr& j, int lanes) {
    Exprs values;
    for (const Expr& operand : r_.terms)
      values.push_back(lanes_of(b_, lanes, but_inner(operand, k), inner().var, inner_index(k, j)));
    return values;
  }

  void write(const Exprs& so_far, const Expr& k, const Expr& j, int lanes) {
    for (size_t i = 0; i < r_.results.size(); ++i) {
      const Buffer& result = r_.results[i]->buffer;
      const Expr value = b_.let("result", Substitution(fold_.left, ops::operands_for(fold_, so_far))(r_.outputs[i]));
      const auto offset = [&](int lane) {
        return Substitution(inner().var, inner_index(k, j) + lane)(but_inner(r_.results[i][0], k));
      };
      if (lanes > 1 && !writes_forward()) {
        b_.set(run_at(result, {offset(lanes - 1)}, lanes),
               shuffle(value, value, lanes, [&](int lane) { return lanes - 1 - lane; }));
        continue;
      }
      store_or_stream(b_, streams_, result, offset(0), value);
    }
  }

  /// Covers the inner axis from `first` to `end` with vectors that start where the result's offset is a multiple of
  /// their length. `body` gets a position, the lanes, and how many such vectors.
  void in_vectors(const Expr& k, const Expr& first, const Expr& end, int unrolled,
                  const std::function<void(const Expr&, int, int)>& body) {
    const Expr offset = Substitution(inner().var, inner_index(first, first))(but_inner(r_.results[0][0], k));
    Expr done = b_.let("aligned", first + min(writes_forward() ? -offset % lanes_ : 0, max(end - first, 0)));
    b_.range("head", first, done, [&](const Expr& i) { body(i, 1, 1); });
    for (int count = unrolled; count >= 1; count /= kUnrolled) {
      const Expr steps = b_.let("steps", max(end - done, 0) / (count * lanes_));
      b_.loop("vector", steps, LoopMark::Serial,
              [&](const Expr& turn) { body(done + turn * (count * lanes_), lanes_, count); });
      done = b_.let("done", done + steps * (count * lanes_));
    }
    b_.range("tail", done, end, [&](const Expr& i) { body(i, 1, 1); });
  }

  /// Sklansky's network: in each block of lanes, the second half takes in the last lane of the first.
  Exprs scanned(Exprs values) {
    const int lanes = values[0]->lanes;
    for (int half = 1; half < lanes; half *= 2) {
      Exprs before;
      for (const Expr& v : values)
        before.push_back(shuffle(v, v, lanes, [&](int lane) { return (lane & -(2 * half)) + half - 1; }));
      const Exprs folded = named(fold_.combine(named(before, lanes), values), lanes);
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = b_.let("scanned", shuffle(values[i], folded[i], lanes,
                                              [&](int lane) { return lane & half ? lanes + lane : lane; }));
    }
    return values;
  }

  static Exprs last_lanes(Exprs values) {
    for (Expr& v : values) v = lane_of(v, v->lanes - 1);
    return values;
  }

  void prefetch_terms(const Expr& k, const Expr& j, int elements) {
    for (const Expr& read : loads_in(r_.terms[0])) {
      if (read[0]->has_load || read[0]->has_check || !uses(read, step_.var)) continue;
      for (int lane = 0; lane < elements; lane += static_cast<int>(kCacheLine) / size_of(read->dtype)) {
        const Expr offset = Substitution(inner().var, inner_index(k, j) + lane)(but_inner(read[0], k));
        prefetch(b_, address(read->buffer, {offset}));
      }
    }
  }

  /// The carry waits on one step for several vectors, which are scanned as one without it.
  void scan_row(const Walk& walk, const Exprs& held) {
    in_vectors({}, walk.first + 1, walk.end, kUnrolled, [&](const Expr& k, int lanes, int count) {
      if (walk.ahead && count > 1) prefetch_terms(k + walk.ahead, 0, lanes * count);
      const Exprs before = named(ops::operands_for(fold_, held), lanes);
      Exprs own;
      for (int i = 0; i < count; ++i) {
        const Exprs next = scanned(terms(k + i * lanes, 0, lanes));
        own = i == 0 ? next : named(fold_.combine(named(last_lanes(own), lanes), next), lanes);
        if (walk.writes && lanes > 1) write(named(fold_.combine(before, own), lanes), k + i * lanes, 0, lanes);
      }
      assign(held, carry_.combine(held, ops::operands_for(carry_, last_lanes(own))));
      if (walk.writes && lanes == 1) write(held, k, 0, 1);
    });
  }

  /// The order does not matter to a sum, so each lane keeps its own.
  void sum_row(const Walk& walk, const Expr& held) {
    const Expr partial = b_.cell("partial", broadcast(-number(held->dtype, 0), lanes_));
    in_vectors({}, walk.first + 1, walk.end, kUnrolled, [&](const Expr& k, int lanes, int count) {
      const auto term = [&](int i) { return terms(k + i * lanes, 0, lanes)[0]; };
      const Expr sum = count == 1 ? term(0) : (term(0) + term(1)) + (term(2) + term(3));
      const Expr& total = lanes == 1 ? held : partial;
      b_.set(total, total + cast(held->dtype, sum));
    });
    b_.set(held, held + apply(Op::ReduceAdd, {partial}));
  }

  /// Leaves the fold up to the end in `held`.
  void walk(const Walk& walk, const State& held) {
    const auto take_step = [&](const Expr& k, bool is_first) {
      const auto body = [&](const Expr& j, int lanes, int) {
        const Exprs places = read(held, 0, j, lanes);
        const Exprs own = ops::operands_for(carry_, terms(k, j, lanes));
        assign(places, is_first ? own : carry_.combine(places, own));
        if (is_first && !walk.starts.empty())
          b_.when(walk.has_start, [&] { assign(places, carry_.combine(read(walk.starts, walk.part, j, lanes), own)); });
        if (walk.writes) write(places, k, j, lanes);
      };
      has_columns_ ? in_vectors(k, 0, width_, 1, body) : body(0, 1, 1);
    };
    take_step(walk.first, true);
    if (has_columns_) {
      b_.range("k", walk.first + 1, walk.end, [&](const Expr& k) { take_step(k, false); });
    } else if (!walk.writes && fold_.is_sum() && lanes_ > 1) {
      sum_row(walk, read(held, 0, 0, 1)[0]);
    } else {
      scan_row(walk, read(held, 0, 0, 1));
    }
  }

  void for_each_column(const std::function<void(const Expr&)>& body) { b_.loop("j", width_, LoopKind::Plain, body); }

  void scan_in_parts(const Expr& threads) {
    const Expr& size = step_.extent;
    const Expr longest = max(kChunkBytes / (width_ * element_bytes_), 1);
    const Expr rounds = b_.let("rounds", ceil_div(size, threads * longest));
    const Expr length = b_.let("length", max(ceil_div(size, max(rounds * threads, 1)), 1));
    // Entry 0 of `folds` covers all the earlier rounds. The others get a chunk's total.
    const State folds = allocate("folds", threads + 1);
    const State starts = allocate("starts", threads);
    b_.loop("round", rounds + 1, LoopMark::Serial, [&](const Expr& round) {
      const auto is_needed = [&](const Expr& part) { return (round * threads + part + 1) * length < size; };
      b_.parallel("part", threads, 1, [&](const Expr& part) {
        const State held = allocate("held", 1);
        const Expr next = b_.let("next", (round * threads + part) * length);
        const Expr first = b_.let("first", max(next - threads * length, 0));
        b_.when((round > 0) & (first < size), [&] {
          walk({first, b_.let("end", min(first + length, size)), true, first > 0, starts, part, threads * length},
               held);
        });
        b_.when(is_needed(part), [&] {
          walk({next, next + length, false}, held);
          for_each_column([&](const Expr& j) { assign(read(folds, part + 1, j, 1), read(held, 0, j, 1)); });
        });
      });
      b_.loop("part", threads, LoopMark::Serial, [&](const Expr& part) {
        for_each_column([&](const Expr& j) {
          const Exprs so_far = read(folds, 0, j, 1);
          const Exprs total = read(folds, part + 1, j, 1);
          assign(read(starts, part, j, 1), so_far);
          b_.when(is_needed(part), [&] {
            b_.when(
                eq(round + part, 0), [&] { assign(so_far, total); },
                [&] { assign(so_far, carry_.combine(so_far, total)); });
          });
        });
      });
    });
  }

  Builder& b_;
  const routines::Scan& r_;
  Reducer fold_;
  Reducer carry_;
  std::vector<Loop> outer_;
  Loop step_;
  Loop column_;
  bool has_columns_ = false;
  int element_bytes_ = 1;
  int lanes_ = 1;
  Expr streams_;
  Expr strip_;
  Expr left_;  ///< The strip's first column.
  Expr width_;
};

}  // namespace

void generate_scan(Builder& b, const routines::Scan& routine, const Target& target) {
  ScanGenerator(b, routine, target).run();
}

}  // namespace treadle
