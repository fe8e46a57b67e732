#include "kernels/gpu/blocks.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "kernels/match/strides.h"

namespace treadle::gpu {
namespace {

constexpr int64_t kSide = 32;

/// `source` runs along loop number `along`, and the store along the last.
Stmt transpose(const Stage& stage, const Expr& source, size_t along) {
  std::vector<Loop> others = stage.loops;
  const Loop sides[] = {others[along], others.back()};
  others.pop_back();
  others.erase(others.begin() + static_cast<ptrdiff_t>(along));
  Builder b;
  each_block(b, {count_of(others), ceil_div(sides[0].extent, kSide), ceil_div(sides[1].extent, kSide)},
             [&](const Exprs& block) {
               // The extra column puts the elements of a column in different banks.
               const Buffer tile = b.alloc("tile", source->dtype, {kSide, kSide + 1});
               for (const bool reads : {true, false}) {
                 each_thread(b, kThreads, [&](const Expr& t) {
                   unrolled(b, kSide * kSide / kThreads, [&](const Expr& step) {
                     const Expr slow = step * (kThreads / kSide) + t / kSide;
                     const Exprs within = {reads ? t % kSide : slow, reads ? slow : t % kSide};
                     const Exprs at = {block[1] * kSide + within[0], block[2] * kSide + within[1]};
                     const Stmt copy =
                         reads ? store(tile, within, source) : rewrite_exprs(stage.body, [&](const Expr& e) {
                           return same(e, source) ? load(tile, within) : e;
                         });
                     b.add(if_then((at[0] < sides[0].extent) & (at[1] < sides[1].extent),
                                   Substitution(vars_of(sides), at)(at_position(others, block[0])(copy))));
                   });
                 });
               }
             });
  return b.finish();
}

/// A thread takes `lanes` neighbours along the last loop, whose extent is a multiple of that.
Stmt in_vectors_along_rows(const Stage& stage, int64_t lanes) {
  std::vector<Loop> loops = stage.loops;
  const Loop last = loops.back();
  loops.back() = {variable("vector"), Facts().simplify(last.extent / lanes)};
  Builder b;
  b.loop("lane", lanes, LoopKind::Vectorized,
         [&](const Expr& lane) { b.add(Substitution(last.var, loops.back().var * lanes + lane)(stage.body)); });
  return spread(loops, b.finish());
}

/// Whether each access of the stage is to the element with the iteration's own number, or always to the same one.
bool is_one_run(const Stage& stage) {
  const Facts facts = Facts().inside(stage.loops);
  const Expr position = linearize(vars_of(stage.loops), extents_of(stage.loops));
  return std::ranges::all_of(offsets_in(stage.body, stage.loops), [&](const Expr& offset) {
    return !uses_any(offset, vars_of(stage.loops)) || facts.proves_equal(offset, position);
  });
}

/// The last thread takes what is left over.
Stmt in_vectors(const Stage& stage, int64_t lanes) {
  const Expr count = Facts().simplify(count_of(stage.loops));
  const Loop vector{variable("vector"), ceil_div(count, lanes)};
  const Expr first = vector.var * lanes;
  Builder b;
  const auto at_lane = [&](const Expr& lane) {
    b.add(at_position(stage.loops, b.let("element", first + lane))(stage.body));
  };
  b.when(
      first + lanes <= count, [&] { b.loop("lane", lanes, LoopKind::Vectorized, at_lane); },
      [&] { b.loop("lane", count - first, LoopKind::Plain, at_lane); });
  return spread({&vector, 1}, b.finish());
}

Stmt spread_elements(const Stage& stage, Choices& choices) {
  // With fewer, the GPU needs a thread for each element to be busy.
  constexpr int64_t kFewestForVectors = 64 << 10;
  bool has_check = false;
  visit_exprs(stage.body, [&](const Expr& e) { has_check |= e->has_check; });
  const std::vector<Access> writes = writes_of(stage.body);
  if (stage.loops.empty() || writes.empty() || has_check || has_loop(stage.body) ||
      as_int(count_of(stage.loops)).value_or(kMaxSize) < kFewestForVectors)
    return spread(stage.loops, stage.body);
  const Expr written = Facts().simplify(offset_in(writes[0].buffer, writes[0].indices));
  const auto fits_rows = [&](int64_t lanes) {
    return estimate_stride(written, stage.loops.back()) == 1 &&
           Facts().proves(eq(stage.loops.back().extent % lanes, 0));
  };
  const bool is_run = is_one_run(stage);
  std::vector<int64_t> options = {1};
  for (const int64_t lanes : {2, 4, 8}) {
    if (is_run || fits_rows(lanes)) options.push_back(lanes);
  }
  // The widest access is of 16 bytes.
  const int64_t lanes =
      choices.pick("vector_lanes", options, std::min<int64_t>(options.back(), 16 / size_of(writes[0].buffer->dtype)));
  if (lanes == 1) return spread(stage.loops, stage.body);
  return fits_rows(lanes) ? in_vectors_along_rows(stage, lanes) : in_vectors(stage, lanes);
}

}  // namespace

void each_block(Builder& b, const Exprs& box, const std::function<void(const Exprs&)>& body) {
  const Exprs extents = Facts().simplify(box);
  each_block(b, product(extents), [&](const Expr& block) {
    Exprs at = delinearize(block, extents);
    for (size_t axis = 0; axis < at.size(); ++axis) at[axis] = is_int(extents[axis], 1) ? 0 : b.let("tile", at[axis]);
    body(at);
  });
}

size_t count_spreadable(std::span<const Loop> loops) {
  size_t count = 0;
  while (count < loops.size() && loops[count].mark == LoopMark::Independent && !loops[count].extent->has_load &&
         is_box(loops.first(count + 1)))
    ++count;
  return count;
}

Stmt spread(std::span<const Loop> loops, const Stmt& body) {
  Expr count = 1;
  for (const Loop& loop : loops) count = count * max(loop.extent, 0);
  count = Facts().simplify(count);
  const int64_t threads = std::clamp<int64_t>(as_int(count).value_or(kThreads), 1, kThreads);
  // Memory is only kept busy by several loads in flight from each thread.
  const bool is_stream = as_int(count).value_or(0) >= 1 << 20 && !has_loop(body);
  const int64_t steps = is_stream ? 4 : 1;
  Builder b;
  each_block(b, ceil_div(count, threads * steps), [&](const Expr& block) {
    each_thread(b, threads, [&](const Expr& t) {
      unrolled(b, steps, [&](const Expr& step) {
        const Expr position = b.let("position", (block * steps + step) * threads + t);
        b.add(if_then(position < count, at_position(loops, position)(body)));
      });
    });
  });
  return b.finish();
}

Stmt spread(const Stage& stage, Choices& choices) {
  const Expr read = copied_load(stage);
  const auto is_long = [](const Loop& loop) { return estimate(loop.extent) >= kSide / 2; };
  if (!read || stage.loops.size() < 2 || !is_long(stage.loops.back())) return spread_elements(stage, choices);
  const Expr offset = offsets_in(read, stage.loops)[0];
  for (size_t i = 0; i + 1 < stage.loops.size(); ++i) {
    if (is_long(stage.loops[i]) && estimate_stride(offset, stage.loops[i]) == 1 &&
        estimate_stride(offset, stage.loops.back()) >= kSide / 2)
      return transpose(stage, read, i);
  }
  return spread_elements(stage, choices);
}

}  // namespace treadle::gpu
