"""Whole models: trained ones against ONNX Runtime, and each family from both of PyTorch's exporters."""

import models
import numpy as np
import pytest
import torch
import torchvision
import transformers
import treadle as td

from support import assert_close, normal, session_of, tokens


def test_resnet50(local_target):
    model, session = td.compile(models.resnet50(), target=local_target), session_of(models.resnet50())
    for batch in (1, 3):
        x = normal(batch, 3, 224, 224)
        assert_close(model(x), session.run(None, {"pixel_values": x})[0], 1e-4)
    with torch.no_grad():
        assert_close(model(x), models.resnet50_module()(torch.from_numpy(x)).logits.numpy(), 1e-4)


def test_one_compile_of_minilm_serves_every_size(local_target):
    model, session = td.compile(models.minilm(), target=local_target), session_of(models.minilm())
    sizes = [(1, 1), (8, 1), (1, 2), (2, 7), (3, 63), (4, 65), (5, 16), (6, 33), (7, 100), (1, 128), (1, 511), (8, 512)]
    for size in sizes:
        feeds = tokens(*size)
        assert_close(model(**feeds), session.run(None, feeds)[0], 1e-4)


def test_minilm_still_runs_after_bad_input():
    model = td.compile(models.minilm())
    good = tokens(2, 9)
    expected = model(**good)
    for change, message in [
        (
            {"input_ids": good["input_ids"] + 30522},
            r'\(Gather\): index \d+ in "input_ids" is out of range .* size is 30522',
        ),
        ({"input_ids": good["input_ids"].astype("i4")}, 'input "input_ids": expected dtype int64, but got int32'),
        ({"input_ids": good["input_ids"][0]}, r"expected shape \(batch_size, sequence_length\), but got \(9\)"),
        (
            {"attention_mask": np.ones((2, 5), "i8")},
            'dimension "sequence_length" is 5 here, but 9 in input "input_ids"',
        ),
        ({"ids": good["input_ids"]}, 'no input "ids"; its inputs are "input_ids", "attention_mask", "token_type_ids"'),
        (tokens(1, 513), r"cannot broadcast \(1, 513, 384\) with \(1, 512, 384\)"),
    ]:
        with pytest.raises(td.Error, match=message):
            model.run(good | change)
        assert np.array_equal(model(**good), expected)


SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80}


def check_export(module, calls, axes, dynamo, folder):
    """Exports with the first call's inputs, and holds every call to PyTorch."""
    module.eval()
    calls = [{name: torch.from_numpy(array) for name, array in call.items()} for call in calls]
    model = td.compile(models.export(module, calls[0], folder / "model.onnx", axes, dynamo=dynamo))
    for call in calls:
        with torch.no_grad():
            expected = module(**call)
        expected = expected if isinstance(expected, torch.Tensor) else expected[0]
        assert expected.abs().max() > 1e-3
        assert_close(model(**call).numpy(), expected.numpy(), 1e-4)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
class TestFamilies:
    @pytest.fixture(autouse=True)
    def _seed(self):
        torch.manual_seed(0)

    @pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "albert", "mpnet"])
    @pytest.mark.sample(0.3)
    def test_text(self, family, dynamo, tmp_path):
        module = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, vocab_size=200, **SMALL))
        calls = [tokens(*size, vocabulary=200) for size in [(2, 16), (1, 1), (3, 37)]]
        calls = [{name: call[name] for name in ("input_ids", "attention_mask")} for call in calls]
        check_export(module, calls, {0: "batch", 1: "sequence"}, dynamo, tmp_path)

    @pytest.mark.parametrize("family", ["resnet18", "mobilenet_v2"])
    @pytest.mark.sample(0.3)
    def test_convolutional(self, family, dynamo, tmp_path):
        module = torchvision.models.get_model(family)
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        module(torch.randn(8, 3, 96, 96))  # Gives the batch norms real statistics.
        calls = [{"x": normal(*shape)} for shape in [(2, 3, 96, 96), (1, 3, 75, 130)]]
        check_export(module, calls, {0: "batch", 2: "height", 3: "width"}, dynamo, tmp_path)

    def test_vit(self, dynamo, tmp_path):
        module = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=64, **SMALL))
        calls = [{"pixel_values": normal(batch, 3, 64, 64)} for batch in (2, 1, 5)]
        check_export(module, calls, {0: "batch"}, dynamo, tmp_path)

    def test_torchvision_vit(self, dynamo, tmp_path):
        module = torchvision.models.VisionTransformer(64, 16, 2, 4, 48, 80)
        torch.nn.init.normal_(module.heads.head.weight)
        check_export(module, [{"x": normal(batch, 3, 64, 64)} for batch in (2, 1, 5)], {0: "batch"}, dynamo, tmp_path)
