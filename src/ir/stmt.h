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
  Alloc,        // buffer: uninitialised memory, private to each iteration of the loops around it
  View,         // buffer: the memory at the pointer args[0]
  Store,        // buffer[args[1...]] = args[0]
  MaskedStore,  // args: value, index, mask
  Evaluate,     // args[0], for its checks and calls
  Invoke,       // Runs the kernel named text. args: its scalars, then a pointer for each of its buffers
  While,        // Runs its body as long as args[0] holds
  Atomic,       // As a Store, but it folds args[0] into the element in one step, by the operation `op`
};

/// How a loop's iterations depend on each other. It decides which schedules are legal.
enum class LoopMark : uint8_t { Independent, Reduction, Serial };

/// How a loop is run. It never changes the result, beyond the order of a reduction.
///
/// On a GPU, the iterations of a bound loop go to the blocks of a launch, or to the threads of a block. So what is
/// allocated between the two kinds is shared by a block's threads, and the ends of thread loops are where they may have
/// to wait for each other. Lowering works that out. On a CPU a bound loop is plain.
// clang-format off
enum class LoopKind : uint8_t {
  Plain, Parallel, Vectorized, Unrolled,
  BlockX, BlockY, BlockZ, ThreadX, ThreadY, ThreadZ,
  /// Iteration i folds element i of some arrays into element i + 1, associatively. They have an element for each thread
  /// of the block, and CUB runs it.
  Scanned,
};
// clang-format on

constexpr bool binds_blocks(LoopKind kind) { return kind >= LoopKind::BlockX && kind <= LoopKind::BlockZ; }
constexpr bool binds_threads(LoopKind kind) { return kind >= LoopKind::ThreadX && kind <= LoopKind::ThreadZ; }
constexpr bool is_bound(LoopKind kind) { return binds_blocks(kind) || binds_threads(kind); }
/// 0, 1 or 2 for x, y or z.
constexpr int axis_of(LoopKind kind) { return (static_cast<int>(kind) - static_cast<int>(LoopKind::BlockX)) % 3; }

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
  Op op = Op::Add;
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
/// Whether there is an atomic form of this operation on this type.
bool has_atomic(Op op, DType dtype);
Stmt atomic(Op op, const Buffer& buffer, const Exprs& indices, const Expr& value);
/// A Store or an Atomic like `s`, of another value to another place.
Stmt with_target(const Stmt& s, const Buffer& buffer, const Exprs& indices, const Expr& value);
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
inline Stmts statements_of(const Stmt& scope) { return scope->kind == StmtKind::Block ? scope->body : Stmts{scope}; }
inline bool is_update(const Stmt& s) { return s->kind == StmtKind::Store || s->kind == StmtKind::Atomic; }
inline bool is_empty(const Stmt& s) { return !s || (s->kind == StmtKind::Block && s->body.empty()); }
inline bool is_declaration(const Stmt& s) { return s->kind >= StmtKind::Let && s->kind <= StmtKind::View; }

}  // namespace treadle
