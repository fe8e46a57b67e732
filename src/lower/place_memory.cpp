#include <algorithm>

#include "ir/visit.h"
#include "lower/threads.h"
#include "support/bytes.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

constexpr int64_t kLargestPrivate = 4096;
/// Of shared memory, for CUB's own.
constexpr int64_t kReserved = 1024;

/// An access, with what is known there, and the thread loops around it by axis.
struct Use {
  Expr index;
  Facts facts;
  std::array<Loop, 3> threads;
};

struct Allocation {
  Buffer buffer;
  Facts facts;
  bool is_private = false;
  std::vector<Use> uses;
};

/// The digit of an index that says which thread an element belongs to.
struct Digit {
  int axis = 0;
  int64_t place = 1;
  int64_t base = 1;

  Expr of(const Expr& index) const { return index / place % base; }
  Expr without(const Expr& index) const { return index / (place * base) * place + index % place; }
};

class Finder {
 public:
  void walk(const Stmt& s, Use scope, bool is_private) {
    if (s->kind == StmtKind::Alloc) found.push_back({s->buffer, scope.facts, is_private});
    for (const Expr& arg : s->args) {
      visit(arg, [&](const Expr& e) {
        if (e->buffer) note(e->buffer, e[0], e->op == Op::Load ? scope : Use());
      });
    }
    if (is_update(s)) note(s->buffer, s->args[1], scope);
    if (s->kind == StmtKind::For) scope.facts.enter(loop_of(s));
    if (binds_threads(s->loop_kind)) scope.threads[axis_of(s->loop_kind)] = loop_of(s);
    is_private |= binds_threads(s->loop_kind) || !is_collective(s);
    for (const Stmt& child : s->body) {
      walk(child, scope, is_private);
      if (child->kind == StmtKind::Let) scope.facts.define(child->var, child->args[0]);
    }
  }

  std::vector<Allocation> found;

 private:
  void note(const Buffer& buffer, const Expr& index, const Use& scope) {
    const auto own = std::ranges::find(found, buffer, &Allocation::buffer);
    if (own != found.end() && !own->is_private) own->uses.push_back({index, scope.facts, scope.threads});
  }
};

/// The digits that tell the threads apart in every use, the highest first, if there are such.
std::optional<std::vector<Digit>> find_owners(std::vector<Use> uses, const std::array<int64_t, 3>& threads) {
  std::vector<Digit> digits;
  for (int axis = 0; axis < 3 && !uses.empty(); ++axis) {
    if (threads[axis] == 1) continue;
    const Loop& loop = uses[0].threads[axis];
    const auto place = loop.var ? as_int(linear_coefficient(uses[0].index, loop.var).value_or(Expr())) : std::nullopt;
    if (place.value_or(0) < 1 || as_int(loop.extent).value_or(INT64_MAX) > threads[axis]) return std::nullopt;
    digits.push_back({axis, *place, loop.extent->value.i});
  }
  std::ranges::sort(digits, std::greater(), &Digit::place);
  for (Use& use : uses) {
    for (const Digit& digit : digits) {
      const Expr& var = use.threads[digit.axis].var;
      if (!var || !use.facts.proves_equal(use.facts.simplify(digit.of(use.index)), var)) return std::nullopt;
      use.index = use.facts.simplify(digit.without(use.index));
    }
  }
  return digits;
}

Stmt with_declaration(const Stmt& body, const Buffer& buffer, const Stmt& declaration) {
  return rewrite(body,
                 [&](const Stmt& s) { return s->kind == StmtKind::Alloc && s->buffer == buffer ? declaration : s; });
}

/// The copies of a peeled loop declare the same buffers, and may need other homes for them.
Stmt with_distinct_buffers(const Stmt& body) {
  std::unordered_set<Buffer> declared;
  return rewrite(body, [&](const Stmt& s) {
    if (s->kind != StmtKind::Block) return s;
    Stmts parts = s->body;
    for (size_t i = parts.size(); i-- > 0;) {
      const Buffer old = is_declaration(parts[i]) ? parts[i]->buffer : nullptr;
      if (!old || declared.insert(old).second) continue;
      const Buffer own = make_buffer(old->name, old->dtype, old->shape);
      for (Stmt& part : std::span(parts).subspan(i)) part = replace_buffer(part, old, own);
    }
    return parts == s->body ? s : block(parts);
  });
}

}  // namespace

void place_memory(Launch& launch, const Facts& facts, const Target& target,
                  const std::function<Buffer(DType, const Expr&)>& scratch) {
  Stmt& body = launch.kernel.body;
  body = with_distinct_buffers(body);
  Finder finder;
  finder.walk(body, {{}, facts}, launch.thread_count() == 1);
  const Exprs outer = free_variables(for_loop({launch.block, 1}, body));
  int64_t room = target.shared_bytes() - kReserved;
  for (const auto& [buffer, known, is_private, uses] : finder.found) {
    const int64_t most = std::clamp<int64_t>(known.range(buffer->shape[0]).high, 1, kMaxSize);
    const int size = size_of(buffer->dtype);
    const auto digits = is_private ? std::vector<Digit>() : find_owners(uses, launch.threads);
    int64_t count = most;
    for (const Digit& digit : digits.value_or(std::vector<Digit>()))
      count = ceil_divide(count, digit.place * digit.base) * digit.place;
    const bool is_own = digits && count * size <= kLargestPrivate;
    if (is_own || (!is_private && most * size <= room)) {
      const Buffer placed = make_buffer(buffer->name, buffer->dtype, {is_own ? count : most});
      body = rewrite_accesses(with_declaration(body, buffer, is_own ? alloc(placed) : block({})), [&](Access access) {
        if (access.buffer != buffer) return access;
        for (const Digit& digit : is_own ? *digits : std::vector<Digit>())
          access.indices[0] = digit.without(access.indices[0]);
        return Access{placed, access.indices};
      });
      if (is_own) continue;
      launch.shared.push_back(placed);
      room -= round_up(most * size, 16);
      continue;
    }
    const Expr& wanted = buffer->shape[0];
    const auto is_outer = [&](const Expr& var) { return std::ranges::count(outer, var.get(), &Expr::get) > 0; };
    const bool is_fixed = !wanted->has_load && std::ranges::all_of(free_variables(Exprs{wanted}), is_outer);
    if (!is_fixed && most == kMaxSize) fail("the size of {} varies within a GPU kernel", quote(buffer->name));
    const Expr each = is_fixed ? max(wanted, 0) : most;
    const int64_t copies = is_private ? launch.thread_count() : 1;
    const Expr start = (launch.block * copies + (is_private ? launch.thread : 0)) * each;
    body = with_declaration(body, buffer, view(buffer, address(scratch(buffer->dtype, each * copies), {start})));
  }
}

}  // namespace treadle
