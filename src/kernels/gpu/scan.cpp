// A block reads a tile of a line into shared memory, neighbouring threads taking neighbouring elements. There each
// thread scans a run, the block scans the runs' totals, and the tile is written out as it was read.

#include "kernels/gpu/scan.h"

#include <algorithm>

#include "arith/facts.h"
#include "ops/scan.h"
#include "support/bytes.h"

namespace treadle::gpu {
namespace {

/// A thread takes a whole line if that is this short, or if there are this many side by side in memory.
constexpr int64_t kShortLine = 64;
constexpr int64_t kManyLines = 2048;
/// Such a line fills the GPU even with the largest tiles.
constexpr int64_t kLongLine = 2 << 20;

/// The elements of a thread. An odd count keeps the runs in different banks.
int64_t run_length(const Reducer& reducer, const Expr& lines, const Expr& length, const Target& target,
                   Choices& choices) {
  int64_t bytes = 0;
  for (const Expr& member : reducer.left) bytes += std::max(size_of(member->dtype), 4);
  const int64_t enough = ceil_divide(as_int(length).value_or(kMaxSize), kThreads) | 1;
  const auto run_of = [&](int64_t room) { return (std::clamp<int64_t>(room / bytes, 1, enough) - 1) | 1; };
  std::vector<int64_t> options = {run_of(28), run_of(44), run_of(60), run_of(76), run_of(92)};
  // A block that looks back moves no data meanwhile, so its tile should be as large as shared memory allows.
  const bool has_room = target.device == DeviceKind::Cuda && reducer.left.size() == 1;
  if (has_room) options.insert(options.end(), {run_of(124), run_of(172)});
  const bool is_long = as_int(length) ? as_int(length) >= kLongLine : is_int(lines, 1);
  options.erase(std::ranges::unique(options).begin(), options.end());
  return choices.pick("scan_run", options, has_room && is_long ? options.back() : run_of(60));
}

void scan_by_tiles(Builder& b, const routines::Scan& routine, const std::vector<Loop>& lines, const Loop& step,
                   const Target& target, Choices& choices) {
  const Reducer& reducer = *routine.reducer;
  const Expr line_count = Facts().simplify(count_of(lines));
  const int64_t run = run_length(reducer, line_count, step.extent, target, choices);
  const int64_t size = run * kThreads;
  const auto at = [&](const Expr& line, const Expr& position) {
    Substitution place = at_position(lines, line);
    place.set(step.var, position);
    return place;
  };
  // Places within a tile have 32 bits, which saves registers.
  const auto last_of = [&](const Expr& tile) {
    return b.let("last", clamp(step.extent - 1 - tile * size, 0, size - 1));
  };
  std::optional<Tuples> items;
  std::optional<Tuples> totals;
  TiledScan scan{line_count, Facts().simplify(ceil_div(step.extent, size)), ops::carry_of(routine.reducer)};
  scan.fold = [&](const Expr& line, const Expr& tile) {
    items.emplace(b, "items", reducer, Exprs{size});
    totals.emplace(b, "totals", reducer, Exprs{kThreads});
    each_thread(b, kThreads, [&](const Expr& t) {
      // Past the end the last element repeats, which changes nothing before it.
      const Expr last = last_of(tile);
      unrolled(b, run, [&](const Expr& i) {
        const Expr position = b.let("position", tile * size + b.let("item", min(i * kThreads + t, last)));
        b.add(items->set({i * kThreads + t}, at(line, position)(routine.terms)));
      });
    });
    each_thread(b, kThreads, [&](const Expr& t) {
      const Tuples held(b, "held", reducer, {});
      b.add(held.set({}, (*items)({t * run})));
      unrolled(b, run - 1, [&](const Expr& i) {
        b.add(reducer.update(held.arrays, {}, (*items)({t * run + i + 1})));
        b.add(items->set({t * run + i + 1}, held({})));
      });
      b.add(totals->set({t}, held({})));
    });
    scan_block(b, *totals, reducer, target);
    return ops::operands_for(*scan.carry, (*totals)({kThreads - 1}));
  };
  scan.finish = [&](const Expr& line, const Expr& tile, const Exprs& before, const Exprs&) {
    each_thread(b, kThreads, [&](const Expr& t) {
      const Expr last = last_of(tile);
      Exprs earlier = ops::operands_for(reducer, before);
      for (size_t m = 0; m < earlier.size(); ++m)
        earlier[m] = b.let("earlier", if_else(tile > 0, earlier[m], (*totals)({0})[m]));
      unrolled(b, run, [&](const Expr& i) {
        const Expr item = b.let("item", i * kThreads + t);
        const Expr position = b.let("position", tile * size + item);
        b.when(item <= last, [&] {
          const Tuples held(b, "held", reducer, {});
          b.add(held.set({}, (*items)({item})));
          b.when(item >= run,
                 [&] { b.add(held.set({}, combined(b, reducer, (*totals)({item / run - 1}), held({})))); });
          b.when(tile > 0, [&] { b.add(held.set({}, combined(b, reducer, earlier, held({})))); });
          const Substitution so_far(reducer.left, held({}));
          for (size_t m = 0; m < routine.results.size(); ++m)
            b.set(at(line, position)(routine.results[m]), at(line, position)(so_far(routine.outputs[m])));
        });
      });
    });
  };
  scan_tiles(b, scan, target);
}

}  // namespace

void generate_scan(Builder& b, const Stage& stage, const Target& target, Choices& choices) {
  const routines::Scan& routine = *stage.as<routines::Scan>();
  std::vector<Loop> lines = routine.axes;
  const auto serial = std::ranges::find(lines, LoopMark::Serial, &Loop::mark);
  const Loop step = std::move(*serial);
  const Expr side_by_side = count_of({serial + 1, lines.end()});
  lines.erase(serial);
  // Folds that the plain order never forms must not fail a check.
  const bool has_check = std::ranges::any_of(routine.reducer->combined, [](const Expr& e) { return e->has_check; });
  const Expr by_lines = Facts().simplify((step.extent <= kShortLine) |
                                         ((side_by_side >= 32) & (count_of(lines) >= kManyLines)) | has_check);
  const auto tiled = [&] {
    if (!is_int(by_lines, 1)) scan_by_tiles(b, routine, lines, step, target, choices);
  };
  b.when(by_lines, [&] { b.add(spread(stage.loops, stage.body)); }, tiled);
}

}  // namespace treadle::gpu
