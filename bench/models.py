"""The trained models that the benchmark and the tests use, as ONNX files and as PyTorch modules."""

import os
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

EXPORTS = Path(__file__).resolve().parent.parent / "build" / "models"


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


def resnet50_module() -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()


def resnet50() -> Path:
    """Takes pixel_values, (batch, 3, 224, 224)."""
    path = EXPORTS / "resnet50.onnx"
    if not path.exists():
        import torch

        EXPORTS.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        export(resnet50_module(), {"pixel_values": torch.zeros(2, 3, 224, 224)}, draft, {0: "batch"}).rename(path)
    return path


def minilm_module() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()


def minilm() -> Path:
    """Takes input_ids, attention_mask and token_type_ids, each (batch_size, sequence_length)."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
