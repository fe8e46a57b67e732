"""The files that ONNX Runtime's optimizer and quantizers write."""

import numpy as np
import onnxruntime
import pytest
import quantized
import torch
import treadle as td
from differential import by_onnx_runtime
from onnxruntime.quantization import QuantFormat, quantize_dynamic
from torch import nn

import onnx
from support import assert_close, model_of, node, norm_error, normal, session_of

LEVELS = onnxruntime.GraphOptimizationLevel


class Network(nn.Module):
    """With each layer that has an op of its own among ONNX Runtime's blocked ones."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU6(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Hardsigmoid(), nn.Conv2d(32, 32, 1))
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 20, 1), nn.LeakyReLU(0.3), nn.Conv2d(20, 32, 1)
        )
        self.wide = nn.Sequential(nn.Conv2d(64, 64, 3, groups=2), nn.AvgPool2d(2, 1, 1), nn.Upsample(scale_factor=2))
        self.last = nn.Sequential(nn.Upsample(scale_factor=3, mode="bilinear"), nn.Conv2d(64, 21, 1), nn.Tanh())
        self.head = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(21, 9), nn.ELU(0.7))

    def forward(self, x):
        x = self.stem(x)
        x = self.last(self.wide(torch.cat([(x + self.block(x)).relu(), x * self.gate(x).sigmoid()], 1)))
        return torch.cat([self.head(x), x.flatten(1)], 1)


class Layer(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


def exported(module, x, folder):
    return quantized.models.export(module, {"x": torch.tensor(x)}, folder / "plain.onnx", {0: "batch"})


def optimized(path, level=LEVELS.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(result := path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return result


def ops_in(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(
    ("level", "ops"),
    [(LEVELS.ORT_ENABLE_EXTENDED, {"FusedConv", "FusedGemm"}), (LEVELS.ORT_ENABLE_ALL, {"ReorderOutput", "Upsample"})],
)
def test_an_optimized_network(level, ops, tmp_path):
    torch.manual_seed(0)
    module, x = Network(), normal(2, 3, 30, 26)
    path = optimized(exported(module, x, tmp_path), level)
    assert ops <= ops_in(path)
    assert_close(td.compile(path)(x), module(torch.tensor(x)).detach().numpy())


def test_filters_that_are_blocked_for_another_cpu_are_refused(tmp_path):
    torch.manual_seed(0)
    module, x = nn.Conv2d(64, 64, 3), normal(1, 64, 8, 8)
    module.weight.data *= torch.rand(64, 1, 1, 1)
    path = optimized(exported(Layer(module), x, tmp_path))
    model, outcomes = onnx.load(path), []
    (filters,) = (tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    for block in (8, 16):
        split = module.weight.detach().numpy().reshape(64 // block, block, 64 // block, block, 3, 3)
        filters.raw_data = split.transpose(0, 2, 4, 5, 3, 1).tobytes()
        try:
            outcomes.append(norm_error(td.compile(model)(x), module(torch.tensor(x)).detach()) < 1e-5)
        except td.Error as error:
            outcomes.append("vectors of another width" in str(error) and "refused")
    assert set(outcomes) == {True, "refused"}


def test_an_optimized_quantized_network(tmp_path):
    torch.manual_seed(0)
    x, path = normal(2, 3, 30, 26), tmp_path / "int8.onnx"
    quantized.quantize_statically(exported(Network(), x, tmp_path), path, [{"x": x}], "QDQ", reduce_range=True)
    path = optimized(path)
    assert {"QLinearConv", "NhwcMaxPool"} & ops_in(path)
    # Many results are one code apart, since the two round in other places.
    assert norm_error(td.compile(path)(x), session_of(path).run(None, {"x": x})[0]) < 3e-2


def test_a_dynamically_quantized_lstm(tmp_path):
    torch.manual_seed(0)
    module, x = Layer(nn.LSTM(20, 32, 2, bidirectional=True)), normal(7, 1, 20)
    quantize_dynamic(exported(module, x, tmp_path), path := tmp_path / "int8.onnx", reduce_range=True)
    assert "DynamicQuantizeLSTM" in ops_in(path)
    assert norm_error(td.compile(path)(x), session_of(path).run(None, {"x": x})[0]) < 1e-3


@pytest.mark.parametrize("is_symmetric", [False, True])
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_a_model_in_4_bits(form, is_symmetric, tmp_path):
    ids = np.array([[3, 99, 0]])
    constants = {"table": normal(100, 96), "w": normal(96, 50)}
    source = model_of(
        [node("Gather", "table ids", "x"), node("MatMul", "x w")], {"ids": ids}, constants=constants, opset=21
    )
    onnx.save(source, tmp_path / "plain.onnx")
    options = {"is_symmetric": is_symmetric, "quant_format": QuantFormat[form]}
    options |= {"op_types_to_quantize": ("MatMul",)} if form == "QDQ" else {}
    quantized.four_bits(tmp_path / "plain.onnx", path := tmp_path / "int4.onnx", **options)
    assert_close(td.compile(path)(ids), by_onnx_runtime(onnx.load(path), {"ids": ids})[0])
