"""A model that generates: its calls, and the cache that transformers passes among them."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import cache_utils as caches
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from treadle._compiling.options import Options
from treadle._error import Error, quoted
from treadle._model import Model, State
from treadle._transformers.step import default_positions, step_of
from treadle._transformers.tracing import compile_function, widened


class StateLayer(caches.CacheLayerMixin):  # type: ignore[misc]
    """It stands for all the layers of a cache. Their tensors are in a `td.State`."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, state: State, is_recurrent: bool) -> None:
        super().__init__()
        self.state, self.length, self.batch = state, 0, 0
        self.is_croppable = not is_recurrent

    def lazy_initialization(self, *_: Any, **__: Any) -> Any:
        raise Error("this cache was filled by a compiled model, so only that model can use it")

    update = lazy_initialization

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.state.reset()
        self.length = self.batch = 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise Error(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        if tokens_to_remove < 0:
            length = max(self.length + int(tokens_to_remove), 0)
            self.state.truncate(length if self.is_croppable else -1)
            self.length = length

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        rows = torch.arange(self.batch)[indices].tolist() if self.batch else []
        if rows != list(range(self.batch)):
            self.state._native.select(rows)
            self.batch = len(rows)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch).repeat_interleave(repeats))


def _integers(x: torch.Tensor) -> NDArray[np.int64]:
    return np.ascontiguousarray(x.numpy(force=True), np.int64)


class Decoder:
    """One compile serves prompts and single tokens. A model with an encoder is compiled when that has first run."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options = model, options
        self._name = type(model).__name__
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self._lock = threading.Lock()
        self.step: Model | None = None
        if not self._has_encoder:
            self._compile(None)

    def _compile(self, source_width: int | None) -> Model:
        with self._lock:
            if self.step is None:
                step = compile_function(
                    self._model, self._options, source_width, lambda own: step_of(own, source_width)
                )
                self._names = [info.name for info in step.inputs]
                self._takes_one_token = step.inputs[0].shape[1] == 1
                self._position_rule = step.metadata.get("positions")
                self.step = step
            return self.step

    def __call__(self, owner: Any, arguments: dict[str, Any]) -> Any:
        """`owner` is the model whose `forward` this is."""
        given = {name: x for name, x in arguments.items() if x is not None}
        prefix = "decoder_" if self._has_encoder else ""
        ids, mask, positions = (
            given.pop(prefix + name, None) for name in ("input_ids", "attention_mask", "position_ids")
        )
        cache = given.pop("cache", given.pop("past_key_values", None))
        kept, labels = given.pop("logits_to_keep", 0), given.pop("labels", None)
        keeps_cache, wants_tuple = given.pop("use_cache", True), not given.pop("return_dict", True)
        source_mask = given.get("attention_mask")
        source = self._encode(owner, given) if self._has_encoder else None
        unknown = [name for name, x in given.items() if x is not False]
        if labels is not None and self._has_encoder:
            unknown.append("labels")
        if unknown:
            raise Error(f"{self._name}: a compiled model that generates does not take {quoted(unknown)}")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point() or ids.numel() == 0:
            raise Error(f'{self._name}: "{prefix}input_ids" must be a tensor of integers, with a row for each text')

        step = self.step or self._compile(None if source is None else source.shape[-1])
        cache, layer = self._adopt(cache, step)
        inputs = self._inputs(layer, ids, mask, positions, kept)
        if source is not None:
            inputs["source"] = widened(source[:, : 0 if layer.batch else None]).contiguous().numpy(force=True)
            if "source_mask" in self._names:
                inputs["source_mask"] = _integers(torch.ones(source.shape[:2]) if source_mask is None else source_mask)
                if inputs["source_mask"].shape != source.shape[:2]:
                    raise Error(f"{self._name}: its attention mask is not as long as its encoder's result")
        logits = torch.from_numpy(self._run(layer, inputs))
        layer.length, layer.batch = layer.length + ids.shape[1], ids.shape[0]

        cache = cache if keeps_cache else None
        if source is not None:
            output: Any = Seq2SeqLMOutput(logits=logits, cache=cache, encoder_last_hidden_state=source)
        else:
            loss = None if labels is None else owner.loss_function(logits, labels, vocab_size=logits.shape[-1])
            output = CausalLMOutputWithPast(loss=loss, logits=logits, cache=cache)
        return output.to_tuple() if wants_tuple else output

    def _encode(self, owner: Any, given: dict[str, Any]) -> torch.Tensor:
        """Takes the encoder's arguments out of `given`."""
        names = (owner.main_input_name, "attention_mask", "inputs_embeds")
        own = {name: given.pop(name) for name in names if name in given}
        encoded = given.pop("encoder_outputs") if "encoder_outputs" in given else owner.get_encoder()(**own)
        source: torch.Tensor = encoded[0]
        return source

    def _adopt(self, cache: Any, step: Model) -> tuple[Any, StateLayer]:
        """An empty cache of transformers' gets a state in place of its layers."""
        if cache is None:
            cache = caches.DynamicCache()
            cache = caches.EncoderDecoderCache(cache, caches.DynamicCache()) if self._has_encoder else cache
        own = getattr(cache, "self_attention_cache", cache)
        if not isinstance(own, caches.DynamicCache):
            raise Error(f"{self._name}: a compiled model takes a DynamicCache, not a {type(own).__name__}")
        layer = own.layers[0] if own.layers else None
        if isinstance(layer, StateLayer) and layer.state._model is step:
            return cache, layer
        if own.get_seq_length() > 0:
            raise Error(f"{self._name}: the cache was filled by another model; give a compiled model an empty one")
        layer = StateLayer(step.start(), self._takes_one_token)
        own.layers, own.layer_class_to_replicate, own.offloading = [layer], None, False
        return cache, layer

    def _inputs(self, layer: StateLayer, ids: Any, mask: Any, positions: Any, kept: Any) -> dict[str, NDArray[Any]]:
        batch, count = ids.shape
        shape = (batch, layer.length + count)
        flags = np.ones(shape, np.int64) if mask is None else _integers(mask)
        if flags.shape != shape:
            raise Error(
                f"{self._name}: with {layer.length} tokens in the cache and {count} new ones, the attention mask must "
                f"have the shape {shape}, not {flags.shape}"
            )
        if isinstance(kept, torch.Tensor) and kept.ndim != 1:
            raise Error(f"{self._name}: logits_to_keep must be a number or a list of positions")
        rows = np.arange(count)[-kept:] if isinstance(kept, int) else _integers(torch.arange(count)[kept])
        inputs = {"input_ids": _integers(ids), "attention_mask": flags, "logits_to_keep": rows}
        if "position_ids" in self._names:
            if positions is None and not self._position_rule:
                raise Error(f"{self._name}: it numbers its tokens in a way of its own, so pass position_ids")
            if positions is None:
                positions = default_positions(self._position_rule or "", torch.from_numpy(flags), count)
            inputs["position_ids"] = _integers(positions.expand(batch, count))
        return inputs

    def _run(self, layer: StateLayer, inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
        count = inputs["input_ids"].shape[1]
        if count == 1 or not self._takes_one_token:
            logits: NDArray[Any] = layer.state(*map(inputs.__getitem__, self._names))
            return logits
        # The steps run on a copy, so that a failure among them leaves the cache as it was.
        state, wanted = layer.state.fork(), inputs["logits_to_keep"].tolist()
        rows: dict[int, NDArray[Any]] = {}
        for i in range(count):
            own = {name: x[:, i : i + 1] for name, x in inputs.items() if name.endswith("_ids")}
            own["attention_mask"] = inputs["attention_mask"][:, : layer.length + i + 1]
            row = state.run(own | {"logits_to_keep": np.zeros(1, np.int64)})["logits"]
            if i in wanted:
                rows[i] = row
        layer.state = state
        return np.concatenate([rows[i] for i in wanted], 1)
