"""PyTorch's CUDA tensors and modules. Without a card, fake tensors show what is traced and compiled."""

import devices
import numpy as np
import pytest
import torch
import treadle as td
from conftest import GPU
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from treadle._compiling.options import Options
from treadle._torch.program import Job, _Program

from support import assert_close, assert_equal, compiled, normal

__test__ = GPU == "cuda"
aten = torch.ops.aten
needs_card = pytest.mark.skipif(devices.IS_EMULATED or not torch.cuda.is_available(), reason="PyTorch has no GPU")


def fake(*shapes):
    with FakeTensorMode():
        return [torch.empty(shape, device="cuda") for shape in shapes]


def test_from_torch_defaults_to_cuda_for_its_tensors():
    graph, x = td.from_torch(lambda x, y: (torch.relu(x) @ y, x.cpu()), fake((3, 4), (4, 4))), normal(3, 4)
    model = td.compile(graph)
    assert repr(model).endswith("+cuda>")
    assert_close(model.run({"x": x, "y": normal(4, 4)})["output_0"], np.maximum(x, 0) @ normal(4, 4))
    assert [leaf.device for leaf in model._structure.result_leaves] == ["cuda:0", "cpu"]
    assert not repr(td.compile(graph, target="native")).endswith("+cuda>")


# PyTorch traces these to other ops on CUDA than on the CPU, or gives them other results.
DIFFERING = {
    "batch_norm": lambda x, y: aten._native_batch_norm_legit_no_training(x, y, y, y, y * y, 0.1, 1e-5)[0],
    "rms_norm": lambda x, y: torch.nn.functional.rms_norm(x, (4,), y),
    "rms_norm of two axes": lambda x, y: torch.nn.functional.rms_norm(x + y, (3, 4), eps=0.5),
    "unique rows": lambda x, y: torch.unique(x.sign() * y, dim=0),
    "counts of unique rows": lambda x, y: torch.unique((x * y > 0).long(), dim=0, return_counts=True)[1],
}


@pytest.mark.parametrize("name", DIFFERING)
def test_ops_that_are_traced_otherwise_on_cuda(name):
    model, x, y = td.compile(td.from_torch(DIFFERING[name], fake((3, 4), (4,)))), normal(3, 4), normal(4)
    (result,) = model.run({"x": x, "y": y}).values()
    assert_close(result, DIFFERING[name](torch.tensor(x), torch.tensor(y)).numpy())


ATTENTIONS = {
    "efficient": lambda q, k, v: aten._scaled_dot_product_efficient_attention(
        q, k, v, None, False, 0.0, True, scale=0.3
    ),
    "cudnn": lambda q, k, v: aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, True, scale=0.3),
    "flash": lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.3),
}


@pytest.mark.parametrize("kind", ATTENTIONS)
def test_the_back_end_compiles_a_graph_of_cuda_tensors(kind):
    examples, arrays = fake(*[(1, 2, 9, 8)] * 3), [normal(1, 2, 9, 8) + i for i in range(3)]
    module = make_fx(lambda q, k, v: [ATTENTIONS[kind](q, k, v)[0] + 1], tracing_mode="fake")(*examples)
    program = _Program(Job(module, Options()), examples, True)
    (part,) = program._parts
    assert (program.left, part._reason) == ([], "")
    model = part._compiled._model
    assert devices.devices_used(model, *arrays) == {"cuda"}
    (layout,) = part._compiled._layouts.values()
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, arrays), is_causal=True, scale=0.3)
    assert_close(model(*arrays), (expected + 1).permute(layout.order).numpy())


@needs_card
def test_tensors_on_the_current_stream_and_on_another():
    model, x = compiled(lambda x: [x.T + 1, x[x > 0]], ("float32", ["n", 24]), target="cuda"), normal(24, 300).T
    for current in (torch.cuda.default_stream(), torch.cuda.Stream()):
        for other in (None, torch.cuda.Stream(), torch.cuda.default_stream()):
            with torch.cuda.stream(current):
                given = torch.tensor(x.T).cuda().T if other is None else torch.tensor(x).contiguous().cuda()
                moved, kept = (result.cpu().numpy() for result in model.run({"x0": given}, stream=other).values())
            assert_equal(moved, x.T + 1)
            assert_equal(kept, x[x > 0])


@needs_card
def test_record_stream_keeps_a_result_from_the_next_call():
    model, x, side = (
        compiled(lambda x: x + 1, ("float32", [1 << 20]), target="cuda"),
        torch.zeros(1 << 20).cuda(),
        torch.cuda.Stream(),
    )
    other, before = x + 5, torch.cuda.memory_allocated()
    y = model(x)
    assert torch.cuda.memory_allocated() == before + y.nbytes
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        total = y.sum()
    y.record_stream(side)
    del y
    model(other)
    side.synchronize()
    assert total.item() == 1 << 20


def network():
    torch.manual_seed(0)
    nn = torch.nn
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(64, 4, 32, batch_first=True),
    )
    return nn.Sequential(*layers).cuda().eval(), torch.randn(2, 3, 10, 10).cuda()


@needs_card
@torch.no_grad()
def test_a_module_in_a_graph_of_pytorchs():
    module, x = network()
    model, graph = td.compile(td.from_torch(module, (x,))), torch.cuda.CUDAGraph()
    torch.testing.assert_close(model(x), module(x), rtol=1e-4, atol=1e-4)
    with torch.cuda.graph(graph):
        y = model(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, module(x), rtol=1e-4, atol=1e-4)


@needs_card
@pytest.mark.filterwarnings("error:.*Treadle")
@torch.no_grad()
def test_torch_compile():
    module, x = network()
    fast = torch.compile(module, backend="treadle")
    for _ in range(2):
        torch.testing.assert_close(fast(x), module(x), rtol=1e-4, atol=1e-4)
        module[0].weight.mul_(2)
