"""The trained models that the benchmark and the tests use, as ONNX files and as PyTorch modules."""

import importlib
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cases import GPT2_CACHE, photograph
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parent.parent
EXPORTS = ROOT / "build" / "models"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_CACHE = [f"{kind}{layer}" for layer in range(30) for kind in ("key", "value")]
SCORE_THRESHOLD = 0.012  # With it, the random Faster R-CNN keeps its most, 100 boxes.


def first_result(module: Any, names: list[str]) -> Any:
    """A module that takes the arguments with these names by position, and gives one tensor."""
    import torch

    def forward(self: Any, *args: Any) -> Any:
        result = self.inner(**dict(zip(names, args, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]

    wrapper = type("FirstResult", (torch.nn.Module,), {"forward": forward})()
    wrapper.inner = module
    return wrapper.eval()


def export(module: Any, inputs: dict[str, Any], path: Path, axes: dict[int, str], *, dynamo: bool = False) -> Path:
    """Exports a module's first result, with `axes` of every input dynamic. It is called with `inputs` by name."""
    import torch

    options: dict[str, Any] = {"opset_version": 17, "dynamic_axes": dict.fromkeys(inputs, axes)}
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes for _ in inputs),), "verbose": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            first_result(module, list(inputs)),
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
    return image_model("resnet50", resnet50_module)


def minilm_module() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()


def minilm(file: str = "model") -> Path:
    """Takes input_ids, attention_mask and token_type_ids, each (batch_size, sequence_length)."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))


def bert_module() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("google-bert/bert-base-uncased").eval()


def export_text_model(module: Any, path: Path) -> None:
    import torch

    inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    inputs["attention_mask"][0, -1] = 0  # With no padding, the trace would drop the mask.
    export(module, inputs, path, {0: "batch", 1: "sequence"})


def bert() -> Path:
    """Takes input_ids and attention_mask, each (batch, sequence)."""
    return exported("bert", lambda path: export_text_model(bert_module(), path))


def pruned_bert() -> Path:
    """The same, with the smallest 90% of each linear layer's weights set to zero."""
    import torch

    def write(path: Path) -> None:
        module = bert_module()
        for layer in module.modules():
            if isinstance(layer, torch.nn.Linear):
                sizes = layer.weight.data.abs()
                layer.weight.data[sizes <= sizes.flatten().kthvalue(sizes.numel() * 9 // 10).values] = 0
        export_text_model(module, path)

    return exported("pruned_bert", write)


def image_model(name: str, make: Callable[[], Any]) -> Path:
    """Takes pixel_values, (batch, 3, 224, 224)."""
    import torch

    return exported(
        name, lambda path: export(make(), {"pixel_values": torch.zeros(2, 3, 224, 224)}, path, {0: "batch"})
    )


def calibrate(module: Any, backbone: Any, images: Any) -> Any:
    """Gives the batch norms of a module with random weights the statistics of a batch."""
    import torch

    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        backbone(images)
    return module.eval()


def mobilenet_module() -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    module = transformers.MobileNetV2ForImageClassification(
        transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
    )
    return calibrate(module, module, torch.randn(4, 3, 224, 224))


def mobilenet() -> Path:
    return image_model("mobilenet", mobilenet_module)


def vit_module() -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()


def vit() -> Path:
    return image_model("vit", vit_module)


def example(name: str) -> Any:
    sys.path.append(str(ROOT / "examples"))
    return importlib.import_module(name)


def detr_module() -> Any:
    return example("detr").load_module()


def detr() -> Path:
    return Path(example("detr").export())


def whisper_module() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("openai/whisper-tiny").encoder.eval()


def whisper() -> Path:
    """The encoder. Takes input_features, (batch, 80, 3000)."""
    import torch

    return exported(
        "whisper",
        lambda path: export(whisper_module(), {"input_features": torch.zeros(2, 80, 3000)}, path, {0: "batch"}),
    )


def whisper_decoder_module() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("openai/whisper-tiny", use_cache=False).decoder.eval()


def whisper_decoder() -> Path:
    """Takes input_ids and attention_mask, each (batch, 16), and encoder_hidden_states, (batch, 1500, 384)."""
    import torch

    inputs = {name: torch.ones(2, 16, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
    inputs["encoder_hidden_states"] = torch.zeros(2, 1500, 384)
    return exported("whisper_decoder", lambda path: export(whisper_decoder_module(), inputs, path, {0: "batch"}))


def piper() -> Path:
    """A voice, with its settings beside it."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{name}.json")
    return Path(hf_hub_download("rhasspy/piper-voices", name))


def generation_step(repository: str, names: list[str]) -> Any:
    """One step of a language model: it gives the logits, and the cache with the new tokens in it.

    `names` are those of each layer's key and value.
    """
    import torch
    import transformers

    def forward(self: Any, input_ids: Any, *cache: Any, **named: Any) -> Any:
        tensors = cache or [named[name] for name in names]
        past = transformers.DynamicCache()
        for layer in range(len(names) // 2):
            past.update(tensors[2 * layer], tensors[2 * layer + 1], layer)
        logits = self.inner(input_ids, past_key_values=past).logits
        return logits, *(tensor for layer in past.layers for tensor in (layer.keys, layer.values))

    step = type("Step", (torch.nn.Module,), {"forward": forward})()
    step.inner = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    return step.eval()


def export_step(module: Any, path: Path, names: list[str], heads: int, token_axes: dict[int, str]) -> None:
    import torch

    torch.onnx.export(
        module,
        (torch.ones(2, len(token_axes), dtype=torch.int64), *(torch.zeros(2, heads, 5, 64) for _ in names)),
        path,
        input_names=["input_ids", *names],
        output_names=["logits", *(f"new_{name}" for name in names)],
        dynamic_axes={"input_ids": token_axes} | {name: {0: "batch", 2: "past"} for name in names},
        opset_version=18,  # ONNX Runtime's 4-bit quantizer raises the number, and converts no reduction.
        dynamo=False,
    )


def gpt2_module() -> Any:
    return generation_step("openai-community/gpt2", GPT2_CACHE)


def gpt2() -> Path:
    """Takes input_ids, (batch, 1), and for each layer a key and a value, (batch, 12, past, 64)."""
    return exported("gpt2", lambda path: export_step(gpt2_module(), path, GPT2_CACHE, 12, {0: "batch"}))


def smollm() -> Path:
    """Takes input_ids, (batch, tokens), and for each layer a key and a value, (batch, 3, past, 64)."""
    return exported(
        "smollm",
        lambda path: export_step(
            generation_step(SMOLLM, SMOLLM_CACHE), path, SMOLLM_CACHE, 3, {0: "batch", 1: "tokens"}
        ),
    )


def kokoro(file: str = "model") -> Path:
    """Takes input_ids, (1, tokens), style, (1, 256), and speed, (1,)."""
    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}.onnx"))


def faster_rcnn_module(threshold: float = SCORE_THRESHOLD) -> Any:
    """Faster R-CNN with MobileNetV3, at 320 pixels. Its weights are random, and its batch norms calibrated."""
    import torch
    import torchvision

    torch.manual_seed(0)
    module = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, box_score_thresh=threshold
    )
    image = module.transform.normalize(torch.tensor(photograph()))
    return calibrate(
        module,
        module.backbone,
        torch.stack([image[:, :320, :320], image[:, -320:, -320:], image[:, 40:360, 140:460].mT]),
    )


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
