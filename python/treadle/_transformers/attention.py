"""Attention as one op, which is far quicker to trace than transformers' own function.

That function takes shortcuts for one query, and showing that they change nothing would take more traces. And PyTorch
finds the shape of an attention by tracing all its steps.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from treadle._graphs.tensor import Tensor
from treadle._ops import movement
from treadle._torch.table import CONVERTERS


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    """Its result has the tokens before the heads."""
    result = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return result.transpose(1, 2).contiguous()


def _convert(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    result = CONVERTERS["aten.scaled_dot_product_attention"](query, key, value, mask, 0.0, False, scale, True)
    moved: Tensor = movement.transpose(result, (0, 2, 1, 3))
    return moved


_OP = torch.library.custom_op("treadle::attention", _attention, mutates_args=())
_OP.register_fake(lambda q, _, v, *__: q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]))
CONVERTERS["treadle.attention"] = _convert


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_plain = query.ndim == 4 and not options.get("dropout") and options.get("softcap") is None
    if (is_causal and attention_mask is None) or not is_plain or not torch.compiler.is_exporting():
        return sdpa_attention.sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if (bias := options.get("position_bias")) is not None:
        attention_mask = sdpa_attention.create_position_bias_mask(bias, attention_mask, False, query, key)
    return _OP(query, key, value, attention_mask, options.get("scaling")), None


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """A function that the user has put in the place of transformers' stays."""
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention.sdpa_attention_forward:
        yield
        return
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
