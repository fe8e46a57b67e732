#include "ir/verifier.h"

#include <algorithm>
#include <unordered_set>

#include "ir/dot.h"
#include "ir/printer.h"
#include "ir/syntax.h"
#include "ir/visit.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

bool is_defined_on(Op op, DType t) {
  if (op == Op::Select || op == Op::If) return true;
  if (t == DType::Pointer || is_tiny(t)) return false;
  if ((op >= Op::Sqrt && op <= Op::Cos) || op == Op::Pow || op == Op::Atan2) return is_float(t);
  if (op == Op::Mod || op == Op::TruncDiv || op == Op::Shl || op == Op::Shr || op == Op::PopCount ||
      op == Op::TrailingZeros)
    return is_integer(t);
  if (op == Op::Not || (op >= Op::And && op <= Op::Xor)) return !is_float(t);
  return t != DType::Bool || is_comparison(op) || op == Op::Min || op == Op::Max || op >= Op::ReduceMin;
}

void require_type(const Expr& e, DType dtype, std::string_view role) {
  if (e->dtype != dtype) fail("{} must be {}, but {} is {}", role, str(dtype), str(e), str(e->dtype));
}

void verify_dot(const Expr& e) {
  require_type(e[0], instruction_of(e).sum, "the sum of a dot product");
  for (const Expr& word : {e[1], e[2]}) {
    if (word->dtype != DType::I32 && word->dtype != DType::F32) fail("{} is not a 32-bit word", str(word));
  }
}

class Verifier {
 public:
  void run(const Kernel& kernel) {
    for (const Expr& scalar : kernel.scalars) declare(scalar->newest, scalar->text);
    for (const Buffer& buffer : kernel.buffers) declare(buffer);
    scope(kernel.body);
  }

 private:
  void declare(uint64_t serial, const std::string& name) {
    if (!visible_.insert(serial).second) fail("{} is declared inside its own scope", quote(name));
    declared_.push_back(serial);
    names_.insert(name);
  }

  void declare(const Buffer& buffer) {
    for (const Exprs* exprs : {&buffer->shape, &buffer->strides}) {
      for (const Expr& e : *exprs) {
        check(e);
        require_type(e, DType::I64, "a dimension");
      }
    }
    declare(buffer->serial, buffer->name);
  }

  void check_access(const Buffer& buffer, const Exprs& indices) const {
    if (!visible_.contains(buffer->serial)) fail("buffer {} is not in scope", quote(buffer->name));
    if (indices.size() != buffer->shape.size()) {
      fail("buffer {} has {} dimensions, but is given {} indices", quote(buffer->name), buffer->shape.size(),
           indices.size());
    }
    for (const Expr& index : indices) require_type(index, DType::I64, "an index");
  }

  void check(const Expr& root) const {
    visit(root, [&](const Expr& e) {
      if (e->op == Op::Var && !visible_.contains(e->newest)) {
        fail("variable {} is not in scope{}", quote(e->text),
             names_.contains(e->text)
                 ? ": it is a different variable from the kernel's own of that name; take that one from the kernel"
                 : "");
      }
      if (e->buffer) check_access(e->buffer, e->op == Op::MaskedLoad ? Exprs{e[0]} : e->args);
      if (e->op == Op::Check) require_type(e[0], DType::Bool, "a condition");
      if (e->op == Op::Bitcast && size_of(e->dtype) * e->lanes != size_of(e[0]->dtype) * e[0]->lanes)
        fail("{} changes the size", str(e));
      if (e->op == Op::Dot) {
        verify_dot(e);
      } else if (e->op >= Op::Neg && e->op <= Op::If) {
        verify_operands(e->op, e->args);
      }
    });
  }

  void scope(const Stmt& body, const Expr& var = {}) {
    const size_t mark = declared_.size();
    if (var) declare(var->newest, var->text);
    for (const Stmt& s : statements_of(body)) check(s);
    for (; declared_.size() > mark; declared_.pop_back()) visible_.erase(declared_.back());
  }

  static void check_loop(const Loop& loop) {
    require_type(loop.extent, DType::I64, "an extent");
    if (loop.extent->lanes != 1) fail("an extent cannot be a vector");
    const std::string name = quote(loop.var->text);
    if (loop.kind == LoopKind::Unrolled && !as_int(loop.extent))
      fail("loop {} is unrolled, but its extent is not a constant", name);
    if ((loop.kind == LoopKind::Parallel && loop.mark != LoopMark::Independent) ||
        ((loop.kind == LoopKind::Vectorized || is_bound(loop.kind)) && loop.mark == LoopMark::Serial)) {
      fail("loop {} is {}, but its iterations depend on each other", name,
           syntax::kLoopKinds[static_cast<int>(loop.kind)]);
    }
  }

  void check(const Stmt& s) {
    for (const Expr& arg : s->args) check(arg);
    switch (s->kind) {
      case StmtKind::Block: scope(s); break;
      case StmtKind::For:
        check_loop(loop_of(s));
        scope(s->body[0], s->var);
        break;
      case StmtKind::If:
      case StmtKind::While:
        require_type(s->args[0], DType::Bool, "a condition");
        if (s->args[0]->lanes != 1) fail("a condition cannot be a vector");
        for (const Stmt& branch : s->body) scope(branch);
        break;
      case StmtKind::Let:
        require_type(s->args[0], s->var->dtype, "the value of " + quote(s->var->text));
        declare(s->var->newest, s->var->text);
        break;
      case StmtKind::View: require_type(s->args[0], DType::Pointer, "the place of a view"); [[fallthrough]];
      case StmtKind::Alloc: declare(s->buffer); break;
      case StmtKind::Atomic:
        if (!has_atomic(s->op, s->buffer->dtype) || s->args[0]->lanes != 1)
          fail("an atomic update of {} needs single numbers of 32 or 64 bits", quote(s->buffer->name));
        [[fallthrough]];
      case StmtKind::Store:
      case StmtKind::MaskedStore:
        check_access(s->buffer, is_update(s) ? indices_of(s) : Exprs{s->args[1]});
        require_type(s->args[0], s->buffer->dtype, "a value stored in " + quote(s->buffer->name));
        if (const int lanes = s->args.size() > 1 ? s->args.back()->lanes : 1; lanes != s->args[0]->lanes) {
          fail("a value of {} lanes is stored in {} elements of {}", s->args[0]->lanes, lanes, quote(s->buffer->name));
        }
        break;
      case StmtKind::Evaluate:
      case StmtKind::Invoke: break;
    }
  }

  std::unordered_set<uint64_t> visible_;
  std::vector<uint64_t> declared_;
  std::unordered_set<std::string> names_;
};

}  // namespace

void verify_operands(Op op, const Exprs& args) {
  const bool selects = op == Op::Select || op == Op::If;
  if (selects) require_type(args[0], DType::Bool, "a condition");
  const std::string_view name = syntax::text_of(op);
  const DType dtype = args.back()->dtype;
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i]->lanes != args.back()->lanes && std::min(args[i]->lanes, args.back()->lanes) > 1) {
      fail("the operands of {} have {} and {} lanes", quote(name), args[i]->lanes, args.back()->lanes);
    }
    if (args[i]->dtype != dtype && (i > 0 || !selects))
      fail("the operands of {} are {} and {}", quote(name), str(args[i]->dtype), str(dtype));
  }
  if (!is_defined_on(op, dtype)) fail("{} is not defined on {}", quote(name), str(dtype));
}

void verify(const Kernel& kernel) {
  at_place("kernel " + quote(kernel.name), [&] { Verifier().run(kernel); });
}

}  // namespace treadle
