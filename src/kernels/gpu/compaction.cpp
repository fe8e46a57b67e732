// A block takes a chunk of the mask. First it packs that to bits, and the counts are scanned across blocks. Once the
// host has read the total and made room, each kept element finds its place from the bits before it.

#include "arith/facts.h"
#include "kernels/gpu/scan.h"

namespace treadle::gpu {
namespace {

/// Each thread has half a word.
constexpr int64_t kBits = kMaskChunkBits / kThreads;
static_assert(kBits == 32);

Expr count_bits(const Expr& bits) { return cast(DType::I32, apply(Op::PopCount, {bits})); }

/// The words of a mask as halves. All GPUs are little-endian.
Buffer halves_of(Builder& b, const Expr& words) {
  return b.view("halves", DType::U32, {words->buffer->shape[0] * 2}, words);
}

}  // namespace

void generate_pack_mask(Builder& b, const routines::PackMask& routine, const Target& target) {
  const Expr size = Facts().simplify(count_of(routine.axes));
  const Buffer halves = halves_of(b, routine.words);
  const Buffer& counts = routine.counts->buffer;
  const auto sum = Reducer::of(Op::Add, DType::I32);
  TiledScan scan{1, Facts().simplify(ceil_div(size, kMaskChunkBits)), Reducer::of(Op::Add, DType::I64)};
  scan.finish_needs_fold = false;
  scan.fold = [&](const Expr&, const Expr& chunk) {
    // Four bytes between the rows put them in different banks.
    const Buffer flags = b.alloc("flags", DType::U8, {kThreads, kBits + 4});
    const Tuples totals(b, "totals", *sum, {kThreads});
    each_thread(b, kThreads, [&](const Expr& t) {
      b.loop("part", kBits / 8, LoopMark::Serial, [&](const Expr& part) {
        unrolled(b, 8, [&](const Expr& i) {
          const Expr item = (part * 8 + i) * kThreads + t;
          const Expr position = b.let("position", chunk * kMaskChunkBits + item);
          const Expr is_kept = at_position(routine.axes, b.let("inside", min(position, size - 1)))(routine.condition);
          b.store(flags, {item / kBits, item % kBits}, cast(DType::U8, is_kept & (position < size)));
        });
      });
    });
    each_thread(b, kThreads, [&](const Expr& t) {
      const Expr bits = b.cell("bits", number(DType::U32, 0));
      unrolled(b, kBits, [&](const Expr& i) {
        b.set(bits, bits | (cast(DType::U32, load(flags, {t, i})) << cast(DType::U32, i)));
      });
      b.add(if_then(chunk * kThreads + t < halves->shape[0], store(halves, {chunk * kThreads + t}, bits)));
      b.add(totals.set({t}, {count_bits(bits)}));
    });
    scan_block(b, totals, *sum, target);
    return Exprs{cast(DType::I64, totals({kThreads - 1})[0])};
  };
  scan.finish = [&](const Expr&, const Expr& chunk, const Exprs& before, const Exprs& own) {
    b.add(if_then(eq(chunk, 0), store(counts, {0}, 0)));
    b.store(counts, {chunk + 1}, if_else(chunk > 0, before[0], 0) + own[0]);
  };
  b.when(size > 0, [&] { scan_tiles(b, scan, target); }, [&] { b.store(counts, {0}, 0); });
}

void generate_compaction(Builder& b, const routines::Compact& routine, const Target& target, Choices& choices) {
  const Buffer halves = halves_of(b, routine.words);
  const Buffer& counts = routine.counts->buffer;
  std::vector<Buffer> runs;
  for (const Expr& start : routine.results) runs.push_back(b.view("run", start->buffer->dtype, {kMaxSize}, start));
  const auto sum = Reducer::of(Op::Add, DType::I32);
  // So many loads are under way before the first store.
  const int64_t batch = choices.pick("loads_in_flight", {4, 8, 16}, 8);
  each_block(b, ceil_div(count_of(routine.axes), kMaskChunkBits), [&](const Expr& chunk) {
    const Buffer bits = b.alloc("bits", DType::U32, {kThreads});
    const Tuples ends(b, "ends", *sum, {kThreads});
    each_thread(b, kThreads, [&](const Expr& t) {
      b.store(bits, {t}, if_else(chunk * kThreads + t < halves->shape[0], load(halves, {chunk * kThreads + t}), 0));
      b.add(ends.set({t}, {count_bits(load(bits, {t}))}));
    });
    scan_block(b, ends, *sum, target);
    each_thread(b, kThreads, [&](const Expr& t) {
      const Expr first = b.index("first", load(counts, {chunk}));
      b.loop("part", kBits / batch, LoopMark::Serial, [&](const Expr& part) {
        const auto item = [&](const Expr& i) { return (part * batch + i) * kThreads + t; };
        const auto from_here = [&](const Expr& i) {
          return load(bits, {item(i) / kBits}) >> cast(DType::U32, t % kBits);
        };
        for (size_t m = 0; m < runs.size(); ++m) {
          const Buffer values = b.alloc("values", runs[m]->dtype, {batch});
          unrolled(b, batch, [&](const Expr& i) {
            b.when(ne(from_here(i) & 1, 0), [&] {
              b.store(
                  values, {i},
                  at_position(routine.axes, b.let("position", chunk * kMaskChunkBits + item(i)))(routine.values[m]));
            });
          });
          unrolled(b, batch, [&](const Expr& i) {
            const Expr place = cast(DType::I64, ends({item(i) / kBits})[0] - count_bits(from_here(i)));
            b.add(if_then(ne(from_here(i) & 1, 0), store(runs[m], {first + place}, load(values, {i}))));
          });
        }
      });
    });
  });
}

}  // namespace treadle::gpu
