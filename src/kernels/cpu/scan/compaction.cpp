// A mask is read once, and kept as bits. With the counts before each chunk known, the chunks compact independently.

#include <algorithm>

#include "ir/visit.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

Expr popcount(const Expr& bits) { return cast(DType::I64, apply(Op::PopCount, {bits})); }

/// The elements of a routine, by their row-major positions.
struct Positions {
  std::vector<Loop> axes;
  Expr size = count_of(axes);
  Expr chunks = ceil_div(size, kMaskChunkBits);

  Expr words_in(const Expr& chunk) const { return min(ceil_div(size, kMaskWord) - chunk * kMaskChunk, kMaskChunk); }
  Substitution at(const Expr& position) const { return at_position(axes, position); }

  /// Runs `along_row` if the word that starts at `first` lies within one row, and `is_safe`. It gets a function that
  /// gives some lanes of an operand.
  using Lanes = std::function<Expr(const Expr& operand, const Expr& lane, int lanes)>;
  void visit_word(Builder& b, const Expr& first, const Expr& is_safe,
                  const std::function<void(const Lanes&)>& along_row, const Builder::Body& otherwise) const {
    Exprs start = delinearize(first, extents_of(axes));
    for (Expr& index : start) index = b.let("start", index);
    const Substitution in_row(vars_of(std::span(axes).first(axes.size() - 1)), start);
    const Lanes lanes = [&](const Expr& operand, const Expr& lane, int count) {
      return lanes_of(b, count, in_row(operand), axes.back().var, start.back() + lane);
    };
    b.when((start.back() + kMaskWord <= axes.back().extent) & is_safe, [&] { along_row(lanes); }, otherwise);
  }
};

class Compactor {
 public:
  Compactor(Builder& b, const routines::Compact& routine, const Target& target)
      : b_(b), r_(routine), target_(target), all_{routine.axes} {}

  void run() {
    const Buffer& counts = r_.counts->buffer;
    int64_t bytes = 0;
    bool may_fail = false;
    bool reads = false;
    for (const Expr& operand : r_.values) {
      bytes += size_of(operand->dtype);
      may_fail |= operand->has_check;
      reads |= operand->has_load;
    }
    streams_ = b_.let(
        "streams", (all_.size * bytes >= kStreamingBytes) & (load(counts, {all_.chunks}) * bytes >= kStreamingBytes));
    b_.parallel("chunk", all_.chunks, 2, [&](const Expr& chunk) {
      chunk_ = chunk;
      first_ = b_.index("first", load(counts, {chunk}));
      kept_ = b_.index("kept", load(counts, {chunk + 1}) - first_);
      const Expr has_few = b_.let("has_few", kept_ * 20 < kMaskChunkBits);
      // An operand that can fail must not be evaluated where the mask is false.
      const Expr goes_by_list = (may_fail || !reads) | has_few | (all_.axes.back().extent < kMaskWord);
      b_.when(kept_ > 0, [&] {
        b_.when(goes_by_list, [&] { evaluate_listed(list_positions(has_few)); }, [&] { compress_many(); });
      });
    });
  }

 private:
  Expr word_at(const Expr& word) const { return load(r_.words->buffer, {chunk_ * kMaskChunk + word}); }
  Expr result(size_t i, const Expr& place) const {
    return load(r_.results[i]->buffer, {r_.results[i][0] + first_ + place});
  }

  /// Those of the kept elements, within the chunk.
  Buffer list_positions(const Expr& has_few) {
    constexpr int kLanes = 8;
    constexpr int kAtOnce = 3;  // Writing a few too many costs less than a mispredicted branch for each.
    Buffer list = b_.alloc("list", DType::U16, {kMaskChunkBits + kLanes});
    const auto narrow = [](const Expr& e) { return cast(DType::U16, e); };
    const auto for_each_word = [&](const std::function<void(const Expr&, Expr, const Expr&)>& body) {
      const Expr count = b_.cell("count", 0);
      b_.loop("word", all_.words_in(chunk_), LoopMark::Serial, [&](const Expr& word) {
        const Expr bits = b_.let("bits", word_at(word));
        body(narrow(word * kMaskWord), bits, b_.let("before", count));
        b_.set(count, count + popcount(bits));
      });
    };
    const auto by_bits = [&](const Expr& first, Expr bits, const Expr& before) {
      for (int i = 0; i < kAtOnce; ++i) {
        b_.store(list, {before + i}, first + narrow(apply(Op::TrailingZeros, {bits})));
        bits = b_.let("bits", bits & (bits - 1));
      }
      const Expr next = b_.cell("next", before + kAtOnce);
      for_each_bit(b_, bits, [&](const Expr& bit) {
        b_.store(list, {next}, first + narrow(bit));
        b_.set(next, next + 1);
      });
    };
    const auto by_vectors = [&](const Expr& first, const Expr& bits, Expr next) {
      const Expr firsts = b_.let("firsts", broadcast(first, kLanes));
      for (int lane = 0; lane < kMaskWord; lane += kLanes) {
        const Expr own = b_.let("own", (bits >> lane) & ((1 << kLanes) - 1));
        b_.set(run_at(list, {next}, kLanes),
               apply(Op::Compress, {ramp(narrow(0), narrow(1), kLanes), own}) + (firsts + lane));
        next = b_.let("next", next + popcount(own));
      }
    };
    b_.when(has_few, [&] { for_each_word(by_bits); }, [&] { for_each_word(by_vectors); });
    return list;
  }

  /// The coordinates at `offset`, an int32, from the chunk's start. Vectors cannot divide integers, but these are small
  /// enough for float32.
  Substitution coordinates_at(Expr offset) {
    const Exprs start = delinearize(chunk_ * kMaskChunkBits, extents_of(all_.axes));
    Substitution at;
    for (size_t axis = all_.axes.size(); axis-- > 0;) {
      const Expr& extent = all_.axes[axis].extent;
      const Expr first = b_.let("start", start[axis]);
      const Expr period = b_.let("period", cast(DType::I32, min(extent, kMaskChunkBits)));
      const Expr shifted = offset + b_.let("shift", period - cast(DType::I32, min(extent - first, kMaskChunkBits)));
      const Expr wraps =
          cast(DType::I32, (cast(DType::F32, shifted) + 0.5) * b_.let("inverse", 1.0 / cast(DType::F32, period)));
      const Expr in_first_row = first + cast(DType::I64, offset);
      at.set(all_.axes[axis].var,
             axis == 0 ? in_first_row : select(eq(wraps, 0), in_first_row, cast(DType::I64, shifted - wraps * period)));
      offset = wraps;
    }
    return at;
  }

  /// With the positions known, the loads of their elements can all be in flight together. Coordinates need no loads,
  /// and go out as whole lines.
  void evaluate_listed(const Buffer& list) {
    const Expr k = variable("k");
    const Substitution at = coordinates_at(cast(DType::I32, load(list, {k})));
    for (size_t i = 0; i < r_.results.size(); ++i) {
      const Expr value = at(r_.values[i]);
      const auto one = [&](const Expr& place) { b_.set(result(i, place), Substitution(k, place)(value)); };
      if (r_.values[i]->has_load || value->has_check || size_of(value->dtype) < 4) {
        b_.range("k", 0, kept_, one);
        continue;
      }
      const int lanes = static_cast<int>(kCacheLine) / size_of(value->dtype);
      const Buffer& target = r_.results[i]->buffer;
      const Expr head = b_.index(
          "head",
          min(distance_to_alignment(address(target, result(i, 0)->args), kCacheLine) / size_of(value->dtype), kept_));
      const Expr lines = b_.let("lines", (kept_ - head) / lanes);
      b_.range("k", 0, head, one);
      b_.loop("line", lines, LoopKind::Plain, [&](const Expr& line) {
        store_or_stream(b_, streams_, target, result(i, head + line * lanes)[0],
                        lanes_of(b_, lanes, value, k, head + line * lanes));
      });
      b_.range("k", head + lines * lanes, kept_, one);
    }
  }

  /// Where one result is put together: in place, or in a buffer from which whole lines are streamed.
  struct Sink {
    Buffer elements;
    Expr head;     ///< The elements before the first whole line.
    Expr flushed;  ///< A cell.
  };

  Sink open_sink(size_t i) {
    const DType dtype = r_.values[i]->dtype;
    const Expr start = address(r_.results[i]->buffer, result(i, 0)->args);
    const Buffer staged = b_.alloc("staged", dtype, {select(streams_, kMaskChunkBits + kMaskWord, 0)});
    const Expr head = b_.index("head", distance_to_alignment(start, kCacheLine) / size_of(dtype));
    return {b_.view("sink", dtype, {kMaskChunkBits + kMaskWord}, select(streams_, address(staged, {0}), start)), head,
            b_.cell("flushed", head)};
  }

  /// Bools are compressed and streamed as bytes.
  static Buffer plain(Builder& b, const Buffer& buffer) {
    return buffer->dtype == DType::Bool ? b.view("bytes", DType::U8, buffer->shape, address(buffer, {0})) : buffer;
  }

  void flush(size_t i, const Sink& sink, const Expr& end) {
    const int size = size_of(sink.elements->dtype);
    const int lanes = static_cast<int>(kCacheLine) / size;
    const Buffer source = plain(b_, sink.elements);
    b_.repeat_while(sink.flushed + lanes <= end, [&] {
      store_or_stream(b_, true, r_.results[i]->buffer, result(i, sink.flushed)[0],
                      run_at(source, {sink.flushed}, lanes));
      b_.set(sink.flushed, sink.flushed + lanes);
    });
  }

  void compress_word(const Expr& operand, const Buffer& sink, const Expr& bits, Expr next,
                     const Positions::Lanes& lanes_at) {
    const int size = size_of(operand->dtype);
    const int lanes = size >= 4 ? target_.vector_bytes / size : 8;
    const Buffer target = plain(b_, sink);
    for (int lane = 0; lane < kMaskWord; lane += lanes) {
      const Expr own = b_.let("own", (bits >> lane) & ((1 << lanes) - 1));
      b_.set(run_at(target, {next}, lanes),
             apply(Op::Compress, {cast(target->dtype, lanes_at(operand, lane, lanes)), own}));
      next = b_.let("next", next + popcount(own));
    }
  }

  void compress_many() {
    constexpr int64_t kWidestVector = 16;
    std::vector<Sink> sinks;
    for (size_t i = 0; i < r_.results.size(); ++i) sinks.push_back(open_sink(i));
    const Expr next = b_.cell("next", 0);
    const Expr words = b_.let("words", all_.words_in(chunk_));
    b_.loop("word", words, LoopMark::Serial, [&](const Expr& word) {
      const Expr bits = b_.let("bits", word_at(word));
      const Expr first = b_.let("position", chunk_ * kMaskChunkBits + word * kMaskWord);
      const Expr end = b_.let("end", next + popcount(bits));
      // A few lines at a time, so that the memory works while the next word is compressed.
      b_.when(streams_, [&] {
        for (size_t i = 0; i < sinks.size(); ++i) flush(i, sinks[i], next - kWidestVector);
      });
      // Whole vectors write past the end of their elements, which must not reach the next chunk's.
      all_.visit_word(
          b_, first, streams_ | (end + kWidestVector <= kept_),
          [&](const Positions::Lanes& lanes) {
            for (size_t i = 0; i < sinks.size(); ++i)
              compress_word(r_.values[i], sinks[i].elements, bits, b_.let("next", next), lanes);
          },
          [&] {
            for_each_bit(b_, bits, [&](const Expr& bit) {
              for (size_t i = 0; i < sinks.size(); ++i)
                b_.store(sinks[i].elements, {next}, all_.at(first + bit)(r_.values[i]));
              b_.set(next, next + 1);
            });
          });
      b_.set(next, end);
    });
    b_.when(streams_, [&] {
      for (size_t i = 0; i < sinks.size(); ++i) {
        flush(i, sinks[i], kept_);
        const auto copy = [&](const Expr& k) { b_.set(result(i, k), load(sinks[i].elements, {k})); };
        b_.range("k", 0, min(sinks[i].head, kept_), copy);
        b_.range("k", sinks[i].flushed, kept_, copy);
      }
    });
  }

  Builder& b_;
  const routines::Compact& r_;
  const Target& target_;
  Positions all_;
  Expr streams_;
  Expr chunk_;
  Expr first_;  ///< The place of the chunk's first kept element.
  Expr kept_;
};

}  // namespace

void generate_pack_mask(Builder& b, const routines::PackMask& routine, const Target& target) {
  const Positions all{routine.axes};
  const Expr& condition = routine.condition;
  const auto count_before = [&](const Expr& chunk) { return load(routine.counts->buffer, {chunk}); };
  b.parallel("chunk", all.chunks, 4, [&](const Expr& chunk) {
    const Expr total = b.cell("total", 0);
    b.loop("word", all.words_in(chunk), LoopMark::Serial, [&](const Expr& word) {
      const Expr first = b.let("position", chunk * kMaskChunkBits + word * kMaskWord);
      const Expr bits = b.cell("bits", number(DType::U64, 0));
      const auto add = [&](const Expr& some, const Expr& shift) {
        b.set(bits, bits | (some << cast(DType::U64, shift)));
      };
      all.visit_word(
          b, first, true,
          [&](const Positions::Lanes& lanes) {
            for (int lane = 0; lane < kMaskWord; lane += target.vector_bytes)
              add(apply(Op::PackBits, {lanes(condition, lane, target.vector_bytes)}), lane);
          },
          [&] {
            b.loop("bit", min(all.size - first, kMaskWord), LoopMark::Serial,
                   [&](const Expr& bit) { add(cast(DType::U64, all.at(first + bit)(condition)), bit); });
          });
      b.store(routine.words->buffer, {chunk * kMaskChunk + word}, bits);
      b.set(total, total + popcount(bits));
    });
    b.set(count_before(chunk + 1), total);
  });
  b.set(count_before(0), 0);
  b.loop("chunk", all.chunks, LoopMark::Serial,
         [&](const Expr& chunk) { b.set(count_before(chunk + 1), count_before(chunk) + count_before(chunk + 1)); });
}

void generate_compaction(Builder& b, const routines::Compact& routine, const Target& target) {
  if (!routine.results.empty()) Compactor(b, routine, target).run();
}

}  // namespace treadle
