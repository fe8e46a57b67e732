"""The families of the wide benchmark, with random weights. Each is exported once, into build/models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import models
import numpy as np
import timm
import torch
import torchvision
import transformers
import wide_networks
from cases import Feeds

Route = Literal["torchscript", "dynamo", "from_torch"]
IMAGE = {2: "height", 3: "width"}


@dataclass(frozen=True)
class Family:
    """A module of one input. Whatever the route, the peers get an ONNX file."""

    build: Callable[[], Any]
    shape: tuple[int, ...] = (1, 3, 224, 224)
    route: Route = "torchscript"
    symbols: dict[int, str] = field(default_factory=dict)  # The axes whose sizes Treadle is not told.
    takes_tokens: bool = False

    def feeds(self) -> Feeds:
        rng = np.random.default_rng(0)
        return {"x": rng.integers(5, 1000, self.shape) if self.takes_tokens else rng.standard_normal(self.shape, "f4")}

    def dims(self) -> dict[str, int]:
        return {name: self.shape[axis] for axis, name in self.symbols.items()}

    def module(self) -> Any:
        torch.manual_seed(0)
        module = wide_networks.FirstTensor(self.build())
        with torch.no_grad():
            # Libraries start some weights at zero, and an engine could skip those.
            for weight in module.parameters():
                if weight.min() == weight.max():
                    weight += torch.randn_like(weight) * 0.02
            # Statistics of the real activations keep those from vanishing on their way through the layers.
            module.eval()
            norms = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
            for layer in norms:
                layer.train().momentum = None
            if norms:
                module(torch.randn(2, *self.shape[1:]))
        return module.eval()


def onnx_file(name: str) -> Path:
    family = FAMILIES[name]
    inputs = {"x": torch.from_numpy(family.feeds()["x"])}

    def write(path: Path) -> None:
        models.export(family.module(), inputs, path, family.symbols, dynamo=family.route == "dynamo")

    return models.exported(f"wide-{name}", write)


def _timm(name: str, side: int = 224, **options: Any) -> Family:
    return Family(partial(timm.create_model, name), (1, 3, side, side), **options)


def _torchvision(name: str, shape: tuple[int, ...] = (1, 3, 224, 224), **options: Any) -> Family:
    no_backbone = {"weights_backbone": None} if hasattr(torchvision.models.segmentation, name) else {}
    return Family(partial(torchvision.models.get_model, name, **no_backbone), shape, **options)


def _transformers(
    kind: str, head: str, shape: tuple[int, ...], config: dict[str, Any] | None = None, **options: Any
) -> Family:
    def build() -> Any:
        return getattr(transformers, kind + head)(getattr(transformers, f"{kind}Config")(**config or {}))

    return Family(build, shape, **options)


def _text(kind: str, head: str, config: dict[str, Any], tokens: int = 128, **options: Any) -> Family:
    return _transformers(kind, head, (1, tokens), config | {"vocab_size": 1000}, takes_tokens=True, **options)


SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 1024}
DECODER = SMALL | {"use_cache": False}

FAMILIES = {
    # Convolutional classifiers.
    "resnet18": _torchvision("resnet18", symbols=IMAGE),
    "resnext50": _torchvision("resnext50_32x4d"),
    "regnety": _timm("regnety_008"),
    "densenet": _torchvision("densenet121"),
    "inception": _timm("inception_v3", 299),
    "squeezenet": _torchvision("squeezenet1_1", route="from_torch"),
    "shufflenet": _torchvision("shufflenet_v2_x1_0"),
    "mobilenet_v3": _torchvision("mobilenet_v3_large", route="dynamo"),
    "mobilenet_v4": _timm("mobilenetv4_conv_small"),
    "mnasnet": _torchvision("mnasnet1_0"),
    "efficientnet": _torchvision("efficientnet_b0"),
    "efficientnet_v2": _timm("tf_efficientnetv2_b0"),
    "ghostnet": _timm("ghostnet_100"),
    "convnext": _torchvision("convnext_tiny"),
    "convnext_v2": _timm("convnextv2_atto"),
    "res2net": _timm("res2net50_26w_4s"),
    "repvgg": _timm("repvgg_a0"),
    "dla": _timm("dla34"),
    "xception": _timm("legacy_xception", 299),
    "resnet_gn": _timm("resnet50_gn"),
    # Hybrids and transformers.
    "poolformer": _timm("poolformer_s12"),
    "mobilevit": _timm("mobilevit_xs", 256),
    "efficientformer": _timm("efficientformer_l1"),
    "edgenext": _timm("edgenext_xx_small", 256),
    "levit": _timm("levit_128s"),
    "pvt": _timm("pvt_v2_b0"),
    "swin": _timm("swin_tiny_patch4_window7_224"),
    "deit": _timm("deit_tiny_patch16_224", route="from_torch"),
    "mixer": _timm("mixer_s32_224"),
    # Detection, segmentation and depth.
    "yolo": Family(wide_networks.Yolo, (1, 3, 416, 416)),
    "yolos": _transformers("Yolos", "ForObjectDetection", (1, 3, 256, 256), SMALL | {"image_size": [256, 256]}),
    "lraspp": _torchvision("lraspp_mobilenet_v3_large", (1, 3, 384, 384)),
    "deeplab": _torchvision("deeplabv3_mobilenet_v3_large", (1, 3, 384, 384)),
    "segformer": _transformers("Segformer", "ForSemanticSegmentation", (1, 3, 384, 384)),
    "glpn": _transformers("GLPN", "ForDepthEstimation", (1, 3, 256, 256)),
    "unet": Family(partial(wide_networks.UNet, 2, 3, 16), (1, 3, 256, 256), symbols=IMAGE),
    # Images out.
    "super_resolution": Family(wide_networks.super_resolution, (1, 3, 96, 96), symbols=IMAGE),
    "style_transfer": Family(wide_networks.style_transfer, (1, 3, 192, 192)),
    "diffusion_unet": Family(wide_networks.DiffusionUNet, (1, 4, 32, 32), route="dynamo"),
    "vae_decoder": Family(wide_networks.vae_decoder, (1, 4, 24, 24)),
    # Volumes and video.
    "unet_3d": Family(partial(wide_networks.UNet, 3, 1, 16), (1, 1, 48, 48, 48)),
    "r2plus1d": _torchvision("r2plus1d_18", (1, 3, 4, 64, 64)),
    # Text lines, speech and other sequences.
    "crnn": Family(wide_networks.Crnn, (1, 1, 32, 256), symbols={3: "width"}),
    "hifigan": _transformers("SpeechT5HifiGan", "", (1, 32, 80), {"upsample_initial_channel": 128}),
    "wav2vec2": _transformers("Wav2Vec2", "Model", (1, 32000), SMALL | {"conv_dim": [256] * 7}),
    "tcn": Family(wide_networks.dilated_convolutions, (1, 64, 2000), symbols={2: "length"}),
    "lstm": Family(partial(torch.nn.LSTM, 128, 256, 2, batch_first=True), (1, 100, 128), symbols={1: "length"}),
    "gru": Family(partial(torch.nn.GRU, 64, 128, batch_first=True, bidirectional=True), (8, 100, 64)),
    "mamba": _text(
        "Mamba", "Model", {"hidden_size": 256, "num_hidden_layers": 2, "use_cache": False}, 32, route="dynamo"
    ),
    "electra": _text("Electra", "Model", SMALL, symbols={1: "sequence"}),
    "t5": _text("T5", "EncoderModel", {"num_layers": 3}),
    "llama": _text("Llama", "Model", DECODER | {"num_key_value_heads": 2}, route="dynamo"),
}
