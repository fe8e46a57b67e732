"""Tensors that share memory: slots of the arena, parts of a concatenation, and updates in place."""

import numpy as np
import pytest
import treadle as td

from support import assert_all_equal, assert_equal, compiled, f32, graph_of, i64, model_of, node, normal, session_of


@pytest.fixture(autouse=True, params=["0", "1"], ids=["plain", "poisoned"])
def poison(request, monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", request.param)
    return request.param == "1"


@pytest.mark.parametrize("stop", [None, 1 - 2**47, -(2**46)])
def test_a_slot_is_large_enough_after_a_slice_with_a_far_end(stop):
    def function(x, xp=td):
        v = (x + 2)[:stop:-1]
        total = xp.concatenate([v, xp.ones((1, 8), "float32")]).sum(0, keepdims=True)
        c = xp.concatenate([v, total])
        return c[c[:, 0] > -1]

    model = compiled(function, ("float32", ("n", 8)))
    assert model(np.arange(32, dtype="f4").reshape(4, 8))[:, 0].tolist() == [26, 18, 10, 2, 57]
    x = np.arange(2400, dtype="f4").reshape(300, 8)
    assert_equal(model(x), function(x, np))


def test_a_reversed_axis_keeps_its_symbol():
    assert compiled(lambda x: x[::-1], ("float32", ("n",))).outputs[0].shape == ("n",)


def test_the_checking_mode_finds_a_write_past_the_end(poison):
    """The call gets a pointer, so nothing else checks it. Without the mode, it lands in the slot's padding."""
    clear = td.CFunction("libc.so.6", "bzero")

    def function(x):
        spoiled = td.loops((3,), "float32", lambda out: td.ir.emit(td.call(clear, out[:].pointer, 13)))
        return td.cumsum(spoiled) + x

    model = compiled(function, ("float32", (3,)))
    if poison:
        with pytest.raises(td.Error, match="wrote to byte 12 of a result that has 12"):
            model([1, 2, 3])
    else:
        assert model([1, 2, 3]).tolist() == [1, 2, 3]


def bytes_moved(model, feeds):
    return sum(kernel.bytes for kernel in model.profile(feeds, runs=1))


def loop(nodes, constants):
    """Carries `x` as `old`, and stacks `seen`. The nodes give `new`, and may use the iteration `i`."""
    body = graph_of(nodes, {"i": i64(0), "on": np.array(True), "old": (None, 4)}, "on new seen")
    inputs = {"count": i64(0), "x": ("n", 4)}
    return model_of([node("Loop", ["count", "", "x"], "y stack", body=body)], inputs, "y stack", constants)


CONSTANTS = {
    "last": i64([-1]),
    "pair": i64([1, 1]),
    "one": f32(1),
    "many": i64([300, 1]),
    "ones": np.ones((300, 4), "f4"),
}
NEXT_ROW = [node("Gather", "old last", "seen"), node("Add", "seen one", "row")]
SCATTER = [*NEXT_ROW, node("Reshape", "i pair", "at")]
BODIES = {
    "append": [*NEXT_ROW, node("Concat", "old row", "new", axis=0)],
    "append twice": [*NEXT_ROW, node("Concat", "old row", "half", axis=0), node("Concat", "half seen", "new", axis=0)],
    "scatter": [*SCATTER, node("ScatterND", "old at row", "new")],
    "scatter twice": [
        *SCATTER,
        node("ScatterND", "old at row", "half"),
        node("ScatterND", "half at seen", "new", reduction="add"),
    ],
    "scatter of a long sum": [
        *SCATTER,
        node("Expand", "at many", "places"),
        node("ScatterND", "old places ones", "new", reduction="add"),
    ],
    "unchanged": [*NEXT_ROW, node("Identity", "old", "new")],
}


@pytest.mark.parametrize("name", BODIES)
def test_an_iteration_costs_what_it_changes(name):
    source = loop(BODIES[name], CONSTANTS)
    model, session, costs = td.compile(source), session_of(source), []
    for count in (1, 30, 300):
        x = np.round(normal(count * 400, 4) * 10)
        feeds = {"count": i64(count), "x": x.copy()}
        for actual, expected in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
            assert_equal(actual, expected)
        assert_equal(feeds["x"], x)
        costs.append(bytes_moved(model, feeds))
    assert costs[2] < 11 * costs[1]
    assert_equal(model(i64(0), x)[0], x)


def test_a_carried_value_that_is_read_after_its_update_is_copied():
    nodes = [
        node("Reshape", "i pair", "at"),
        node("ScatterND", "old at row", "new"),
        node("Sub", "new old", "seen"),
    ]
    source = loop(nodes, {"pair": i64([1, 1]), "row": f32([[1, 2, 3, 4]])})
    feeds = {"count": i64(3), "x": normal(5, 4)}
    for actual, expected in zip(td.compile(source)(**feeds), session_of(source).run(None, feeds), strict=True):
        assert_equal(actual, expected)


def test_a_chain_of_scatters_copies_its_input_once():
    def function(x):
        for row in range(20):
            x = td.scatter_nd(x, i64([[row]]), np.full((1, 4), row, "f4"))
        return x

    model, x = compiled(function, ("float32", (1000, 4))), normal(1000, 4)
    assert_equal(model(x), np.concatenate([np.arange(20, dtype="f4")[:, None].repeat(4, axis=1), x[20:]]))
    assert bytes_moved(model, {"x0": x}) < 3 * x.nbytes


def test_a_concatenation_inside_another_has_readers_of_its_own():
    def function(x, xp=td):
        inner = xp.concatenate([x + 1, x + 2])
        return xp.cumsum(xp.concatenate([inner, x + 3]), 0), inner.max(0)

    x = np.arange(12, dtype="f4").reshape(3, 4)
    assert_all_equal(compiled(function, ("float32", ("n", 4)))(x), function(x, np))


def concatenation(shapes, axis):
    return model_of([node("Concat", list(shapes), axis=axis)], shapes)


@pytest.mark.parametrize("count", [8, 31, 32, 50, 1000])
@pytest.mark.parametrize("axis", [0, 1])
def test_many_columns_or_rows(count, axis):
    source = concatenation({f"x{i}": ("n", 1) if axis else (1, "n") for i in range(count)}, axis)
    whole = normal(21, count) if axis else normal(count, 21)
    assert_equal(td.compile(source)(*np.split(whole, count, axis)), whole)
    # No kernel chooses among all the parts, and the runs of a long concatenation share their code.
    assert td.lower(source).text(exact=True).count("if_else") < 64


def test_many_parts_with_lengths_of_their_own():
    source = concatenation({f"x{i}": (f"n{i}", 2) for i in range(600)}, 0)
    parts = [normal(i % 5, 2) + i for i in range(600)]
    assert_equal(td.compile(source)(*parts), np.concatenate(parts))


def test_ten_times_the_parts_take_ten_times_the_code():
    few, many = (
        len(td.lower(concatenation({f"x{i}": (f"n{i}",) for i in range(n)}, 0)).text(exact=True)) for n in (16, 160)
    )
    assert many < 15 * few
