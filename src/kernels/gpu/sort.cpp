// A merge sort in which every element has a thread. To merge two sorted runs, each element finds by a binary search how
// many of the other run go before it, and so knows its place. A block sorts a tile in shared memory, and then a launch
// for each doubling merges the tiles. If only the first k are wanted, no run keeps more than k.

#include <algorithm>
#include <bit>

#include "arith/facts.h"
#include "kernels/gpu/blocks.h"

namespace treadle::gpu {
namespace {

/// Up to this length, each element is compared with all the others.
constexpr int64_t kShortRow = 32;

/// Keys with the positions that they came from. The last index runs along a row.
struct Items {
  Buffer keys;
  Buffer positions;
  Exprs outer;

  Exprs at(const Expr& place) const {
    Exprs indices = outer;
    indices.push_back(place);
    return indices;
  }
  Expr key(const Expr& place) const { return load(keys, at(place)); }
  Expr position(const Expr& place) const { return load(positions, at(place)); }
  void set(Builder& b, const Expr& place, const Expr& key, const Expr& position) const {
    b.store(keys, at(place), key);
    b.store(positions, at(place), cast(positions->dtype, position));
  }
};

/// Sorted runs, each made from `width` neighbours among `size` elements. Each keeps its first `kept`.
struct Runs {
  Expr size;
  Expr width;
  Expr kept;

  Expr length(const Expr& run) const { return clamp(size - run * width, 0, kept); }
};

/// Moves the item at `place` to where it belongs once pairs of runs are merged into runs that keep `next_kept`.
void merge_item(Builder& b, const Runs& runs, const Expr& next_kept, const Items& from, const Items& to,
                const Expr& place) {
  const Expr run = b.let("run", place / runs.kept);
  const Expr own = b.let("own", place % runs.kept);
  b.when(own < runs.length(run), [&] {
    const Expr other = b.let("other", run + 1 - run % 2 * 2);
    const Expr key = b.let("key", from.key(place));
    const Expr low = b.cell("low", number(from.positions->dtype, 0));
    const Expr high = b.cell("high", cast(low->dtype, runs.length(other)));
    b.repeat_while(low < high, [&] {
      const Expr middle = b.let("middle", low + ((high - low) >> 1));
      const Expr seen = b.let("seen", from.key(other * runs.kept + cast(DType::I64, middle)));
      // Of equal keys, those of the earlier run come first.
      const Expr is_before = b.let("is_before", (seen < key) | (eq(seen, key) & (other < run)));
      b.set(low, select(is_before, middle + 1, low));
      b.set(high, select(is_before, high, middle));
    });
    const Expr rank = b.index("rank", own + cast(DType::I64, low));
    b.when(rank < next_kept, [&] { to.set(b, run / 2 * next_kept + rank, key, from.position(place)); });
  });
}

class Ranker {
 public:
  Ranker(Builder& b, const routines::Rank& routine)
      : b_(b),
        r_(routine),
        rows_(routine.axes.begin(), routine.axes.end() - 1),
        size_(routine.axes.back().extent),
        wanted_(r_.count->has_load || uses_any(r_.count, vars_of(r_.axes)) ? size_ : r_.count) {}

  void run(Choices& choices) {
    const int64_t longest = std::clamp<int64_t>(Facts().range(size_).high, 1, kMaxSize);
    if (longest <= kShortRow) return rank_by_counting();
    const auto whole = static_cast<int64_t>(std::bit_ceil<uint64_t>(longest));
    tile_ = whole <= 1024 ? whole : choices.pick("sort_tile", {256, 512, 1024}, 1024);
    if (longest > tile_) return sort_across_tiles(longest <= INT32_MAX ? DType::I32 : DType::I64);
    each_block(b_, count_of(rows_), [&](const Expr& row) {
      const Items sorted = sort_tile(row, 0);
      each_item([&](const Expr& rank) { write(row, rank, sorted.position(rank)); });
    });
  }

 private:
  Expr at(const Expr& e, const Expr& row, const Expr& position) const {
    Substitution place = at_position(rows_, row);
    place.set(r_.axes.back().var, position);
    return place(e);
  }

  void write(const Expr& row, const Expr& rank, const Expr& position) {
    b_.when(rank < at(r_.count, row, rank), [&] { b_.set(at(r_.result, row, rank), cast(DType::I64, position)); });
  }

  /// A launch with a thread for each of so many places in each row.
  void each_place(const Expr& count, const std::function<void(const Expr& row, const Expr& place)>& body) {
    const std::vector<Loop> loops = make_loops("place", {count_of(rows_), count});
    b_.add(spread(loops, b_.capture([&] { body(loops[0].var, loops[1].var); })));
  }

  void each_item(const Each& body) {
    const int64_t threads = std::min(tile_, kThreads);
    each_thread(b_, threads, [&](const Expr& t) {
      b_.loop("part", tile_ / threads, LoopKind::Plain,
              [&](const Expr& part) { body(b_.let("item", part * threads + t)); });
    });
  }

  void rank_by_counting() {
    each_place(size_, [&](const Expr& row, const Expr& position) {
      const Expr key = b_.let("key", at(r_.key, row, position));
      const Expr before = b_.cell("before", number(DType::I32, 0));
      b_.loop("other", size_, LoopMark::Serial, [&](const Expr& other) {
        const Expr seen = b_.let("seen", at(r_.key, row, other));
        b_.set(before, before + cast(DType::I32, (seen < key) | (eq(seen, key) & (other < position))));
      });
      write(row, b_.index("rank", cast(DType::I64, before)), position);
    });
  }

  /// Inside a block loop. The positions count from the tile's start.
  Items sort_tile(const Expr& row, const Expr& tile) {
    const auto allocate = [&] {
      return Items{b_.alloc("keys", r_.key->dtype, {tile_}), b_.alloc("positions", DType::I32, {tile_})};
    };
    Items from = allocate();
    Items to = allocate();
    const Expr count = b_.let("count", min(size_ - tile * tile_, tile_));
    each_item([&](const Expr& item) {
      b_.when(item < count, [&] { from.set(b_, item, at(r_.key, row, tile * tile_ + item), item); });
    });
    for (int64_t width = 1; width < tile_; width *= 2, std::swap(from, to))
      each_item([&](const Expr& item) { merge_item(b_, {count, width, width}, 2 * width, from, to, item); });
    return from;
  }

  /// How often the tiles' number must be halved to reach 1.
  Expr count_doublings(const Expr& tiles) {
    if (const auto known = as_int(tiles)) return std::bit_width<uint64_t>(*known - 1);
    Expr bits = cast(DType::U64, max(tiles - 1, 0));
    for (int shift = 1; shift < 64; shift *= 2) bits = b_.let("bits", bits | (bits >> shift));
    return b_.index("doublings", cast(DType::I64, apply(Op::PopCount, {bits})));
  }

  void sort_across_tiles(DType position_type) {
    const Expr tiles = Facts().simplify(ceil_div(size_, tile_));
    const auto kept_of = [&](const Expr& width) { return Facts().simplify(clamp(wanted_, 1, width)); };
    const Expr first_kept = kept_of(tile_);
    // Each pass reads one side and writes the other.
    const Exprs shape = {2, count_of(rows_), tiles * first_kept};
    const Buffer keys = b_.alloc("run_keys", r_.key->dtype, shape);
    const Buffer positions = b_.alloc("run_positions", position_type, shape);
    const auto after = [&](const Expr& passes, const Expr& row) { return Items{keys, positions, {passes % 2, row}}; };

    each_block(b_, {count_of(rows_), tiles}, [&](const Exprs& block) {
      const Expr& tile = block[1];
      const Items sorted = sort_tile(block[0], tile);
      each_item([&](const Expr& rank) {
        b_.when(rank < Runs{size_, tile_, first_kept}.length(tile), [&] {
          after(0, block[0])
              .set(b_, tile * first_kept + rank, sorted.key(rank),
                   tile * tile_ + cast(DType::I64, sorted.position(rank)));
        });
      });
    });
    const Expr passes = count_doublings(tiles);
    b_.loop("pass", passes, LoopMark::Serial, [&](const Expr& pass) {
      const Expr width = b_.let("width", clamp(b_.index("doubled", Expr(tile_) << pass), 1, max(size_, 1)));
      const Runs runs{size_, width, b_.let("kept", kept_of(width))};
      each_place(b_.let("places", ceil_div(size_, width) * runs.kept), [&](const Expr& row, const Expr& place) {
        merge_item(b_, runs, kept_of(width * 2), after(pass, row), after(pass + 1, row), place);
      });
    });
    each_place(wanted_,
               [&](const Expr& row, const Expr& rank) { write(row, rank, after(passes, row).position(rank)); });
  }

  Builder& b_;
  const routines::Rank& r_;
  std::vector<Loop> rows_;
  Expr size_;
  Expr wanted_;  ///< By any row, as far as the host knows.
  int64_t tile_ = 0;
};

}  // namespace

void generate_rank(Builder& b, const routines::Rank& routine, Choices& choices) { Ranker(b, routine).run(choices); }

}  // namespace treadle::gpu
