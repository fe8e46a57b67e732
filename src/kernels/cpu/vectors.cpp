#include "kernels/cpu/vectors.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/match/strides.h"

namespace treadle {

Expr thread_count(Builder& b) { return b.let("threads", call(Service::kThreads, DType::I64, {})); }

Expr outer_grain(const Expr& count, const Expr& work, const Expr& inner_is_better) {
  return select(inner_is_better, count, grain_for(work));
}

void prefetch(Builder& b, const Expr& pointer) { b.add(evaluation(call(Service::kPrefetch, DType::I32, {pointer}))); }

Expr count_blocks(const Expr& split, const Expr& items, const Expr& largest_block, const Expr& tasks_per_block) {
  return call(Service::kCountBlocks, DType::I64, {split, items, largest_block, tasks_per_block});
}

Expr is_uneven(Builder& b, const Expr& tasks) {
  return b.let("is_uneven", ne(call(Service::kIsUneven, DType::I64, {tasks}), 0));
}

Expr piece_of(const Expr& whole, const Expr& first, const Expr& size) {
  return is_int(whole % size, 0) ? size : min(whole - first, size);
}

Expr has_non_finite(const Expr& vector) {
  const Expr each = ~(apply(Op::Abs, {vector}) < identity_of(Op::Min, vector->dtype));
  return vector->lanes == 1 ? each : ne(apply(Op::PackBits, {each}), 0);
}

Expr lanes_of(Builder& b, int lanes, const std::function<Expr(const Expr&)>& element) {
  if (lanes == 1) return b.let("element", element(0));
  // By way of memory, so that this works even if the loop has no vector form. LLVM keeps it in registers.
  const Loop lane{variable("lane"), lanes, LoopMark::Independent, LoopKind::Vectorized};
  const Expr value = element(lane.var);
  const Buffer held = b.alloc("lanes", value->dtype, {lanes});
  b.add(for_loop(lane, store(held, {lane.var}, value), lanes));
  return b.let("vector", run_at(held, {0}, lanes));
}

Expr lanes_of(Builder& b, int lanes, const Expr& e, const Expr& var, const Expr& first) {
  return lanes_of(b, lanes, [&](const Expr& lane) { return Substitution(var, first + lane)(e); });
}

Expr run_at(const Buffer& buffer, Exprs at, int lanes) {
  if (lanes > 1) at.back() = ramp(at.back(), 1, lanes);
  return load(buffer, std::move(at));
}

Expr lane_of(const Expr& vector, int lane) {
  return vector->lanes == 1 ? vector : shuffle(vector, vector, 1, [&](int) { return lane; });
}

Exprs transposed(Builder& b, Exprs rows) {
  const int lanes = static_cast<int>(rows.size());
  // Shuffles within 16 bytes are the cheap ones. So first each such square is transposed, by zipping its rows.
  const int side = std::min(lanes, 16 / size_of(rows[0]->dtype));
  const auto zip = [&](int unit, int count) {
    Exprs next(lanes);
    for (int row = 0; row < lanes; ++row) {
      const int place = row / unit % count;
      const int first = row - ((place - (place / 2)) * unit);
      next[row] = b.let("zipped", shuffle(rows[first], rows[first + (count / 2 * unit)], lanes, [&](int lane) {
                          const int own = lane / unit % count;
                          return (own % 2 * lanes) + lane + ((place % 2 * count / 2) + (own / 2) - own) * unit;
                        }));
    }
    rows = std::move(next);
  };
  for (int width = 1; width < side; width *= 2) zip(1, side);
  for (int width = side; width < lanes; width *= 2) zip(side, lanes / side);
  return rows;
}

void transpose_rows(Builder& b, const Exprs& rows, const Loop& along, const std::function<Expr(const Expr&)>& place,
                    const std::function<void(const Exprs&)>& observe) {
  const int lanes = static_cast<int>(rows.size());
  b.loop("square", ceil_div(along.extent, lanes), LoopMark::Serial, [&](const Expr& index) {
    // The last square steps back to fit.
    const Expr start = b.let("start", min(index * lanes, along.extent - lanes));
    Exprs square;
    for (const Expr& row : rows) square.push_back(lanes_of(b, lanes, row, along.var, start));
    square = transposed(b, square);
    for (int i = 0; i < lanes; ++i) b.set(place(start + i), square[i]);
    if (observe) observe(square);
  });
}

void for_each_bit(Builder& b, const Expr& bits, const std::function<void(const Expr&)>& body) {
  const Expr rest = b.cell("rest", bits);
  b.repeat_while(ne(rest, 0), [&] {
    body(b.index("bit", cast(DType::I64, apply(Op::TrailingZeros, {rest}))));
    b.set(rest, rest & (rest - 1));
  });
}

Expr distance_to_alignment(const Expr& pointer, int64_t alignment) { return -bitcast(DType::I64, pointer) % alignment; }

void store_or_stream(Builder& b, const Expr& streams, const Buffer& buffer, const Expr& offset, const Expr& vector) {
  const bool can_stream = vector->lanes * size_of(vector->dtype) >= 16 && vector->dtype != DType::Bool;
  b.when(
      streams & can_stream,
      [&] { b.add(evaluation(call(Service::kStream, DType::I32, {address(buffer, {offset}), vector}))); },
      [&] { b.set(run_at(buffer, {offset}, vector->lanes), vector); });
}

void enter(Builder& b, std::span<const Loop> loops, const Expr& number) {
  const Exprs at = delinearize(number, extents_of(loops));
  for (size_t i = 0; i < at.size(); ++i) b.add(let(loops[i].var, at[i]));
}

Buffer flat_view(Builder& b, const Buffer& whole, const char* name) {
  return b.view(name ? name : whole->name, whole->dtype, {product(whole->shape)},
                address(whole, Exprs(whole->shape.size(), 0)));
}

Stmt with_flat_views(Builder& b, const Stmt& code, std::span<const Loop> loops) {
  const Facts facts = Facts().inside(loops);
  std::unordered_map<Buffer, Buffer> views;
  return rewrite_accesses(code, [&](const Access& access) {
    const Buffer& whole = access.buffer;
    Buffer& view = views[whole];
    if (!view) view = flat_view(b, whole);
    return Access{view, {facts.simplify(offset_in(whole, access.indices))}};
  });
}

std::vector<Loop> flatten_accesses(Builder& b, Routine& routine) {
  const RoutineFields fields = fields_of(routine);
  std::vector<Expr*> places = fields.operands;
  places.insert(places.end(), fields.others.begin(), fields.others.end());
  Exprs all;
  for (const Expr* place : places) all.push_back(*place);
  Stmt code = with_flat_views(b, invoke("", all), axes_of(routine));

  std::vector<Loop> axes;
  for (Loop axis : axes_of(routine)) {
    const bool is_free = axis.mark != LoopMark::Serial;
    if (is_free && is_int(axis.extent, 1)) {
      code = Substitution(axis.var, 0)(code);
      continue;
    }
    if (is_free && !axes.empty() && axes.back().mark != LoopMark::Serial && are_one_run(axes.back(), axis, code)) {
      code = Substitution(axes.back().var, 0)(code);
      axis.extent = Facts().simplify(axes.back().extent * axis.extent);
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  for (size_t i = 0; i < places.size(); ++i) *places[i] = code->args[i];
  return axes.empty() ? make_loops("i", {1}) : axes;
}

}  // namespace treadle
