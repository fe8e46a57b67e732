"""Layers. Images are (N, C, spatial...), as in PyTorch."""

from treadle._ops.layers import (
    avg_pool,
    batch_norm,
    conv,
    gelu,
    layer_norm,
    linear,
    log_softmax,
    max_pool,
    relu,
    softmax,
)

__all__ = [
    "avg_pool",
    "batch_norm",
    "conv",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool",
    "relu",
    "softmax",
]
