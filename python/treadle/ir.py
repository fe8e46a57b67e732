"""The loop IR: what passes inspect and rewrite, and the builder for `td.loops` and intrinsics."""

from treadle._graphs.expr import Call, Const, Expr, Var
from treadle._graphs.view import Load, View
from treadle._kernels.builder import alloc, atomic, build, let, loop, otherwise, when
from treadle._kernels.final_stores import final_stores
from treadle._kernels.kernel import Kernel, partition_loops, peel_loop
from treadle._kernels.stmt import Block, Evaluate, For, If, Let, Stmt, Store, emit
from treadle._ops.elementwise import bitcast

__all__ = [
    "Block",
    "Call",
    "Const",
    "Evaluate",
    "Expr",
    "For",
    "If",
    "Kernel",
    "Let",
    "Load",
    "Stmt",
    "Store",
    "Var",
    "View",
    "alloc",
    "atomic",
    "bitcast",
    "build",
    "emit",
    "final_stores",
    "let",
    "loop",
    "otherwise",
    "partition_loops",
    "peel_loop",
    "when",
]
