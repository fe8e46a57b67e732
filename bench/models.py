"""The trained models that the benchmark and the tests use, as ONNX files and as PyTorch modules."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

EXPORTS = Path(__file__).resolve().parent.parent / "build" / "models"
SCORE_THRESHOLD = 0.0135  # With it, the random Faster R-CNN keeps its most, 100 boxes.


def export(module: Any, inputs: dict[str, Any], path: Path, axes: dict[int, str], *, dynamo: bool = False) -> Path:
    """Exports a module's first result, with `axes` of every input dynamic. It is called with `inputs` by name."""
    import torch

    def forward(self: Any, *args: Any) -> Any:
        result = self.inner(**dict(zip(inputs, args, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]

    wrapper = type("FirstResult", (torch.nn.Module,), {"forward": forward})()
    wrapper.inner = module
    options: dict[str, Any] = {"opset_version": 17, "dynamic_axes": dict.fromkeys(inputs, axes)}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes for _ in inputs),), "verbose": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            wrapper.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["output"],
            dynamo=dynamo,
            **options,
        )
    return path


def exported(name: str, write: Callable[[Path], Any]) -> Path:
    """The path of a model that `write` makes the first time."""
    path = EXPORTS / f"{name}.onnx"
    if not path.exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            write(draft)
        draft.rename(path)
    return path


def resnet50_module() -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()


def resnet50() -> Path:
    """Takes pixel_values, (batch, 3, 224, 224)."""
    import torch

    inputs = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    return exported("resnet50", lambda path: export(resnet50_module(), inputs, path, {0: "batch"}))


def minilm_module() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()


def minilm() -> Path:
    """Takes input_ids, attention_mask and token_type_ids, each (batch_size, sequence_length)."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def pruned_bert() -> Path:
    """BERT-base, with the smallest 90% of each linear layer's weights set to zero. Takes input_ids."""
    import torch
    from transformers import AutoModel

    def write(path: Path) -> None:
        module = AutoModel.from_pretrained("google-bert/bert-base-uncased")
        for layer in module.modules():
            if isinstance(layer, torch.nn.Linear):
                sizes = layer.weight.data.abs()
                layer.weight.data[sizes <= sizes.flatten().kthvalue(sizes.numel() * 9 // 10).values] = 0
        export(module, {"input_ids": torch.ones(2, 9, dtype=torch.int64)}, path, {0: "batch", 1: "sequence"})

    return exported("pruned_bert", write)


def faster_rcnn_module(threshold: float = SCORE_THRESHOLD) -> Any:
    """Faster R-CNN with MobileNetV3, at 320 pixels. Its weights are random, and its batch norms calibrated."""
    import torch
    import torchvision

    torch.manual_seed(0)
    module = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, box_score_thresh=threshold
    )
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        module.backbone(module.transform.normalize(torch.rand(4, 3, 320, 320)))
    return module.eval()


def faster_rcnn(threshold: float = SCORE_THRESHOLD) -> Path:
    """Takes image, (3, height, width), with values from 0 to 1. Gives boxes, labels and scores."""
    import torch

    return exported(
        f"faster_rcnn_{threshold}",
        lambda path: torch.onnx.export(
            faster_rcnn_module(threshold),
            ([torch.rand(3, 300, 400)],),
            path,
            input_names=["image"],
            output_names=["boxes", "labels", "scores"],
            dynamic_axes={"image": {1: "height", 2: "width"}},
            opset_version=17,
            dynamo=False,
        ),
    )
