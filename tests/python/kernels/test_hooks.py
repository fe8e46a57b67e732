"""What a hook returns or changes is used, or else refused."""

import numpy as np
import pytest
import torch
import treadle as td

from support import f32, i64, model_of, node

SOURCE = model_of(
    [node("Relu", "x", "positive"), node("Mul", "positive two", "double"), node("Reshape", "double shape")],
    {"x": (2,)},
    constants={"two": f32(2), "shape": i64([2, 1])},
)


def run(**hooks):
    return td.compile(SOURCE, hooks=hooks)([1, -1]).ravel().tolist()


@pytest.mark.parametrize("hook", [lambda t: t + 1, lambda t: torch.from_numpy(t) + 1, lambda t: [2, 1]])
def test_what_it_returns_takes_the_tensors_place(hook):
    assert run(positive=hook) == [4, 2]


@pytest.mark.parametrize(
    ("hook", "message"),
    [(np.sum, r"returned the shape \(\)"), (str, "returned a str"), (lambda t: [1e50, 0], "do not fit the dtype")],
)
def test_what_cannot_take_its_place_is_refused(hook, message):
    with pytest.raises(td.Error, match=message):
        run(positive=hook)


def set_to_three(tensor):
    tensor[...] = 3


def test_a_scalar_that_is_computed_can_be_changed():
    x = td.input("x", (2,))
    graph = td.Graph([x], [x * x.sum().named("total")])
    assert td.compile(graph, hooks={"total": set_to_three})([1, 5]).tolist() == [3, 15]


@pytest.mark.parametrize("name", ["two", "shape"])
def test_a_value_that_is_compiled_in_cannot(name):
    with pytest.raises(td.Error, match="make it an input"):
        run(**{name: set_to_three})
