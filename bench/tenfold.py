"""Jobs whose cost could grow faster than their size, each at two sizes. And how soon a call stops."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx.parser
import torch
import treadle as td
from timing import print_table, time_side_by_side

Call = Callable[[], object]


def parsed(graph: str) -> bytes:
    return bytes(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> g {graph}').SerializeToString())


def concatenation(shapes: list[str], axis: int) -> bytes:
    names = [f"x{i}" for i in range(len(shapes))]
    inputs = ", ".join(f"float[{shape}] {name}" for shape, name in zip(shapes, names, strict=True))
    return parsed(f"({inputs}) => (y) {{ y = Concat<axis = {axis}>({', '.join(names)}) }}")


def join_columns(count: int) -> Call:
    return partial(td.compile(concatenation(["n, 1"] * count, 1)), *np.ones((count, 4096, 1), "f4"))


def compile_concatenation(count: int) -> Call:
    return partial(td.compile, concatenation([f"n{i}" for i in range(count)], 0))


def compile_chain(count: int) -> Call:
    nodes = "\n".join(f"v{i + 1} = Tanh(v{i})" for i in range(count))
    return partial(td.compile, parsed(f"(float[n] v0) => (v{count}) {{ {nodes} }}"))


def search_sorted(count: int) -> Call:
    edges, x = torch.randn(count).sort().values, torch.randn(count)
    return partial(td.compile(td.from_torch(torch.searchsorted, (edges, x))), edges, x)


def over_rows(nodes: str, count: int) -> Call:
    model = td.compile(parsed(f"(int64 count, float[n, 16] x) => (y) {{ {nodes} }}"))
    return partial(model, count, np.ones((count, 16), "f4"))


SEQUENCE_MAP = """
    rows = SplitToSequence(x)
    mapped = SequenceMap<body = b (float[1, 16] a) => (z) { z = Neg(a) }>(rows)
    y = ConcatFromSequence<axis = 0>(mapped)"""
SEQUENCE_INSERT = """
    empty = SequenceEmpty<dtype = 1>()
    rows = Loop(count, "", empty) <body = b (int64 i, bool c, seq(float[16]) old) => (c, new) {
        row = Gather(x, i)
        new = SequenceInsert(old, row)
    }>
    y = ConcatFromSequence<axis = 0>(rows)"""
SCATTER = """
    y = Loop(count, "", x) <body = b (int64 i, bool c, float[n, 16] old) => (c, new) <int64[1] one = {1}> {
        row = Gather(old, i)
        negated = Neg(row)
        at = Reshape(i, one)
        new = ScatterND(old, at, negated)
    }>"""

JOBS: dict[str, tuple[Callable[[int], Call], int]] = {
    "`Concat` of columns with 4,096 rows": (join_columns, 50),
    "Compiling a `Concat` of inputs with their own symbolic lengths": (compile_concatenation, 50),
    "The same, larger": (compile_concatenation, 300),
    "Compiling a chain of `Tanh`": (compile_chain, 400),
    "`searchsorted`, with as many edges as values": (search_sorted, 20_000),
    "`SequenceMap`": (partial(over_rows, SEQUENCE_MAP), 1000),
    "`SequenceInsert` in a `Loop`": (partial(over_rows, SEQUENCE_INSERT), 1000),
    "`ScatterND` in a `Loop`": (partial(over_rows, SCATTER), 1000),
}


def tenfold() -> None:
    rows: list[list[object]] = []
    for title, (prepare, size) in JOBS.items():
        small, large = time_side_by_side({"small": prepare(size), "large": prepare(10 * size)}, rounds=3).values()
        rows.append([title, f"{size:,}", small, large, f"{large.over(small):.1f}x"])
    print_table("tenfold", ["Job", "Size", "ms", "At ten times the size, ms", "Ratio"], rows)


def lateness(model: td.Model, x: object, timeout: float) -> float:
    start = time.perf_counter()
    with contextlib.suppress(td.Error):
        model.run({"x": x}, timeout=timeout)
    return time.perf_counter() - start - timeout


def stopping() -> None:
    """Each model is one kernel that would take more than 30 s."""
    x = td.input("x", ("n", "n"))
    kernels = {
        "A matrix product of 16,384³": (x @ x, 16_384),
        "A sum of 10¹² terms": (td.tanh(x.reshape(-1, 1) * x.reshape(-1)).sum(), 1000),
    }
    rows: list[list[object]] = []
    for title, (result, size) in kernels.items():
        models = [td.compile(td.Graph([x], [result]), threads=threads) for threads in (1, 2)]
        given = np.ones((size, size), "f4")
        rows.append([title, *(f"{max(lateness(m, given, t) for t in (0.1, 0.7, 2)) * 1e3:.0f}" for m in models)])
    print_table("stopping", ["Kernel", "1 thread", "2 threads"], rows)
