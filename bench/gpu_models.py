"""ResNet-50, BERT and DETR with random weights, in plain PyTorch, for machines that can download nothing.

The small forms have the same kinds of layer. They only show that a benchmark runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Example = tuple[Any, tuple[Any, ...]]  # A module and its arguments.


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> Any:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        narrow, wide = convolution(inputs, width, 1), convolution(width, 4 * width, 1)
        self.path = nn.Sequential(narrow, nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU(), wide)
        self.skip = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Any) -> Any:
        return torch.relu(self.path(x) + self.skip(x))


def backbone(is_small: bool) -> tuple[Any, int]:
    """ResNet-50 up to its last feature map, and the channels of that."""
    first, depths = (8, [1, 1]) if is_small else (64, [3, 4, 6, 3])
    layers, channels = [convolution(3, first, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], first
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, first << stage, 2 if stage > 0 and block == 0 else 1))
            channels = 4 * first << stage
    return nn.Sequential(*layers), channels


class Attention(nn.Module):  # type: ignore[misc]
    """With its residual connection and its norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Any, memory: Any) -> Any:
        projected = self.query(x), self.key(memory), self.value(memory)
        heads = [each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projected]
        return self.norm(x + self.output(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int, hidden: int, activation: Any, *, decodes: bool = False) -> None:
        super().__init__()
        self.attention, self.across = Attention(width, heads), Attention(width, heads) if decodes else None
        self.feed = nn.Sequential(nn.Linear(width, hidden), activation, nn.Linear(hidden, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Any, memory: Any = None) -> Any:
        x = self.attention(x, x)
        if self.across is not None:
            x = self.across(x, memory)
        return self.norm(x + self.feed(x))


class Bert(nn.Module):  # type: ignore[misc]
    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Parameter(torch.randn(512, width))
        layers = [Layer(width, width // 64, 4 * width, nn.GELU()) for _ in range(depth)]
        self.layers = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, ids: Any) -> Any:
        return self.layers(self.words(ids) + self.places[: ids.shape[1]])


class Detr(nn.Module):  # type: ignore[misc]
    """Its positions are learned, and added once."""

    def __init__(self, is_small: bool) -> None:
        super().__init__()
        (self.backbone, channels), (width, depth) = backbone(is_small), (32, 1) if is_small else (256, 6)
        self.project, self.classes = nn.Conv2d(channels, width, 1), nn.Linear(width, 92)
        self.places, self.queries = nn.Parameter(torch.randn(1024, width)), nn.Parameter(torch.randn(1, 100, width))
        self.encoder = nn.Sequential(*(Layer(width, 8, 8 * width, nn.ReLU()) for _ in range(depth)))
        self.decoder = nn.ModuleList(Layer(width, 8, 8 * width, nn.ReLU(), decodes=True) for _ in range(depth))

    def forward(self, image: Any) -> Any:
        features = self.project(self.backbone(image)).flatten(2).transpose(1, 2)
        memory, x = self.encoder(features + self.places[: features.shape[1]]), self.queries
        for layer in self.decoder:
            x = layer(x, memory)
        return self.classes(x)


def resnet50(is_small: bool) -> Example:
    features, channels = backbone(is_small)
    module = nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    return module.eval(), (torch.randn(1, 3, 32, 32) if is_small else torch.randn(1, 3, 224, 224),)


def bert(is_small: bool) -> Example:
    module = Bert(1000, 64, 1) if is_small else Bert(30522, 768, 12)
    return module.eval(), (torch.randint(1000, (1, 16 if is_small else 128)),)


def detr(is_small: bool) -> Example:
    return Detr(is_small).eval(), (torch.randn(1, 3, 32, 48) if is_small else torch.randn(1, 3, 800, 1066),)


MODELS: dict[str, Callable[[bool], Example]] = {"resnet50": resnet50, "bert": bert, "detr": detr}
