"""Indices in users' own loops: what is in range runs, and what is not is an error."""

import numpy as np
import pytest
import treadle as td
from treadle import ir

from support import assert_equal, f32, i64


def test_a_loop_that_is_empty_at_the_edge_reads_nothing_there():
    def triangle(x):
        def body(out):
            with ir.loop(4) as i, ir.loop(i + 1, 4) as j:
                out[j] += x[i + 1]

        return td.loops((4,), "float32", body)

    def ragged(x, lengths):
        def body(out):
            with ir.loop(4) as i, ir.loop(ir.let(lengths[i])):
                out[i] += x[i + 1]

        return td.loops((4,), "float32", body)

    x = f32([1, 2, 4, 8])
    assert_equal(td.jit(triangle)(x), f32([0, 2, 6, 14]))
    assert_equal(td.jit(ragged)(x, i64([1, 2, 1, 0])), f32([2, 8, 8, 0]))
    with pytest.raises(td.Error, match='reads "x" from index'):
        td.jit(ragged)(x, i64([1, 2, 1, 1]))


def test_the_size_of_a_view_is_checked_before_it_is_used():
    total = td.jit(lambda x, ends, j: td.compute((1,), lambda i: td.call(np.sum, x[0 : ends[j[i]]], dtype="float32")))
    assert total(f32([1, 2, 4]), i64([2]), i64([0])) == 3
    with pytest.raises(td.Error, match='reads "ends" from index'):
        total(f32([1, 2, 4]), i64([2]), i64([2**40]))


@pytest.mark.parametrize("start", [3, 4])
def test_a_view_that_ends_before_it_starts(start):
    x = td.input("x", (5,))
    with pytest.raises(td.Error, match='a view of "x" ends before it starts'):
        td.compute((1,), lambda i: td.call(print, x[start:2]))


def test_a_call_may_change_what_a_loops_extent_was_read_from():
    def body(count, y):
        ir.emit(td.call(lambda count: count.fill(10**9), count))
        with ir.loop(count[0]) as i:
            ir.emit(td.call(lambda count: count.fill(1), count))
            y[i] = 1

    with pytest.raises(td.Error, match="from index 4 to 4"):
        td.compile(td.Graph([], td.loops([(1,), (4,)], ["int64", "float32"], body)))()


def test_a_hook_cannot_change_the_count_of_a_constant_mask():
    graph = td.Graph([], [td.nonzero(td.constant(np.arange(1000) == 7, name="mask"))])
    assert td.compile(graph, hooks={"mask": lambda mask: mask.put([7, 9], [0, 1])})() == 9
    with pytest.raises(td.Error, match="a hook changed the count of a constant mask"):
        td.compile(graph, hooks={"mask": lambda mask: mask.fill(1)})()


@pytest.mark.parametrize("guarded", [False, True])
def test_staging_leaves_an_index_inside_its_condition_or_loop(guarded):
    x, index = td.input("x", (8,)), td.input("index", (2,), "int64")

    def body(out):
        with ir.loop(10**6, name="i") as i:
            out[i] = 1
            with ir.when(i < 2) if guarded else ir.loop(8, name="j") as j:
                out[i] += x[index[i] if guarded else j]

    graph = td.Graph([x, index], [td.loops((10**6,), "float32", body, name="y")])
    model = td.compile(graph, schedule={"y": lambda s: s.stage("x", at="i")})
    assert model(np.arange(8, dtype="f4"), [3, 5])[:3].tolist() == ([4, 6, 1] if guarded else [29] * 3)
