"""One step of a decoder as a function of tensors, in which each tensor of its cache is an input and an output."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch.export import Dim
from transformers import cache_utils as caches
from transformers.modeling_outputs import BaseModelOutput

from treadle._error import Error
from treadle._transformers.tracing import Function, Tensors

# The examples' sizes differ, so that no trace takes two of them for one.
_BATCH, _TOKENS, _PAST, _SOURCE = 2, 3, 5, 7


class _GrowingLayer(caches.DynamicLayer):  # type: ignore[misc]
    """It never tests whether it is empty. A window keeps all its keys too, since the mask hides the old ones."""

    def get_seq_length(self) -> int:
        length: int = 0 if self.keys is None else self.keys.shape[-2]
        return length


class _HybridLayer(caches.LinearAttentionAndFullAttentionLayer):  # type: ignore[misc]
    get_seq_length = _GrowingLayer.get_seq_length


_LAYERS: dict[type, type] = {
    caches.DynamicLayer: _GrowingLayer,
    caches.DynamicSlidingWindowLayer: _GrowingLayer,
    caches.LinearAttentionAndFullAttentionLayer: _HybridLayer,
    caches.LinearAttentionAndSlidingWindowAttentionLayer: _HybridLayer,
    caches.LinearAttentionLayer: caches.LinearAttentionLayer,
    caches.DummyLayer: caches.DummyLayer,
}
_RECURRENT = ("conv_states", "recurrent_states")


def _tensors_of(cache: Any, prefix: str) -> Tensors:
    tensors: Tensors = {}
    for i, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            tensors |= {f"{prefix}_{i}_keys": layer.keys, f"{prefix}_{i}_values": layer.values}
        if isinstance(layer, caches.LinearAttentionCacheLayerMixin):
            tensors[f"{prefix}_{i}_count"] = layer.cumulative_length_linear
            for part in _RECURRENT:
                tensors |= {f"{prefix}_{i}_{part}_{j}": x for j, x in getattr(layer, part).items() if x is not None}
    return tensors


def _cache_like(model: Any, prefix: str, tensors: Tensors) -> Any:
    """A cache with the layers of `model`, which is one that has been used, and with these tensors."""
    cache = copy.copy(model)
    cache.layers = []
    for i, old in enumerate(model.layers):
        if type(old) not in _LAYERS:
            raise Error(f"its cache has a {type(old).__name__}, which is not supported")
        layer = copy.copy(old)
        layer.__class__ = _LAYERS[type(old)]
        if getattr(old, "keys", None) is not None:
            layer.keys, layer.values = tensors[f"{prefix}_{i}_keys"], tensors[f"{prefix}_{i}_values"]
        if isinstance(layer, caches.LinearAttentionCacheLayerMixin):
            # These are written in place.
            layer.cumulative_length_linear = tensors[f"{prefix}_{i}_count"].clone()
            for part in _RECURRENT:
                names = {j: f"{prefix}_{i}_{part}_{j}" for j in getattr(old, part)}
                setattr(
                    layer, part, {j: tensors[name].clone() if name in tensors else None for j, name in names.items()}
                )
        cache.layers.append(layer)
    return cache


def _grows(name: str) -> bool:
    return name.endswith(("_keys", "_values"))


def default_positions(rule: str, mask: torch.Tensor, count: int) -> torch.Tensor:
    """Of the last `count` tokens, as a model numbers them if it is given none."""
    if rule == "counted":
        return torch.arange(mask.shape[1] - count, mask.shape[1]).expand(mask.shape[0], count)
    return (mask.cumsum(1) * mask - 1)[:, mask.shape[1] - count :]


class _Step:
    def __init__(self, model: Any, source_width: int | None) -> None:
        self.model, self.source_width = model, source_width
        self.parameters = inspect.signature(model.forward).parameters
        self.prefix = "" if source_width is None else "decoder_"
        self.has_positions = self.prefix + "position_ids" in self.parameters

        tokens = self.tokens(_PAST, _PAST)
        source = {} if source_width is None else self.source(_SOURCE)
        output = self.call({"input_ids": tokens["input_ids"]} | source, None)
        if not isinstance(cache := output.get("cache"), caches.Cache):
            raise Error("it returns no cache of transformers' kind")
        self.cross = cache.cross_attention_cache if source else None
        self.own = cache.self_attention_cache if source else cache
        self.past = _tensors_of(self.own, "past")
        self.has_attention = any(map(_grows, self.past))
        self.is_recurrent = not all(map(_grows, self.past))

    def tokens(self, count: int, length: int) -> Tensors:
        mask = torch.ones(_BATCH, length, dtype=torch.int64)
        ids = torch.arange(_BATCH * count).reshape(_BATCH, count) % 5 + 3
        tokens = {"input_ids": ids, "attention_mask": mask}
        return tokens | (
            {"position_ids": default_positions("counted", mask, count).clone()} if self.has_positions else {}
        )

    def source(self, count: int) -> Tensors:
        return {"source": torch.zeros(_BATCH, count, self.source_width or 0)}

    def call(self, inputs: Tensors, cache: Any, **more: Any) -> Any:
        names = [name for name in ("input_ids", "attention_mask", "position_ids") if name in inputs]
        arguments: dict[str, Any] = {self.prefix + name: inputs[name] for name in names}
        if "source" in inputs:
            arguments["encoder_outputs"] = BaseModelOutput(inputs["source"])
        if "source_mask" in inputs:
            arguments["attention_mask"] = inputs["source_mask"]
        return self.model(**arguments, **more, cache=cache, use_cache=True, return_dict=True)

    def reads_source_mask(self) -> bool:
        """Whisper, for one, takes a mask and ignores it."""
        if "attention_mask" not in self.parameters:
            return False
        inputs = {"input_ids": self.tokens(1, 1)["input_ids"], "source": self.source(_SOURCE)["source"]}
        inputs["source"][:, -1] = torch.linspace(-1, 1, inputs["source"].shape[2])
        masks = [(torch.arange(_SOURCE) < length).long().expand(_BATCH, -1) for length in (1, _SOURCE)]
        return not torch.equal(*(self.call(inputs | {"source_mask": mask}, None).logits for mask in masks))

    def rule_for_positions(self) -> str:
        """Found by trying both on a padded batch. Empty if the model has yet another."""
        inputs = self.tokens(_TOKENS, _TOKENS) | ({} if self.source_width is None else self.source(_SOURCE))
        mask = inputs["attention_mask"]
        mask[0, 0] = 0
        del inputs["position_ids"]
        expected = self.call(inputs, None).logits
        for rule in ("counted", "masked"):
            logits = self.call(inputs | {"position_ids": default_positions(rule, mask, _TOKENS)}, None).logits
            if torch.equal(logits[mask == 1], expected[mask == 1]):
                return rule
        return ""

    def cross_cache(self, inputs: Tensors) -> Any:
        """The keys of a source are added to a cache too. So each call but the first gets a source with no rows.

        The whole decoder is traced to find them, and the compiler drops the rest.
        """
        fresh = self.call({"input_ids": inputs["input_ids"], "source": inputs["source"]}, None).cache
        added = _tensors_of(fresh.cross_attention_cache, "cross")
        return _cache_like(self.cross, "cross", {name: torch.cat([inputs[name], x], 2) for name, x in added.items()})

    def run(self, given: Tensors) -> Tensors:
        inputs, mask = dict(given), given["attention_mask"]
        cache = own = _cache_like(self.own, "past", inputs)
        results: Tensors = {}
        torch._check(inputs["logits_to_keep"].shape[0] <= inputs["input_ids"].shape[1])
        if self.has_attention:
            past = next(inputs[name].shape[2] for name in self.past if _grows(name))
            torch._check(mask.shape[1] == past + inputs["input_ids"].shape[1])
        else:
            del inputs["attention_mask"]
        if self.cross is not None:
            cross = self.cross_cache(inputs)
            length = cross.get_seq_length()
            cache = caches.EncoderDecoderCache(own, caches.DynamicCache())
            cache.cross_attention_cache, cache.is_updated = cross, dict.fromkeys(range(len(cross)), True)
            if "source_mask" in inputs:
                torch._check(inputs["source_mask"].shape[1] == length)
            inputs["source"] = inputs["source"].new_zeros(mask.shape[0], length, self.source_width or 0)
            results = _tensors_of(cross, "cross")

        if "logits_to_keep" in self.parameters:
            logits = self.call(inputs, cache, logits_to_keep=inputs["logits_to_keep"]).logits
        else:
            logits = self.call(inputs, cache).logits[:, inputs["logits_to_keep"]]
        for name, x in _tensors_of(own, "past").items():
            # A padded token leaves a recurrent state as it was.
            is_token = mask[:, -1].bool().reshape(-1, *[1] * (x.ndim - 1)) if x.ndim else None
            results[name] = x if _grows(name) or is_token is None else torch.where(is_token, x, given[name])
        return {"logits": logits} | {f"next_{name}": x for name, x in results.items()}


def step_of(model: Any, source_width: int | None) -> Function:
    """`source_width` is that of an encoder's result. A recurrent layer has a loop in Python, so it takes one token."""
    step = _Step(model, source_width)
    count = 1 if step.is_recurrent else _TOKENS
    examples = step.tokens(count, _PAST + count) | {"logits_to_keep": torch.arange(min(count, 2))}
    state = step.past
    if step.cross is not None:
        examples |= step.source(_SOURCE - 3)
        state = state | _tensors_of(step.cross, "cross")
        if step.reads_source_mask():
            examples["source_mask"] = torch.ones(_BATCH, 2 * _SOURCE - 3, dtype=torch.int64)

    batch, tokens, past, cross = Dim("batch"), Dim("tokens"), Dim("past"), Dim("cross")
    lengths = {"attention_mask": Dim.AUTO, "source": Dim.AUTO, "source_mask": Dim.AUTO}
    lengths |= {"attention_mask": past + 1} if step.has_attention and step.is_recurrent else {}
    lengths |= {} if step.is_recurrent else {"input_ids": tokens, "position_ids": tokens}
    dynamic = {name: {0: batch} | ({1: lengths[name]} if name in lengths else {}) for name in examples}
    dynamic["logits_to_keep"] = {} if step.is_recurrent else {0: Dim.AUTO}
    for name, x in state.items():
        length = cross if name.startswith("cross") else past
        rows = _SOURCE if name.startswith("cross") else _PAST
        examples[name] = x.new_zeros(*x.shape[:2], rows, x.shape[3]) if _grows(name) else torch.zeros_like(x)
        dynamic[name] = {0: batch, 2: length} if _grows(name) else {0: batch} if x.ndim else {}
    metadata = {"positions": step.rule_for_positions()} if step.has_positions else {}
    source = None if step.cross is None else "source"
    return Function(step.run, examples, dynamic, source, {name: f"next_{name}" for name in state}, metadata)
