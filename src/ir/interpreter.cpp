#include "ir/interpreter.h"

#include <bit>
#include <cstring>

#include "ir/dot.h"
#include "ir/evaluate.h"
#include "ir/printer.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/text.h"
#include "support/work_split.h"

namespace treadle {

void Interpreter::bind(const Buffer& buffer, void* data) {
  buffers_[buffer->serial] = {static_cast<char*>(data), evaluate(buffer->shape), evaluate(buffer->strides), {}};
}

Tensor Interpreter::allocate(const Buffer& buffer) {
  Tensor tensor = Tensor::allocate(buffer->dtype, evaluate(buffer->shape));
  std::memset(tensor.bytes.data(), 0, tensor.bytes.size());
  bind(buffer, tensor.bytes.data());
  buffers_[buffer->serial].owned = tensor.bytes;
  return tensor;
}

char* Interpreter::locate(const Buffer& buffer, std::span<const Expr> indices, bool checked) {
  const auto found = buffers_.find(buffer->serial);
  if (found == buffers_.end()) bug("buffer {} is not bound", quote(buffer->name));
  const Memory& memory = found->second;
  int64_t offset = 0;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const int64_t index = evaluate(indices[axis]).i;
    if (checked && (index < 0 || index >= memory.shape[axis])) {
      bug("index {} is outside axis {} of buffer {} {}", index, axis, quote(buffer->name), str(memory.shape));
    }
    offset += index * memory.strides[axis];
  }
  return memory.data + (offset * size_of(buffer->dtype));
}

std::vector<int64_t> Interpreter::evaluate(const Exprs& exprs) {
  std::vector<int64_t> values;
  for (const Expr& e : exprs) values.push_back(evaluate(e).i);
  return values;
}

/// The interpreter is one thread.
Scalar Interpreter::evaluate_call(const Expr& e) {
  const std::string service = e->callee ? "" : e->text;
  if (service == Service::kRandom)
    return {.i = static_cast<int64_t>(e->args.empty() ? random_bits() : evaluate(e[0]).i + draws_[e.get()]++)};
  if (service == Service::kCountBlocks) {
    const std::vector<int64_t> args = evaluate(e->args);
    return {.i = count_blocks(static_cast<Split>(args[0]), {args[1], args[2], args[3]}, 1)};
  }
  if (service == Service::kThreads) return {.i = 1};
  if (service == Service::kIsUneven || service == Service::kPrefetch) return {};
  fail("the interpreter cannot call {}", e->text);
}

Scalar Interpreter::evaluate(const Expr& e) {
  if (e->lanes != 1 || e->op >= Op::Ramp) bug("the interpreter cannot run the vector expression {}", str(e));
  switch (e->op) {
    case Op::Const: return e->value;
    case Op::Var: {
      const auto found = variables_.find(e->newest);
      if (found == variables_.end()) bug("variable {} is not bound", quote(e->text));
      return found->second;
    }
    case Op::Load: return read_scalar(e->dtype, locate(e->buffer, e->args, true), 0);
    case Op::Address: return {.i = std::bit_cast<int64_t>(locate(e->buffer, e->args, false))};
    case Op::Call: return evaluate_call(e);
    case Op::Check:
      if (evaluate(e[0]).i) return evaluate(e[1]);
      throw Error(fill_message(e->text, evaluate(Exprs(e->args.begin() + 2, e->args.end())).data()), e->error_kind);
    case Op::Dot: return evaluate(spelled_out(e));
    case Op::Cast: return convert(e[0]->dtype, e->dtype, evaluate(e[0]));
    case Op::Bitcast: {
      uint64_t bits = 0;
      write_scalar(e[0]->dtype, &bits, 0, evaluate(e[0]));
      return read_scalar(e->dtype, &bits, 0);
    }
    case Op::If: return evaluate(e[evaluate(e[0]).i ? 1 : 2]);
    default: break;
  }
  Scalar values[3];
  for (size_t i = 0; i < e->args.size(); ++i) values[i] = evaluate(e[i]);
  return treadle::evaluate(e->op, e->args.back()->dtype, values);
}

void Interpreter::run(const Stmt& s) {
  switch (s->kind) {
    case StmtKind::Block:
      for (const Stmt& child : s->body) run(child);
      break;
    case StmtKind::For:
      for (int64_t i = 0, extent = evaluate(s->args[0]).i; i < extent; ++i) {
        bind(s->var, {.i = i});
        run(s->body[0]);
      }
      break;
    case StmtKind::If:
      if (const size_t taken = evaluate(s->args[0]).i ? 0 : 1; taken < s->body.size()) run(s->body[taken]);
      break;
    case StmtKind::While:
      while (evaluate(s->args[0]).i) run(s->body[0]);
      break;
    case StmtKind::Let: bind(s->var, evaluate(s->args[0])); break;
    case StmtKind::Alloc: allocate(s->buffer); break;
    case StmtKind::View: bind(s->buffer, std::bit_cast<void*>(evaluate(s->args[0]).i)); break;
    case StmtKind::Store: {
      const Scalar value = evaluate(s->args[0]);
      write_scalar(s->buffer->dtype, locate(s->buffer, std::span(s->args).subspan(1), true), 0, value);
      break;
    }
    case StmtKind::Atomic:
      run(store(s->buffer, indices_of(s), apply(s->op, {load(s->buffer, indices_of(s)), s->args[0]})));
      break;
    case StmtKind::Evaluate: evaluate(s->args[0]); break;
    case StmtKind::MaskedStore:
    case StmtKind::Invoke: bug("the interpreter cannot run {}", str(s));
  }
}

}  // namespace treadle
