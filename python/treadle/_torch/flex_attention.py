"""`flex_attention`, as plain products and a softmax, in which the graph passes find attention and its mask."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import GraphModule

from treadle._graphs.expr import Expr
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Tensor
from treadle._ops import elementwise, indexing, layers, reduction
from treadle._torch.control_flow import branch
from treadle._torch.table import as_tensor, converts, current_conversion, current_node, element_of, widened


def _for_every_score(function: GraphModule, takes_score: bool, scores: Tensor, captured: list[Any], nodes: Any) -> Any:
    """`function` takes one score or none, its batch, head, query and key, and then what it has captured."""
    query, key = (node.meta["val"] for node in current_node.get().args[:2])
    examples = torch.fx.map_arg(nodes, lambda node: node.meta["val"])
    with query.fake_mode:
        example = query.new_empty((*query.shape[:3], key.shape[2]), dtype=getattr(torch, scores.dtype))

    def on_all(scores: torch.Tensor, *captured: Any) -> Any:
        def on_one(score: torch.Tensor, *position: torch.Tensor) -> Any:
            return torch.utils._pytree.tree_leaves(function(*[score][:takes_score], *position, *captured))[0]

        mapped = on_one
        for axis in reversed(range(scores.ndim)):
            mapped = torch.vmap(mapped, (0, *(0 if other == axis else None for other in range(scores.ndim))))
        return mapped(scores, *map(torch.arange, scores.shape))

    return current_conversion.get().run_traced(on_all, [example, *examples], [scores, *captured])[0]


@converts("higher_order.flex_attention")
def _flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_function: GraphModule,
    block_mask: list[Any],
    scale: float | Expr,
    _: object,
    score_captures: list[Any],
    mask_captures: list[Any],
) -> list[Tensor]:
    """As in eager mode, the block mask counts only through its function. The log-sum and the maximum are in base 2."""
    node = current_node.get()
    with open_step("flex_attention", node.name):
        k, v = (indexing.repeat(widened(x), q.shape[1] // x.shape[1], 1) for x in (k, v))

    def logits_and_mask() -> tuple[Tensor, Tensor]:
        """Each reader has its own, because attention is fused only if nothing else reads its logits."""
        with open_step("flex_attention", node.name):
            scores = widened(q) @ k.transpose(0, 1, 3, 2) * widened(scale)
        mask = _for_every_score(block_mask[-1], False, scores, mask_captures, node.args[8])
        scores = _for_every_score(score_function, True, scores, score_captures, node.args[7])
        return elementwise.where(mask, widened(scores), -math.inf), mask

    def peaks_of(logits: Tensor) -> Any:
        return reduction.max(logits, -1, keepdims=True, init=-math.inf)

    logits, mask = logits_and_mask()
    with open_step("flex_attention", node.name):
        result = elementwise.where(reduction.any(mask, -1, keepdims=True), layers.softmax(logits) @ v, 0)
    # A query that sees no key gives zeros. If the score function hid its keys, only a NaN tells of that.
    (result,) = branch(
        element_of(reduction.any(result != result)),
        lambda: [elementwise.where(peaks_of(logits_and_mask()[0]) == -math.inf, 0, result)],
        lambda: [result],
    )
    logits = logits_and_mask()[0]
    peaks = peaks_of(logits)
    sums = reduction.sum(elementwise.exp(logits - elementwise.where(abs(peaks) == math.inf, 0, peaks)), -1)
    peaks = peaks[..., 0]
    log_sums = elementwise.log(sums) + elementwise.where(abs(peaks) == math.inf, 0, peaks)
    return [as_tensor(result, q.dtype), log_sums / math.log(2), peaks / math.log(2)]
