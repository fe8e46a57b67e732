"""A compiled model is a copy of the original, of a subclass whose `forward` runs Treadle's code."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import transformers

from treadle._compiling.options import Options
from treadle._error import Error, quoted
from treadle._transformers.decoder import Decoder
from treadle._transformers.plain import PlainModel
from treadle._transformers.tracing import copy_of

_OPTIONS = ("target", "precision", "weights", "padding", "threads", "memory_limit", "passes")


class _OneThread:
    """PyTorch's workers spin after each op on the logits, on the cores that the next step needs.

    Its setting is partly shared among threads, so all that are inside restore what the first one found.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._usual = threading.Lock(), 0, 1

    def __enter__(self) -> None:
        with self._lock:
            own = torch.get_num_threads()
            self._usual = self._usual if self._inside else own
            self._inside += 1
            torch.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            torch.set_num_threads(self._usual)


_ONE_THREAD = _OneThread()


class _Generation(transformers.GenerationMixin):  # type: ignore[misc]
    """It comes just before that class, so that a model's own `generate`, such as Whisper's, goes through it too."""

    def _prepare_cache_for_generation(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        generation_config.cache_implementation = None
        return super()._prepare_cache_for_generation(generation_config, *args, **kwargs)

    @functools.wraps(transformers.GenerationMixin.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _ONE_THREAD:
            output = super().generate(*args, **kwargs)
        # Such a model's `generate` would take its cache apart.
        if type(self).generate is not _Generation.generate and isinstance(output, dict):
            return type(output)(**{name: value for name, value in output.items() if name != "cache"})
        return output


def _replace_forward(model: Any, run: Callable[[Any, dict[str, Any]], Any], *bases: type, **members: Any) -> None:
    original = type(model)
    names = list(inspect.signature(original.forward).parameters)[1:]

    # transformers reads the signature, and the name of the class.
    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run(self, dict(zip(names, args, strict=False)) | kwargs)

    members |= {"forward": forward, "__module__": original.__module__}
    model.__class__ = type(original.__name__, (original, *bases), members)


def _compile_plain(copy: Any, original: Any, options: Options) -> None:
    plain = PlainModel(original, options)
    _replace_forward(copy, lambda _, arguments: plain(arguments))


def compile(model: Any, **options: Any) -> Any:
    """A copy of a transformers model that runs as native code, and goes wherever the original does.

    The options are `td.compile`'s. A decoder is compiled now, and any other model when it is first called. The
    original is left as it was, and shares its weights with the copy.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise Error(f"expected a model of transformers, but got {type(model).__name__}; see td.from_torch for others")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise Error(f"a model of transformers takes the options {quoted(_OPTIONS)}, but not {quoted(unknown)}")
    if model.device.type != "cpu":
        raise Error(f"{type(model).__name__}: its weights must be on the CPU, but they are on {model.device}")
    chosen, original, fast = Options(**options), copy_of(model), copy_of(model)
    chosen.for_compiler()
    if not isinstance(model, transformers.GenerationMixin):
        _compile_plain(fast, original, chosen)
        return fast
    if model.config.is_encoder_decoder:
        _compile_plain(fast.get_encoder(), original.get_encoder(), chosen)
    decoder = Decoder(original, chosen)
    _replace_forward(fast, decoder, _Generation, step=property(lambda _: decoder.step))
    return fast
