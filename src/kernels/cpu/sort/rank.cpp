// The candidates of a row are all its keys, or if few are wanted, those that pass a threshold. A short list of them is
// ranked by counting, and a long one by a radix sort. No step's time depends on the order of the keys.

#include "ir/visit.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"
#include "support/bytes.h"

namespace treadle {
namespace {

constexpr int64_t kShortList = 128;  ///< Up to here, comparing every pair is faster than four passes.
constexpr int64_t kWorthSharing = 32 << 10;
constexpr int64_t kDigits = 256;
constexpr int64_t kShortestBlock = 64;

class Ranker {
 public:
  Ranker(Builder& b, const routines::Rank& routine, const Target& target)
      : b_(b),
        r_(routine),
        along_(routine.axes.back()),
        size_(along_.extent),
        dtype_(routine.key->dtype),
        lanes_(target.lanes(size_of(dtype_))) {}

  void run() {
    b_.add(assertion(size_ <= int64_t{1} << 31, "cannot sort an axis of {} elements; the most is 2^31", {size_}));
    const std::span<const Loop> outer(r_.axes.data(), r_.axes.size() - 1);
    const Expr rows = count_of(outer);
    threads_ = thread_count(b_);
    b_.parallel("row", rows, outer_grain(rows, size_ * 32, (rows < threads_) & (size_ >= kWorthSharing)),
                [&](const Expr& row) {
                  enter(b_, outer, row);
                  wanted_ = b_.index("wanted", r_.count);
                  b_.when(wanted_ > 0, [&] { rank_row(); });
                });
  }

 private:
  Expr keys_at(const Expr& position, int lanes) { return lanes_of(b_, lanes, r_.key, along_.var, position); }

  void write(const Expr& rank, const Expr& position) {
    b_.store(r_.result->buffer, {Substitution(along_.var, rank)(r_.result[0])}, cast(DType::I64, position));
  }

  /// Shares [0, count) among the threads in runs, for a vectorized loop.
  void for_all(const Expr& count, const std::function<void(const Expr&)>& body) {
    constexpr int64_t kRun = 4096;
    b_.parallel("run", ceil_div(count, kRun), kWorthSharing / kRun / 2, [&](const Expr& run) {
      b_.loop("k", min(count - run * kRun, kRun), LoopKind::Vectorized, [&](const Expr& k) { body(run * kRun + k); });
    });
  }

  void rank_row() {
    // This length balances the work on the blocks' minima with that within the chosen blocks.
    const Expr length = b_.cell("length", kShortestBlock);
    b_.repeat_while(length * length * wanted_ < size_ * 4, [&] { b_.set(length, length * 2); });
    const Expr block = b_.index("block", length);
    const Expr selects = b_.let("selects", (size_ >= 4 * kShortestBlock) & ((wanted_ + 1) * block * 2 <= size_));
    const Expr capacity = b_.let("capacity", select(selects, (wanted_ + 1) * block, size_) + lanes_);
    const Exprs shape = as_int(size_).value_or(kMaxSize) <= kShortList ? Exprs{1, size_ + lanes_} : Exprs{2, capacity};
    keys_ = b_.alloc("keys", dtype_, shape);
    positions_ = b_.alloc("positions", DType::U32, shape);
    const Expr found = b_.cell("found", 0);
    const auto take = [&](const Expr& place, const Expr& position) {
      b_.store(keys_, {0, place}, Substitution(along_.var, position)(r_.key));
      b_.store(positions_, {0, place}, cast(DType::U32, position));
    };
    b_.when(
        selects,
        [&] {
          select_candidates(block, [&](const Expr& position) {
            take(found, position);
            b_.set(found, found + 1);
          });
        },
        [&] {
          b_.when(
              size_ <= kShortList, [&] { b_.loop("k", size_, LoopMark::Serial, [&](const Expr& k) { take(k, k); }); },
              [&] { for_all(size_, [&](const Expr& k) { take(k, k); }); });
          b_.set(found, size_);
        });
    const Expr count = b_.index("count", found);
    b_.when((size_ <= kShortList) | (count <= kShortList), [&] { rank_by_counting(count); },
            [&] { rank_by_digits(count); });
  }

  Expr count_where(const Expr& size, const std::function<Expr(const Expr&)>& holds) {
    const Expr count = b_.cell("count", number(DType::U32, 0));
    const Loop k{variable("k"), size, LoopMark::Reduction, LoopKind::Vectorized};
    b_.loop(k, [&] { b_.set(count, count + cast(DType::U32, holds(k.var))); });
    return b_.index("count", cast(DType::I64, count));
  }

  /// The wanted keys lie in as many blocks, those with the least minima, or after the last whole block.
  void select_candidates(const Expr& block, const std::function<void(const Expr&)>& take) {
    const int wide = 4 * lanes_;
    const Expr blocks = b_.let("blocks", size_ / block);
    const Buffer minima = b_.alloc("minima", dtype_, {blocks});
    b_.parallel("block", blocks, ceil_div(kWorthSharing / 2, block), [&](const Expr& i) {
      const Expr least = b_.cell("least", broadcast(identity_of(Op::Min, dtype_), wide));
      b_.loop("step", block / wide, LoopMark::Serial,
              [&](const Expr& step) { b_.set(least, min(least, keys_at(i * block + step * wide, wide))); });
      b_.store(minima, {i}, apply(Op::ReduceMin, {least}));
    });

    const Expr low = b_.cell("low", number(dtype_, 0));
    const Expr high = b_.cell("high", identity_of(Op::Min, dtype_));
    b_.repeat_while(low < high, [&] {
      const Expr middle = b_.let("middle", low + ((high - low) >> 1));
      const Expr count = count_where(blocks, [&](const Expr& i) { return load(minima, {i}) <= middle; });
      b_.set(high, select(count >= wanted_, middle, high));
      b_.set(low, select(count < wanted_, middle + 1, select(eq(count, wanted_), middle, low)));
    });
    const Expr threshold = b_.let("threshold", high);
    const Expr ties =
        b_.cell("ties", wanted_ - count_where(blocks, [&](const Expr& i) { return load(minima, {i}) < threshold; }));

    b_.loop("block", blocks, LoopMark::Serial, [&](const Expr& i) {
      const Expr least = b_.let("least", load(minima, {i}));
      b_.when(least <= threshold, [&] {
        b_.set(ties, ties - cast(DType::I64, eq(least, threshold)));
        b_.loop("step", select((least < threshold) | (ties >= 0), block / wide, 0), LoopMark::Serial,
                [&](const Expr& step) {
                  const Expr first = b_.let("first", i * block + step * wide);
                  for_each_bit(b_, apply(Op::PackBits, {keys_at(first, wide) <= threshold}),
                               [&](const Expr& bit) { take(first + bit); });
                });
      });
    });
    b_.range("rest", blocks * block, size_,
             [&](const Expr& k) { b_.when(keys_at(k, 1) <= threshold, [&] { take(k); }); });
  }

  /// A key's rank is the number of those that come before it.
  void rank_by_counting(const Expr& count) {
    const Buffer ranks = b_.alloc("ranks", DType::I32, {kShortList + lanes_});
    const auto narrow = [](const Expr& e) { return cast(DType::I32, e); };
    b_.loop("vector", ceil_div(count, lanes_), LoopMark::Serial, [&](const Expr& vector) {
      const Expr own = b_.let("own", run_at(keys_, {0, vector * lanes_}, lanes_));
      const Expr places = b_.let("places", ramp(narrow(vector * lanes_), narrow(1), lanes_));
      const Expr before = b_.cell("before", broadcast(narrow(0), lanes_));
      b_.loop("other", count, LoopMark::Serial, [&](const Expr& other) {
        const Expr key = load(keys_, {0, other});
        b_.set(before, before + narrow((key < own) | (eq(key, own) & (narrow(other) < places))));
      });
      b_.set(run_at(ranks, {vector * lanes_}, lanes_), before);
    });
    const Buffer sorted = b_.alloc("sorted", DType::U32, {kShortList});
    b_.loop("k", count, LoopMark::Serial,
            [&](const Expr& k) { b_.store(sorted, {cast(DType::I64, load(ranks, {k}))}, load(positions_, {0, k})); });
    b_.loop("rank", wanted_, LoopMark::Serial, [&](const Expr& rank) { write(rank, load(sorted, {rank})); });
  }

  /// From the lowest byte to the highest. One in which all the keys agree is skipped.
  void rank_by_digits(const Expr& count) {
    const Expr parts = b_.let("parts", select(count >= kWorthSharing, threads_, 1));
    const Buffer places = b_.alloc("places", DType::U32, {parts, kDigits});
    const Expr current = b_.cell("current", 0);
    b_.loop("byte", size_of(dtype_), LoopMark::Serial, [&](const Expr& byte) {
      const Expr side = b_.index("side", current);
      const auto digit = [&](const Expr& key) {
        return cast(DType::I64, cast(DType::U8, key >> cast(dtype_, byte * 8)));
      };
      const auto for_each_key = [&](const Expr& part,
                                    const std::function<void(const Expr&, const Expr&, const Expr&)>& body) {
        b_.range("k", count * part / parts, count * (part + 1) / parts, [&](const Expr& k) {
          const Expr key = b_.let("key", load(keys_, {side, k}));
          const Expr place = load(places, {part, digit(key)});
          const Expr before = b_.let("before", place);
          b_.set(place, before + 1);
          body(k, key, cast(DType::I64, before));
        });
      };
      b_.parallel("part", parts, 1, [&](const Expr& part) {
        b_.loop("digit", kDigits, LoopKind::Vectorized, [&](const Expr& d) { b_.store(places, {part, d}, 0); });
        for_each_key(part, [](const Expr&, const Expr&, const Expr&) {});
      });
      const Expr any = b_.let("any", digit(load(keys_, {side, 0})));
      b_.when(count_of_digit(places, any) < count, [&] {
        const Expr total = b_.cell("total", number(DType::U32, 0));
        b_.loop("digit", kDigits, LoopMark::Serial, [&](const Expr& d) {
          b_.loop("part", parts, LoopMark::Serial, [&](const Expr& part) {
            const Expr own = b_.let("own", load(places, {part, d}));
            b_.store(places, {part, d}, total);
            b_.set(total, total + own);
          });
        });
        b_.parallel("part", parts, 1, [&](const Expr& part) {
          for_each_key(part, [&](const Expr& k, const Expr& key, const Expr& place) {
            b_.store(keys_, {1 - side, place}, key);
            b_.store(positions_, {1 - side, place}, load(positions_, {side, k}));
          });
        });
        b_.set(current, 1 - side);
      });
    });
    const Expr side = b_.index("side", current);
    for_all(wanted_, [&](const Expr& rank) { write(rank, load(positions_, {side, rank})); });
  }

  Expr count_of_digit(const Buffer& counts, const Expr& digit) {
    const Expr total = b_.cell("total", 0);
    b_.loop("part", counts->shape[0], LoopMark::Serial,
            [&](const Expr& part) { b_.set(total, total + cast(DType::I64, load(counts, {part, digit}))); });
    return total;
  }

  Builder& b_;
  const routines::Rank& r_;
  Loop along_;
  Expr size_;
  DType dtype_;
  int lanes_;
  Expr threads_;
  Expr wanted_;
  Buffer keys_;  ///< These two have a second side for the radix sort.
  Buffer positions_;
};

}  // namespace

void generate_rank(Builder& b, const routines::Rank& routine, const Target& target) {
  Ranker(b, routine, target).run();
}

}  // namespace treadle
