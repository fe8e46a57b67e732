#pragma once

// Statements and kernels of the loop IR.

#include <map>

#include "ir/expr.h"

namespace treadle {

/// `Let`, `Alloc` and `View` declare a name for the rest of their block.
enum class StmtKind : uint8_t {
  Block,        // body: the statements
  For,          // var runs over [0, args[0]); args[1], if any, is its grain
  If,           // args[0]; body: then, and maybe else
  Let,          // var = args[0]
  Alloc,        // buffer: uninitialised memory, private to the thread
  View,         // buffer: the memory at the pointer args[0]
  Store,        // buffer[args[1...]] = args[0]
  MaskedStore,  // args: value, index, mask
  Evaluate,     // args[0], for its checks and calls
  Invoke,       // Runs the kernel named text. args: its scalars, then a pointer for each of its buffers
  While,        // Runs its body as long as args[0] holds
};

/// How a loop's iterations depend on each other. It decides which schedules are legal.
enum class LoopMark : uint8_t { Independent, Reduction, Serial };

/// How a loop is run. It never changes the result, beyond the order of a reduction.
enum class LoopKind : uint8_t { Plain, Parallel, Vectorized, Unrolled };

struct StmtNode;
using Stmt = std::shared_ptr<const StmtNode>;
using Stmts = std::vector<Stmt>;

struct StmtNode {
  StmtKind kind = StmtKind::Block;
  Expr var;
  Buffer buffer;
  Exprs args;
  Stmts body;
  std::string text;
  LoopMark mark = LoopMark::Independent;
  LoopKind loop_kind = LoopKind::Plain;
};

struct Loop {
  Expr var;
  Expr extent;
  LoopMark mark = LoopMark::Independent;
  LoopKind kind = LoopKind::Plain;
  // Only schedules use these.
  bool is_borrowed = false;  ///< A consumer's loop, in each iteration of which this stage computes what that needs.
  int64_t peel_first = 0;
  int64_t peel_last = 0;
};

using Attributes = std::map<std::string, std::string>;

/// A function over buffers that do not overlap. It returns nothing, or fails with a message.
struct Kernel {
  std::string name;
  Exprs scalars;
  std::vector<Buffer> buffers;
  Stmt body;
  Attributes attributes;
};

Stmt make_stmt(StmtNode node);
/// Drops null and empty statements, and splices in blocks that declare nothing.
Stmt block(const Stmts& stmts);
/// The grain of a parallel loop is the least number of iterations worth a thread; of a vectorized one, its lanes.
Stmt for_loop(const Loop& loop, const Stmt& body, const Expr& grain = {});
Stmt while_loop(const Expr& condition, const Stmt& body);
Stmt if_then(const Expr& condition, const Stmt& then, const Stmt& otherwise = {});
Stmt let(const Expr& var, const Expr& value);
Stmt alloc(const Buffer& buffer);
Stmt view(const Buffer& buffer, const Expr& pointer);
Stmt store(const Buffer& buffer, const Exprs& indices, const Expr& value);
Stmt evaluation(const Expr& e);
/// Fails with `message` unless `condition` holds.
Stmt assertion(const Expr& condition, std::string message, const Exprs& details = {});
Stmt invoke(std::string kernel, Exprs args);

inline Kernel with_body(Kernel kernel, Stmt body) {
  kernel.body = std::move(body);
  return kernel;
}

inline Loop loop_of(const Stmt& s) { return {s->var, s->args[0], s->mark, s->loop_kind}; }
inline Exprs indices_of(const Stmt& store) { return {store->args.begin() + 1, store->args.end()}; }
inline bool is_empty(const Stmt& s) { return !s || (s->kind == StmtKind::Block && s->body.empty()); }
inline bool is_declaration(const Stmt& s) { return s->kind >= StmtKind::Let && s->kind <= StmtKind::View; }

}  // namespace treadle
