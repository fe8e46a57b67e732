#include <algorithm>

#include "arith/facts.h"
#include "kernels/gpu/scan.h"
#include "support/bytes.h"

namespace treadle::gpu {
namespace {

/// So many threads of a block each watch one of the tiles before theirs.
constexpr int64_t kWindow = 128;
/// A block waits so long before it first looks. Sooner, the tiles before are rarely done, and asking only delays them.
constexpr int kPauseNanoseconds = 1200;
/// Each tile has a cache line of the board to itself, so that its readers do not hold up its neighbours.
constexpr int64_t kLineWords = 16;

/// What is known of a tile: nothing yet, its own fold, or that of its line up to its end.
enum Status : uint8_t { kUnknown, kOwn, kPrefix };

/// Each word has the status above 32 bits of a tuple. A reader that finds one status in all of them has a whole tuple,
/// so neither side needs a fence.
class Board {
 public:
  Board(Builder& b, const Reducer& reducer, const Expr& tiles) : b_(b), reducer_(reducer) {
    for (const Expr& member : reducer.left) width_ += size_of(member->dtype) == 8 ? 2 : 1;
    words_ = b.alloc("board", DType::U64, {tiles * stride() + kLineWords});
    b.add(evaluation(call(Service::kClear, DType::I32, {address(words_, {0}), words_->shape[0] * 8})));
  }

  /// Tiles go to blocks in the order in which those start, so a block only ever waits for running ones.
  Expr take_ticket() const { return cast(DType::I64, call(Service::kTicket, DType::I32, {address(words_, {0})})); }

  void publish(const Expr& tile, const Exprs& tuple, Status status) const {
    int64_t next = 0;
    for (const Expr& member : tuple) {
      const Expr bits = b_.let("bits", cast(DType::U64, bitcast(bits_type(member->dtype), member)));
      for (int shift = 0; shift < std::max(8 * size_of(member->dtype), 32); shift += 32) {
        const Expr word = ((bits >> shift) & 0xffffffff) | (int64_t{status} << 32);
        b_.add(evaluation(call(Service::kPublish, DType::I32, {place(tile, next++), word})));
      }
    }
  }

  /// Waits until something is known of a tile. Returns its status, and then the tuple.
  std::pair<Expr, Exprs> await(const Expr& tile) const {
    const Buffer seen = b_.alloc("seen", DType::U64, {width_});
    const Expr status = b_.cell("status", number(DType::U64, kUnknown));
    b_.repeat_while(eq(status, int{kUnknown}), [&] {
      Expr agree = true;
      for (int64_t i = 0; i < width_; ++i) {
        b_.store(seen, {i}, call(Service::kPeek, DType::U64, {place(tile, i)}));
        if (i > 0) agree = agree & eq(load(seen, {i}) >> 32, load(seen, {0}) >> 32);
      }
      b_.set(status, select(agree, load(seen, {0}) >> 32, int{kUnknown}));
    });
    Exprs tuple;
    for (int64_t next = 0; const Expr& member : reducer_.left) {
      Expr bits = load(seen, {next++}) & 0xffffffff;
      if (size_of(member->dtype) == 8) bits = bits | (load(seen, {next++}) << 32);
      tuple.push_back(bitcast(member->dtype, cast(bits_type(member->dtype), bits)));
    }
    return {status, tuple};
  }

 private:
  int64_t stride() const { return round_up(width_, kLineWords); }
  Expr place(const Expr& tile, int64_t word) const { return address(words_, {tile * stride() + word + kLineWords}); }

  Builder& b_;
  const Reducer& reducer_;
  int64_t width_ = 0;
  Buffer words_;
};

/// Decoupled look-back. The fold runs from the nearest known prefix onward, one tile at a time. That gives the same
/// bits whichever prefix is the nearest, so runs repeat exactly.
void look_back(Builder& b, const TiledScan& scan) {
  const Reducer& carry = *scan.carry;
  const Board board(b, carry, scan.lines * scan.tiles);
  each_block(b, scan.lines * scan.tiles, [&](const Expr&) {
    const Expr ticket = load(b.alloc("ticket", DType::I64, {}), {});
    b.set(ticket, board.take_ticket());
    const Expr number = variable("number");
    b.add(let(number, clamp(ticket, 0, INT32_MAX - 2)));
    const bool has_one_line = is_int(scan.lines, 1);
    const Expr line = b.let("line", has_one_line ? 0 : number / scan.tiles);
    const Expr tile = b.let("tile", has_one_line ? number : number % scan.tiles);
    const Exprs own = scan.fold(line, tile);

    const Tuples window(b, "window", carry, {kWindow});
    const Tuples before(b, "before", carry, {});
    const Expr nearest = b.cell("nearest", cast(DType::I32, select(tile > 0, kWindow, 0)));
    b.when(tile > 0, [&] { board.publish(number, own, kOwn); }, [&] { board.publish(number, own, kPrefix); });
    b.add(if_then(tile > 0, evaluation(call(Service::kPause, DType::I32, {kPauseNanoseconds}))));
    b.repeat_while(eq(nearest, kWindow), [&] {
      each_thread(b, kWindow, [&](const Expr& t) {
        b.when(t < tile, [&] {
          const auto [status, tuple] = board.await(number - 1 - t);
          b.add(window.set({t}, tuple));
          b.add(if_then(eq(status, int{kPrefix}), atomic(Op::Min, nearest->buffer, {}, cast(DType::I32, t))));
        });
      });
    });
    b.when(tile > 0, [&] {
      const Expr first = b.index("first", cast(DType::I64, nearest));
      const Tuples held(b, "held", carry, {});
      b.add(held.set({}, window({first})));
      b.loop("step", first, LoopMark::Serial,
             [&](const Expr& step) { b.add(carry.update(held.arrays, {}, window({first - 1 - step}))); });
      board.publish(number, combined(b, carry, held({}), own), kPrefix);
      b.add(before.set({}, held({})));
    });
    scan.finish(line, tile, before({}), own);
  });
}

/// One block scans each line of `folds`. Each of its threads takes a run of them.
void scan_lines(Builder& b, const Tuples& folds, const Tuples& prefixes, const TiledScan& scan, const Target& target) {
  const Reducer& carry = *scan.carry;
  const Expr run = ceil_div(scan.tiles, kThreads);
  each_block(b, select(scan.tiles > 1, scan.lines, 0), [&](const Expr& line) {
    const Tuples totals(b, "totals", carry, {kThreads});
    const auto each_of_run = [&](const Expr& t, const Each& body) {
      b.range("tile", t * run, min((t + 1) * run, scan.tiles), body);
    };
    each_thread(b, kThreads, [&](const Expr& t) {
      // A thread with no run passes on some tuple, which nothing reads.
      b.add(totals.set({t}, folds({line, select(t * run < scan.tiles, t * run, 0)})));
      each_of_run(t, [&](const Expr& tile) {
        b.add(if_then(tile > t * run, carry.update(totals.arrays, {t}, folds({line, tile}))));
        b.add(prefixes.set({line, tile}, totals({t})));
      });
    });
    scan_block(b, totals, carry, target);
    each_thread(b, kThreads, [&](const Expr& t) {
      b.when(t > 0, [&] {
        each_of_run(t, [&](const Expr& tile) {
          b.add(prefixes.set({line, tile}, combined(b, carry, totals({t - 1}), prefixes({line, tile}))));
        });
      });
    });
  });
}

}  // namespace

Tuples::Tuples(Builder& b, const std::string& name, const Reducer& reducer, const Exprs& shape) {
  for (const Expr& member : reducer.left) arrays.push_back(b.alloc(name, member->dtype, shape));
}

Exprs Tuples::operator()(const Exprs& at) const {
  Exprs members;
  for (const Buffer& array : arrays) members.push_back(load(array, at));
  return members;
}

Stmt Tuples::set(const Exprs& at, const Exprs& values) const { return Reducer::assign(arrays, at, values); }

Exprs combined(Builder& b, const Reducer& reducer, const Exprs& left, const Exprs& right) {
  Exprs members = reducer.combine(left, right);
  for (Expr& member : members) member = b.let("folded", member);
  return members;
}

void scan_block(Builder& b, const Tuples& tuples, const Reducer& reducer, const Target& target) {
  const auto fold_into = [&](const Expr& to, const Expr& from) {
    b.add(tuples.set({to}, combined(b, reducer, tuples({from}), tuples({to}))));
  };
  if (target.device == DeviceKind::Cuda) {
    const Loop step{variable("step"), kThreads - 1, LoopMark::Serial, LoopKind::Scanned};
    return b.loop(step, [&] { fold_into(step.var + 1, step.var); });
  }
  constexpr int64_t kRun = 16;
  each_thread(b, kThreads / kRun, [&](const Expr& t) {
    b.loop("step", kRun - 1, LoopMark::Serial,
           [&](const Expr& step) { fold_into(t * kRun + step + 1, t * kRun + step); });
  });
  b.loop("run", (kThreads / kRun) - 1, LoopMark::Serial,
         [&](const Expr& run) { fold_into(run * kRun + (2 * kRun - 1), run * kRun + (kRun - 1)); });
  each_thread(b, kThreads, [&](const Expr& t) {
    b.when((t >= kRun) & (t % kRun < kRun - 1), [&] { fold_into(t, t / kRun * kRun - 1); });
  });
}

void scan_tiles(Builder& b, const TiledScan& scan, const Target& target) {
  if (Facts().proves(scan.tiles <= 1)) {
    return each_block(b, scan.lines * scan.tiles, [&](const Expr& line) {
      const Exprs own = scan.fold(line, 0);
      scan.finish(line, 0, own, own);
    });
  }
  if (target.device == DeviceKind::Cuda && scan.finish_needs_fold) return look_back(b, scan);
  const Tuples folds(b, "folds", *scan.carry, {scan.lines, scan.tiles});
  each_block(b, {select((scan.tiles > 1) | !scan.finish_needs_fold, scan.lines, 0), scan.tiles},
             [&](const Exprs& at) { b.add(folds.set(at, scan.fold(at[0], at[1]))); });
  const Tuples prefixes(b, "prefixes", *scan.carry, {scan.lines, scan.tiles});
  scan_lines(b, folds, prefixes, scan, target);
  const auto before = [&](const Expr& line, const Expr& tile) { return prefixes({line, tile - 1}); };
  if (scan.finish_needs_fold) {
    return each_block(b, {scan.lines, scan.tiles}, [&](const Exprs& at) {
      const Exprs own = scan.fold(at[0], at[1]);
      scan.finish(at[0], at[1], before(at[0], at[1]), own);
    });
  }
  const std::vector<Loop> loops = make_loops("tile", {scan.lines, scan.tiles});
  const Exprs at = vars_of(loops);
  b.add(spread(loops, b.capture([&] { scan.finish(at[0], at[1], before(at[0], at[1]), folds(at)); })));
}

}  // namespace treadle::gpu
