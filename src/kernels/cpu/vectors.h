#pragma once
// What generators that write their own vector code share.

#include "ir/builder.h"
#include "ir/stage.h"
#include "support/work_split.h"

namespace treadle {

/// A larger result would only push everything else out of the caches, so it is written past them.
constexpr int64_t kStreamingBytes = 16 << 20;
constexpr int64_t kCacheLine = 64;
/// The most operations of an epilogue that is worth repeating for each sum in the registers.
constexpr int64_t kShortEpilogue = 12;

Expr thread_count(Builder& b);
/// The grain of a parallel loop whose iterations have parallel loops of their own. It leaves the threads to those if
/// `inner_is_better`.
Expr outer_grain(const Expr& count, const Expr& work, const Expr& inner_is_better);

/// Fetches the cache line at a pointer toward L2.
void prefetch(Builder& b, const Expr& pointer);

/// These two ask the runtime, which knows the threads. See support/work_split.h.
Expr count_blocks(const Expr& split, const Expr& items, const Expr& largest_block, const Expr& tasks_per_block = 1);
Expr is_uneven(Builder& b, const Expr& tasks);
inline Expr split_code(Split split) { return static_cast<int64_t>(split); }

/// The length of the piece that starts at `first`, when `whole` is cut into pieces of `size`.
Expr piece_of(const Expr& whole, const Expr& first, const Expr& size);

/// Whether any lane is an infinity or a NaN.
Expr has_non_finite(const Expr& vector);

/// A vector of what `element` gives for each lane. One lane is a scalar.
Expr lanes_of(Builder& b, int lanes, const std::function<Expr(const Expr& lane)>& element);
/// The values of `e` for `var` from `first` on.
Expr lanes_of(Builder& b, int lanes, const Expr& e, const Expr& var, const Expr& first);
/// A load of the elements from `at` on along the last axis, which `Builder::set` can also store to.
Expr run_at(const Buffer& buffer, Exprs at, int lanes);
Expr lane_of(const Expr& vector, int lane);
/// The columns of the square whose rows are these vectors.
Exprs transposed(Builder& b, Exprs rows);
/// Transposes as many `rows`, which are expressions over a loop at least that long, as a vector has lanes. Each column
/// goes to the `place` for its value of the loop's variable. `observe` gets the columns of each square.
void transpose_rows(Builder& b, const Exprs& rows, const Loop& along, const std::function<Expr(const Expr&)>& place,
                    const std::function<void(const Exprs&)>& observe = {});
/// Calls `body` with the position of each bit that is set in a uint64, from the lowest.
void for_each_bit(Builder& b, const Expr& bits, const std::function<void(const Expr&)>& body);
/// The bytes from a pointer to the next multiple of `alignment`.
Expr distance_to_alignment(const Expr& pointer, int64_t alignment);

/// Stores a vector in a flat buffer: if `streams`, for which it must be aligned to its size, past the caches.
void store_or_stream(Builder& b, const Expr& streams, const Buffer& buffer, const Expr& offset, const Expr& vector);

/// Gives the variables of `loops` the values of their iteration with this number.
void enter(Builder& b, std::span<const Loop> loops, const Expr& number);

/// By default it has the name of the whole.
Buffer flat_view(Builder& b, const Buffer& whole, const char* name = nullptr);
/// `code`, which runs inside `loops`, on one-dimensional views that are declared now.
Stmt with_flat_views(Builder& b, const Stmt& code, std::span<const Loop> loops);
/// Puts a routine's expressions on such views. Returns the axes that they then run over.
std::vector<Loop> flatten_accesses(Builder& b, Routine& routine);

/// The routine on flat views, with as few axes as do the same. It keeps at least one, and any that is serial.
template <class Kind>
Kind flattened(Builder& b, const Kind& given) {
  Routine routine{given};
  std::vector<Loop> axes = flatten_accesses(b, routine);
  Kind flat = *routine.as<Kind>();
  flat.axes = std::move(axes);
  return flat;
}

}  // namespace treadle
