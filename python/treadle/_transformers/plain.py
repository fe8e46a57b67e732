"""Models that keep nothing between calls: encoders, classifiers and vision models."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.utils import _pytree as pytree

from treadle._compiling.options import Options
from treadle._error import Error
from treadle._model import Model
from treadle._transformers.tracing import Function, Tensors, compile_function, widened


def _fits(model: Model, tensors: Tensors) -> bool:
    sizes = (zip(info.shape, tensors[info.name].shape, strict=True) for info in model.inputs)
    return all(isinstance(own, str) or own == size for pairs in sizes for own, size in pairs)


def _example(x: torch.Tensor, axes: list[int]) -> torch.Tensor:
    """A trace would take a size of 1 for fixed."""
    for axis in axes:
        x = torch.cat([x, x], axis) if x.shape[axis] == 1 else x
    return x.contiguous()


class PlainModel:
    """It is compiled when it is called, once for each set of arguments.

    The batch and the length of a sequence may vary from the start, and any other size once it has been seen to.
    """

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options = model, options
        self._compiled: dict[str, list[tuple[Model, Any]]] = {}
        self._first_shapes: dict[str, dict[str, torch.Size]] = {}
        self._lock = threading.Lock()

    def __call__(self, arguments: dict[str, Any]) -> Any:
        wants_tuple = arguments.pop("return_dict", None) is False
        arguments.pop("use_cache", None)
        given = dict(sorted(arguments.items()))
        tensors = {name: widened(x) for name, x in given.items() if isinstance(x, torch.Tensor)}
        settings = {name: x for name, x in given.items() if name not in tensors and x is not None}
        for name, value in settings.items():
            if not isinstance(value, bool | int | float | str):
                raise Error(f'{type(self._model).__name__}: the argument "{name}" must be a tensor or a plain value')
        model, tree = self._compiled_for(tensors, settings)
        results = model.run({info.name: tensors[info.name] for info in model.inputs}).values()
        dtype = self._model.dtype
        output = pytree.tree_unflatten([x.to(dtype) if x.is_floating_point() else x for x in results], tree)
        return output.to_tuple() if wants_tuple else output

    def _compiled_for(self, tensors: Tensors, settings: dict[str, Any]) -> tuple[Model, Any]:
        form = repr(([(name, x.dtype, x.ndim) for name, x in tensors.items()], settings))
        with self._lock:
            known = self._compiled.setdefault(form, [])
            if found := next((pair for pair in known if _fits(pair[0], tensors)), None):
                return found
            first = self._first_shapes.setdefault(form, {name: x.shape for name, x in tensors.items()})
            varying = {
                name: [i for i in range(x.ndim) if i == 0 or x.ndim == 2 or x.shape[i] != first[name][i]]
                for name, x in tensors.items()
            }
            model = self._compile(form, tensors, settings, varying)
            if not _fits(model, tensors):
                # The module fixes a size that was to vary, and the cache had it for another value.
                model = self._compile(form + repr([x.shape for x in tensors.values()]), tensors, settings, {})
            known.append((model, pytree.treespec_loads(model.metadata["results"])))
            return known[-1]

    def _compile(self, form: str, tensors: Tensors, settings: dict[str, Any], varying: dict[str, list[int]]) -> Model:
        def make(model: Any) -> Function:
            metadata: dict[str, str] = {}

            def run(inputs: Tensors) -> Tensors:
                leaves, tree = pytree.tree_flatten(model(**inputs, **settings, return_dict=True))
                metadata["results"] = pytree.treespec_dumps(tree)
                return {f"output_{i}": x for i, x in enumerate(leaves)}

            for module in model.modules():
                if hasattr(getattr(module, "config", None), "use_cache"):
                    module.config.use_cache = False
            examples = {name: _example(x, varying.get(name, [])) for name, x in tensors.items()}
            dynamic = {name: dict.fromkeys(varying.get(name, []), torch.export.Dim.AUTO) for name in tensors}
            return Function(run, examples, dynamic, metadata=metadata)

        sizes = [
            [None if i in varying.get(name, []) else n for i, n in enumerate(x.shape)] for name, x in tensors.items()
        ]
        return compile_function(self._model, self._options, (form, sizes), make)
