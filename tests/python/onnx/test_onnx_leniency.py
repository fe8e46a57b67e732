"""Models that bend the standard, and that ONNX Runtime runs all the same."""

import numpy as np
import onnxscript
import pytest
import torch
import treadle as td
from onnxscript import FLOAT
from onnxscript import opset20 as op

from support import assert_close, assert_equal, f32, i64, model_of, node, normal, session_of


def check(source, *calls):
    model, session = td.compile(source), session_of(source)
    for feeds in calls:
        for actual, expected in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
            assert_close(actual, expected)


def test_a_counted_loop_obeys_its_break():
    @onnxscript.script()
    def doubling(x: FLOAT[1]) -> FLOAT[1]:
        for _ in range(8):
            x = x + x
            is_large = op.ReduceSum(x, keepdims=0) > 20.0
            if is_large:
                break
        return x

    assert td.compile(doubling.to_model_proto())(f32([1])) == 32


def test_resize_with_tensorflows_grid():
    resize = node("Resize", "x roi scales", mode="nearest", coordinate_transformation_mode="tf_half_pixel_for_nn")
    constants = {"roi": f32([]), "scales": f32([1, 1, 1.7, 0.6])}
    check(model_of([resize], {"x": (1, 2, "h", 9)}, constants=constants, opset=11), {"x": normal(1, 2, 5, 9)})


@pytest.mark.parametrize("dim", [0, 1])
def test_repeat_interleave_from_torchscript(dim, tmp_path):
    class Repeat(torch.nn.Module):
        def forward(self, x, counts):
            return x.repeat_interleave(counts, dim)

    def inputs(size):
        return torch.tensor(normal(*[(size, 2), (2, size)][dim])), torch.arange(size) % 3 + 1

    axes = {"x": {dim: "n"}, "counts": {0: "n"}}
    torch.onnx.export(Repeat(), inputs(3), tmp_path / "m.onnx", input_names=[*axes], dynamic_axes=axes, dynamo=False)
    model = td.compile(tmp_path / "m.onnx")
    for size in (3, 5):
        assert torch.equal(model(*inputs(size)), Repeat()(*inputs(size)))


def test_a_blank_auto_pad():
    conv = node("Conv", "x w", auto_pad="", pads=[1, 1])
    check(model_of([conv], {"x": (1, 2, 5)}, constants={"w": normal(3, 2, 3)}), {"x": normal(1, 2, 5)})


@pytest.mark.parametrize("name", ["ReduceSum", "ReduceMean", "ReduceMax"])
def test_repeated_axes(name):
    check(model_of([node(name, "x axes")], {"x": ("n", 3)}, constants={"axes": i64([1, -1, 1])}), {"x": normal(2, 3)})


@pytest.mark.parametrize("name", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("size", [2, "n"])
def test_a_window_that_is_larger_than_its_input(name, size):
    pool = node(name, "x", kernel_shape=[3, 3], strides=[2, 2])
    check(model_of([pool], {"x": (1, 2, size, size)}), {"x": normal(1, 2, 2, 2)})


@pytest.mark.parametrize("shape", [(0, 5), ("m", "k")])
def test_concatenating_an_empty_tensor_of_another_shape(shape):
    source = model_of([node("Concat", "past x", axis=0)], {"past": shape, "x": ("n", 3)})
    assert_equal(td.compile(source)(normal(0, 5), normal(2, 3)), normal(2, 3))


def test_a_computed_zero_in_a_reshape_copies_the_dimension():
    nodes = [node("Shape", "like", "shape"), node("Reshape", "x shape")]
    source = model_of(nodes, {"x": ("n", 6), "like": ("a", "b", "c")})
    calls = [{"x": normal(2, 6), "like": np.ones(like, "f4")} for like in [(3, 2, 2), (0, 3, 2)]]
    check(source, *calls)
