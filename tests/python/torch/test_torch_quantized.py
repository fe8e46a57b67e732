"""Models that torchao or PT2E has quantized."""

import pytest
import torch
from torch import nn
from torch_support import by_backend, counting_compiles, traced

from support import norm_error, saved_size, uses

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def configuration(name):
    from torchao import quantization as q
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return {
        "int8": q.Int8WeightOnlyConfig(),
        "int8 in groups": q.Int8WeightOnlyConfig(granularity=q.PerGroup(32)),
        "int4": q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32), q.MappingType.ASYMMETRIC),
        "int2": q.IntxWeightOnlyConfig(torch.int2, q.PerGroup(64)),
        "packed int4": PrototypeInt4WeightOnlyConfig(32),
        "float8": q.Float8WeightOnlyConfig(),
        "dynamic int8": q.Int8DynamicActivationInt8WeightConfig(),
    }[name]


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("int8", 8),
        ("int8 in groups", 9.3),
        ("int4", 5.3),
        ("int2", 2.7),
        ("packed int4", 6),
        ("float8", 32),
        ("dynamic int8", 9),
    ],
)
@torch.no_grad()
def test_what_torchao_quantizes(name, bits, tmp_path):
    from torchao.quantization import quantize_

    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(1024, 1040)).eval(), torch.randn(5, 1024)
    quantize_(module, configuration(name))
    model = traced(module, x)
    assert norm_error(model(x), module(x)) < 1e-5
    assert saved_size(model, tmp_path / "a.tdl") < 1.03 * 1024 * 1040 * bits / 8 + 60_000
    with counting_compiles():
        assert norm_error(by_backend(module)(x), module(x)) < 1e-5


@pytest.mark.parametrize("is_dynamic", [False, True])
@torch.no_grad()
def test_what_pt2e_quantizes(is_dynamic):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 40)
    x = torch.randn(5, 3, 8, 8)
    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic))
    observed = prepare_pt2e(torch.export.export(nn.Sequential(*layers).eval(), (x,)).module(), quantizer)
    observed(x)
    module = convert_pt2e(observed)
    model = traced(module, x)
    # A sum that lies near a tie may round to the next code.
    assert norm_error(model(x), module(x)) < 2e-3
    assert uses("int8_conv", model, {model.inputs[0].name: x})
    assert uses("int8_matmul", model, {model.inputs[0].name: x})


def test_the_other_quantized_ops():
    import torch.ao.quantization.fx._decomposed

    ops = torch.ops.quantized_decomposed

    def function(x, scales, zeros, codes):
        own = ops.quantize_per_channel(x, scales[:, 0], zeros[:, 0], 0, -127, 127, torch.int8)
        weights = ops.dequantize_per_channel_group(own, scales, zeros, -128, 127, torch.int8, 16, torch.float32)
        return weights, torch._weight_int8pack_mm(x, codes, scales[:, 1].contiguous())

    torch.manual_seed(0)
    example = (
        torch.randn(8, 32),
        torch.rand(8, 2) / 20,
        torch.randint(-9, 9, (8, 2)),
        torch.randint(-99, 99, (8, 32)).char(),
    )
    torch.testing.assert_close(traced(function, *example)(*example), function(*example))


def test_ops_that_a_library_adds_after_the_first_compile():
    x = torch.randn(5)
    traced(torch.relu, x)

    library = torch.library.Library("late", "DEF")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x * 2, "CompositeImplicitAutograd")
    torch.testing.assert_close(traced(lambda x: torch.ops.late.double(x), x)(x), x * 2)

    triple = torch.library.custom_op("late::triple", lambda x: x * 3, mutates_args=(), schema="(Tensor x) -> Tensor")
    triple.register_fake(torch.empty_like)
    torch._decomp.register_decomposition(torch.ops.late.triple.default)(lambda x: x * 3)
    torch.testing.assert_close(traced(lambda x: triple(x), x)(x), x * 3)
