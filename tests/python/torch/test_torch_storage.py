"""Views, strides, storage and devices: what the back end and `td.from_torch` do beyond computing values."""

import ctypes

import numpy as np
import pytest
import torch
import treadle as td
from torch.export import Dim
from torch_support import by_backend, check, counting_compiles, placement, traced


@pytest.fixture(autouse=True)
def compiles():
    torch.manual_seed(0)
    with counting_compiles() as calls, torch.no_grad():
        yield calls


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y + 1], ids=["returned", "read"])
def test_a_view_across_a_graph_break(finish):
    def function(x):
        y = x.sigmoid()
        v = y[:, :2]
        if y.max() > 0:
            v *= 640
        return finish(y)

    check(by_backend(function)(torch.zeros(2, 4)), finish(torch.tensor([[320, 320, 0.5, 0.5]] * 2)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_lie_in_memory_as_in_eager_mode(dynamic, compiles):
    def function(x):
        y, z = x + 1, x.T * 2
        spaced = torch.empty_strided((2, 3), (8, 2)).fill_(1)
        views = y[1:, ::2], y.T, y.view(torch.int32), *y.split(2, 1), y.diagonal(), z.detach(), x[1], x.T
        return y, y, z, x + 1, x.clone(), x.sum(0).expand(3, -1), spaced, *views

    fast = by_backend(function, dynamic=dynamic)
    for rows in (5, 6) if dynamic else (5,):
        x = torch.randn(rows, 4)
        check(fast(x), function(x))
        assert placement([x, *fast(x)]) == placement([x, *function(x)])
    assert len(compiles) == 1


def test_a_result_can_be_resized_and_is_new_in_each_call():
    fast = by_backend(lambda x: (x * 2, torch.tensor([1.0, 2.0])))
    for _ in range(2):
        doubled, constant = fast(torch.ones(2))
        assert (doubled.resize_(100)[:2].tolist(), constant.tolist()) == ([2, 2], [1, 2])
        constant.add_(1).resize_(100)


def test_a_view_of_a_result_whose_size_depends_on_data():
    def function(x):
        y = x[x[:, 0] > 0] * 2
        return y, y[:, 1:], y.shape[0]

    x = torch.randn(9, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results = by_backend(function, fullgraph=True)(x)
    check(results, function(x))
    assert placement(results[:2]) == placement(function(x)[:2])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((2, 2), (2, 1), 3) + 0,
        lambda x: x.as_strided((3,), (3,), x.storage_offset() + 1) * 2,
        lambda x: x.as_strided((2,), (1,)),
    ],
)
def test_as_strided_reads_the_storage_of_each_call(function):
    fast, storage = by_backend(function), torch.arange(20.0)
    for start in (2, 0, 5):
        check(fast(storage[start : start + 6]), function(storage[start : start + 6]))


def test_as_strided_in_a_trace():
    def function(x):
        return (x * 2)[1:, 1:].as_strided((x.shape[0], 2), (x.stride(0), 2), 1), x.as_strided((2,), (1,), 3)

    model = traced(function, torch.randn(3, 4), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    x = torch.randn(6, 5)
    check(model(x), function(x))
    for other in (x[1:], x.T):
        with pytest.raises(td.Error, match="must lie in memory as its example did"):
            model(other)


def test_arguments_that_share_storage_in_some_calls_only():
    def function(a, b):
        a.add_(1)
        return b * 2

    fast = by_backend(function)
    for first, second in [(0, None), (0, 1), (2, 1)]:
        outcomes = []
        for each in (fast, function):
            storage = torch.arange(6.0)
            b = torch.ones(3) if second is None else storage[second : second + 3]
            outcomes.append((each(storage[first : first + 3], b), storage))
        check(*outcomes)


@pytest.mark.parametrize(
    "share",
    [np.from_dlpack, lambda weight: np.ctypeslib.as_array((ctypes.c_float * 16).from_address(weight.data_ptr()))],
    ids=["dlpack", "pointer"],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_write_that_pytorch_cannot_see(share, rows):
    module, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(rows, 4)
    view, fast = share(module.weight), by_backend(module)
    for _ in range(2):
        check(fast(x), module(x))
        view += 1


def test_a_move_to_another_device():
    def function(x):
        return (x.to("meta") + 1).T, torch.ones(2, device="meta"), x + 1

    x = torch.ones(2, 3)
    for results in (by_backend(function)(x), traced(function, x)(x)):
        assert [(y.device, y.shape) for y in results] == [(y.device, y.shape) for y in function(x)]
        check(results[2], x + 1)
    with pytest.raises(td.Error, match="meta"):
        traced(lambda x: x.to("meta").cpu(), x)
    with pytest.raises(td.Error, match="meta"):
        traced(torch.nn.Linear(3, 3, device="meta"), x.to("meta"))


@pytest.mark.parametrize("freed", ["weight", "bias", "input"])
def test_a_freed_storage_is_an_error(freed):
    module, x = torch.nn.Linear(512, 512), torch.randn(2, 512)
    fast = by_backend(module)
    fast(x)
    (x if freed == "input" else getattr(module, freed)).untyped_storage().resize_(0)
    with pytest.raises(td.Error, match="storage"):
        fast(x)
    with pytest.raises(td.Error, match="storage"):
        td.from_torch(module, (x,))
    torch.compiler.reset()
    with pytest.raises(td.Error, match="storage"):
        fast(x)


def test_bad_input_raises_what_eager_mode_does():
    fast = by_backend(torch.nn.Embedding(3, 2))
    with pytest.raises(IndexError):
        fast(torch.tensor([3]))
    assert fast(torch.tensor([2])).shape == (1, 2)
