"""Small networks of the kinds that timm, torchvision and transformers lack, for the wide benchmark."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Module: Any = nn.Module
Tensor = Any


class FirstTensor(Module):  # type: ignore[misc]
    """Gives the first tensor of whatever a module returns."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        result = self.inner(x)
        while not isinstance(result, torch.Tensor):
            result = next(iter(result.values())) if isinstance(result, dict) else result[0]
        return result


class Residual(nn.Sequential):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def conv_bn(inputs: int, outputs: int, size: int = 3, stride: int = 1, rank: int = 2, activation: Any = nn.ReLU) -> Any:
    conv, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm"))
    return nn.Sequential(conv(inputs, outputs, size, stride, size // 2, bias=False), norm(outputs), activation())


def conv_silu(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> Any:
    return conv_bn(inputs, outputs, size, stride, activation=nn.SiLU)


class CrossStage(Module):  # type: ignore[misc]
    """Splits its channels, refines one half, and concatenates all that it has made."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = conv_silu(inputs, outputs, 1), conv_silu(3 * half, outputs, 1)
        self.refine = Residual(conv_silu(half, half), conv_silu(half, half))

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.first(x).chunk(2, 1)
        return self.last(torch.cat([a, b, self.refine(b)], 1))


class Yolo(Module):  # type: ignore[misc]
    """A backbone, a pyramid of pools, a top-down neck, and a head for each of three scales."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv_silu(3, 16, 3, 2)
        widths = pairwise([16, 32, 64, 128, 256])
        self.stages = nn.ModuleList(nn.Sequential(conv_silu(a, b, 3, 2), CrossStage(b, b)) for a, b in widths)
        self.pooled = conv_silu(1024, 256, 1)
        self.neck = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.heads = nn.ModuleList(nn.Sequential(conv_silu(n, 64), nn.Conv2d(64, 84, 1)) for n in (256, 128, 64))

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        pools = [maps.pop()]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        scales = [self.pooled(torch.cat(pools, 1))]
        for block in self.neck:
            scales.append(block(torch.cat([functional.interpolate(scales[-1], scale_factor=2), maps.pop()], 1)))
        return torch.cat([head(y).flatten(2) for head, y in zip(self.heads, scales, strict=True)], 2).sigmoid()


class UNet(Module):  # type: ignore[misc]
    def __init__(self, rank: int, inputs: int, width: int, levels: int = 3) -> None:
        super().__init__()

        def twice(a: int, b: int) -> Any:
            return nn.Sequential(conv_bn(a, b, rank=rank), conv_bn(b, b, rank=rank))

        widths = [width << level for level in range(levels)]
        self.pool = getattr(nn, f"MaxPool{rank}d")(2)
        self.down = nn.ModuleList(twice(a, b) for a, b in pairwise([inputs, *widths]))
        self.up = nn.ModuleList(getattr(nn, f"ConvTranspose{rank}d")(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(twice(2 * n, n) for n in widths[-2::-1])
        self.head = getattr(nn, f"Conv{rank}d")(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(self.pool(skips[-1]) if skips else x))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def same_conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, mode: str = "zeros") -> Any:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode=mode)


def super_resolution() -> Any:
    blocks = [Residual(same_conv(48, 48), nn.PReLU(48), same_conv(48, 48)) for _ in range(4)]
    return nn.Sequential(same_conv(3, 48), Residual(*blocks), same_conv(48, 192), nn.PixelShuffle(2), same_conv(48, 3))


def style_transfer() -> Any:
    def layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> Any:
        conv = same_conv(inputs, outputs, size, stride, "reflect")
        return nn.Sequential(conv, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    blocks = [Residual(layer(128, 128), layer(128, 128)) for _ in range(3)]
    up = [nn.Upsample(scale_factor=2), layer(128, 64), nn.Upsample(scale_factor=2), layer(64, 32)]
    down = [layer(3, 32, 9), layer(32, 64, 3, 2), layer(64, 128, 3, 2)]
    return nn.Sequential(*down, *blocks, *up, same_conv(32, 3, 9, 1, "reflect"))


def normed_conv(inputs: int, outputs: int) -> Any:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), same_conv(inputs, outputs))


def normed_block(width: int) -> Any:
    return Residual(normed_conv(width, width), normed_conv(width, width))


class PixelAttention(Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.GroupNorm(32, width)
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.project(self.norm(x).flatten(2).transpose(1, 2))
        q, k, v = tokens.reshape(*tokens.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.out(attended).transpose(1, 2).reshape(x.shape)


class DiffusionUNet(Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(same_conv(4, 128), normed_block(128), PixelAttention(128, 4))
        inner = [normed_block(256), PixelAttention(256, 4), normed_block(256)]
        self.middle = nn.Sequential(same_conv(128, 256, 3, 2), *inner, nn.Upsample(scale_factor=2))
        self.up = nn.Sequential(normed_conv(384, 128), normed_block(128), normed_conv(128, 4))

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        return self.up(torch.cat([self.middle(skip), skip], 1))


def vae_decoder() -> Any:
    layers = [same_conv(4, 256), normed_block(256), PixelAttention(256, 1)]
    for wide, narrow in pairwise([256, 128, 64]):
        layers += [nn.Upsample(scale_factor=2), same_conv(wide, narrow), normed_block(narrow)]
    return nn.Sequential(*layers, normed_conv(64, 3))


class Crnn(Module):  # type: ignore[misc]
    """Reads a line of text."""

    def __init__(self) -> None:
        super().__init__()
        layers = []
        for (a, b), pool in zip(pairwise([1, 32, 64, 128, 128]), [2, 2, (2, 1), (4, 1)], strict=True):
            layers += [conv_bn(a, b), nn.MaxPool2d(pool)]
        self.features = nn.Sequential(*layers)
        self.lstm, self.head = nn.LSTM(128, 96, 2, bidirectional=True), nn.Linear(192, 6000)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.features(x)[:, :, 0].permute(2, 0, 1))[0]).softmax(-1)


def dilated_convolutions() -> Any:
    def block(dilation: int) -> Any:
        return Residual(nn.Conv1d(64, 128, 3, padding=dilation, dilation=dilation), nn.GLU(1), nn.Conv1d(64, 64, 1))

    return nn.Sequential(*(block(1 << level) for level in range(8)))
