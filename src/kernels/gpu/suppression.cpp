// A block takes a group's boxes in batches, one for each thread. A thread compares its box with those kept so far, and
// notes as bits which earlier boxes of the batch would rule it out. One thread then settles the batch from the bits.

#include "kernels/gpu/blocks.h"
#include "ops/nms.h"

namespace treadle::gpu {
namespace {

constexpr int64_t kWordBits = 32;
constexpr int64_t kWords = kThreads / kWordBits;
/// In the place of a box's number among the kept ones.
constexpr int kDropped = -1;

/// An array for each member of a box.
struct Boxes {
  Boxes(Builder& b, const std::string& name, const Exprs& box, const Exprs& shape) {
    for (const Expr& member : box) members.push_back(b.alloc(name, member->dtype, shape));
  }

  Exprs operator()(Builder& b, const Exprs& at) const {
    Exprs box;
    for (const Buffer& member : members) box.push_back(b.let("member", load(member, at)));
    return box;
  }

  std::vector<Buffer> members;
};

class Suppressor {
 public:
  /// Inside the block loop.
  Suppressor(Builder& b, const routines::Suppress& routine, const Boxes& kept, const Expr& group)
      : b_(b),
        r_(routine),
        kept_(kept),
        group_(group),
        batch_(b, "batch", routine.box, {kThreads}),
        rivals_(b.alloc("rivals", DType::U32, {kThreads, kWords + 1})),
        numbers_(b.alloc("numbers", DType::I64, {kThreads})),
        total_(b.cell("total", 0)) {}

  void run() {
    const Expr& size = r_.axes.back().extent;
    b_.loop("batch", ceil_div(size, kThreads), LoopMark::Serial, [&](const Expr& batch) {
      const Expr first = batch * kThreads;
      each_thread(b_, kThreads, [&](const Expr& t) { compare_with_kept(t, first + t); });
      each_thread(b_, kThreads, [&](const Expr& t) { b_.when(is_open(t), [&] { find_rivals(t); }); });
      each_thread(b_, 1, [&](const Expr&) { settle(); });
      each_thread(b_, kThreads, [&](const Expr& t) {
        b_.when(first + t < size, [&] { b_.set(at(r_.result, first + t), is_open(t)); });
        b_.when(is_open(t), [&] {
          b_.add(Reducer::assign(kept_.members, {group_, b_.index("number", load(numbers_, {t}))}, batch_(b_, {t})));
        });
      });
    });
  }

 private:
  Expr at(const Expr& e, const Expr& rank = 0) const {
    Substitution place = at_position(std::span(r_.axes).first(r_.axes.size() - 1), group_);
    place.set(r_.axes.back().var, rank);
    return place(e);
  }

  Expr is_open(const Expr& t) const { return ne(load(numbers_, {t}), kDropped); }

  void compare_with_kept(const Expr& t, const Expr& rank) {
    const Expr survives = b_.cell("survives", (rank < at(r_.candidates)) & (total_ < at(r_.most_kept)));
    b_.when(survives, [&] {
      Exprs box = r_.box;
      for (Expr& member : box) member = b_.let("member", at(member, rank));
      b_.add(Reducer::assign(batch_.members, {t}, box));
      const Expr threshold = b_.let("threshold", at(r_.threshold));
      const Expr next = b_.cell("next", 0);
      b_.repeat_while(survives & (next < total_), [&] {
        b_.set(survives, ~ops::suppresses(kept_(b_, {group_, b_.index("earlier", next)}), box, threshold));
        b_.set(next, next + 1);
      });
    });
    b_.store(numbers_, {t}, select(survives, 0, kDropped));
  }

  void find_rivals(const Expr& t) {
    const Exprs box = batch_(b_, {t});
    const Expr threshold = b_.let("threshold", at(r_.threshold));
    b_.loop("word", kWords, LoopMark::Serial, [&](const Expr& word) {
      const Expr bits = b_.cell("bits", number(DType::U32, 0));
      b_.loop("bit", clamp(t - word * kWordBits, 0, kWordBits), LoopMark::Serial, [&](const Expr& bit) {
        const Expr earlier = b_.let("earlier", word * kWordBits + bit);
        b_.when(is_open(earlier), [&] {
          const Expr is_rival = ops::suppresses(batch_(b_, {earlier}), box, threshold);
          b_.set(bits, bits | (cast(DType::U32, is_rival) << cast(DType::U32, bit)));
        });
      });
      b_.store(rivals_, {t, word}, bits);
    });
  }

  void settle() {
    const Buffer taken = b_.alloc("taken", DType::U32, {kWords});
    const Expr most = b_.let("most", at(r_.most_kept));
    unrolled(b_, kWords, [&](const Expr& word) { b_.store(taken, {word}, 0); });
    unrolled(b_, kWords, [&](const Expr& word) {
      b_.loop("bit", kWordBits, LoopMark::Serial, [&](const Expr& bit) {
        const Expr t = b_.let("box", word * kWordBits + bit);
        b_.when(is_open(t), [&] {
          Expr hits = number(DType::U32, 0);
          for (int64_t i = 0; i < kWords; ++i) hits = hits | (load(rivals_, {t, i}) & load(taken, {i}));
          const Expr is_kept = b_.let("is_kept", eq(hits, 0) & (total_ < most));
          b_.store(numbers_, {t}, select(is_kept, total_, kDropped));
          b_.store(taken, {word}, load(taken, {word}) | (cast(DType::U32, is_kept) << cast(DType::U32, bit)));
          b_.set(total_, total_ + cast(DType::I64, is_kept));
        });
      });
    });
  }

  Builder& b_;
  const routines::Suppress& r_;
  const Boxes& kept_;
  Expr group_;
  Boxes batch_;
  Buffer rivals_;   ///< The extra column puts the rows in different banks.
  Buffer numbers_;  ///< Of the batch's boxes among the kept ones. Until it is settled, 0 for those that are still open.
  Expr total_;
};

}  // namespace

void generate_suppression(Builder& b, const routines::Suppress& routine) {
  const Expr groups = count_of(std::span(routine.axes).first(routine.axes.size() - 1));
  const Boxes kept(b, "kept", routine.box, {groups, routine.axes.back().extent});
  each_block(b, groups, [&](const Expr& group) { Suppressor(b, routine, kept, group).run(); });
}

}  // namespace treadle::gpu
