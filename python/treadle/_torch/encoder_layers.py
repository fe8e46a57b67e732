"""The fused kernels behind the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

They differ from those modules' plain paths in two ways, which these decompositions keep. A mask hides a key wherever it
is not zero, and is never added to the scores. A query for which all keys are hidden gets NaN.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules import transformer

aten = torch.ops.aten

_PADDING_MASK = 1  # Of the values of `mask_type`, that for a mask of (batch, keys).


def _hidden_keys(mask: torch.Tensor, mask_type: int | None) -> torch.Tensor:
    """As a mask that broadcasts to (batch, heads, queries, keys)."""
    hidden = mask if mask.dtype == torch.bool else mask != 0
    return hidden[:, None, None, :] if hidden.ndim == 2 and mask_type == _PADDING_MASK else hidden


def _multi_head_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    width: int,
    heads: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    )
    hidden = None if mask is None else _hidden_keys(mask, mask_type)
    if need_weights:
        scores = (q / math.sqrt(width // heads)) @ k.transpose(2, 3)
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1)
        attended, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        attended = functional.scaled_dot_product_attention(q, k, v, None if hidden is None else ~hidden)
        attended = attended if hidden is None else attended.masked_fill(hidden.all(-1, keepdim=True), math.nan)
        weights = query.new_empty(0)
    return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(
    x: torch.Tensor,
    width: int,
    heads: int,
    qkv_weight: torch.Tensor,
    qkv_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: torch.Tensor,
    norm_bias_1: torch.Tensor,
    norm_weight_2: torch.Tensor,
    norm_bias_2: torch.Tensor,
    up_weight: torch.Tensor,
    up_bias: torch.Tensor,
    down_weight: torch.Tensor,
    down_bias: torch.Tensor,
    mask: torch.Tensor | None = None,
    mask_type: int | None = None,
) -> torch.Tensor:
    def attend(x: torch.Tensor) -> torch.Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x.contiguous()


def _is_causal(mask: torch.Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    return is_causal is True


def keep_masks_from_breaking_the_graph() -> None:
    """An encoder or decoder reads its mask, to see if it is causal. TorchDynamo would then leave all of it eager.

    The answer is only a hint, and the mask itself gives the same result, so a trace takes what the caller said.
    """
    torch.compiler.substitute_in_graph(transformer._detect_is_causal_mask)(_is_causal)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
