"""Sequences whose length only the run knows: the work grows with their items, and no faster."""

import numpy as np
import pytest
import treadle as td

import onnx
from support import assert_close, i64, normal, session_of

BODIES = {
    "map": """
        items = SplitToSequence<keepdims = 0>(x)
        mapped = SequenceMap<body = b (float[4] a) => (float[4] z) { z = Neg(a) }>(items)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(mapped)""",
    "insert": """
        empty = SequenceEmpty<dtype = 1>()
        all = Loop(count, "", empty) <body = b (int64 i, bool c, seq(float[4]) s) => (bool c, seq(float[4]) more) {
            row = Gather(x, i)
            more = SequenceInsert(s, row)
        }>
        y = ConcatFromSequence<axis = 0>(all)""",
    "read": """
        items = SplitToSequence(x)
        y = Loop(count, "") <body = b (int64 i, bool c) => (bool c, float[1, 4] row) { row = SequenceAt(items, i) }>""",
}


@pytest.mark.parametrize("name", BODIES)
def test_ten_times_the_items_move_ten_times_the_bytes(name):
    source = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> g (int64 count, float[n, 4] x) => (y) {{ {BODIES[name]} }}'
    )
    model, session, costs = td.compile(source), session_of(source), []
    for count in (1, 40, 400):
        feeds = {"count": i64(count), "x": normal(count, 4)}
        assert_close(model(**feeds), np.asarray(session.run(None, feeds)[0]))
        costs.append(sum(kernel.bytes for kernel in model.profile(feeds, runs=1)))
    assert costs[2] < 11 * costs[1]
