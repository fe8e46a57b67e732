#include "codegen/llvm/signs.h"

#include <algorithm>

namespace treadle {

void Signs::declare(const Stmt& declaration) {
  if (declaration->kind == StmtKind::For || is_natural(declaration->args[0])) {
    natural_.insert(declaration->var->newest);
  } else {
    natural_.erase(declaration->var->newest);
  }
}

bool Signs::is_natural(const Expr& e) const {
  constexpr uint32_t kLargest = 200;
  if (e->dtype != DType::I64 || e->lanes != 1 || e->may_wrap || e->size > kLargest) return false;
  const auto natural = [&](const Expr& arg) { return is_natural(arg); };
  switch (e->op) {
    case Op::Const: return e->value.i >= 0;
    case Op::Var: return e->sort == Sort::Size || natural_.contains(e->newest);
    case Op::Add:
    case Op::Mul:
    case Op::Div:
    case Op::Mod:
    case Op::Min: return std::ranges::all_of(e->args, natural);
    case Op::Max: return std::ranges::any_of(e->args, natural);
    case Op::Call: return e->text == Service::kCountBlocks || e->text == Service::kThreads;
    default: return false;
  }
}

}  // namespace treadle
