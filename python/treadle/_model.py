"""A compiled model."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from treadle import _arrays, _registry, _runtime
from treadle._error import Error, as_integer, as_path, quoted
from treadle._signature import TensorInfo, describe, find_sparse

_ANONYMOUS, _REGISTERED, _NATIVE = range(3)  # The kinds of external.


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's part in a call. How nodes group into kernels, and their names, may change between releases."""

    kernel: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int


def _require_mapping(value: object, what: str) -> None:
    if not isinstance(value, Mapping):
        raise Error(f"{what} must be a dict from names to arrays, not {type(value).__name__}")


class Model:
    """Native code and its weights, from `compile` or `load`. Threads may share it, and it pickles."""

    __module__ = "treadle"

    def __init__(
        self,
        image: _runtime.Image,
        functions: list[Any],
        threads: int | None,
        recompile: Callable[[list[str]], tuple[_runtime.Image, list[Any]]] | None = None,
    ) -> None:
        """Private. `functions` has the Python object, if any, behind each of the image's externals.

        `recompile` makes a variant that takes the named inputs in place of their default values.
        """
        self._image = image
        self._threads = None if threads is None else as_integer(threads, "threads")
        self._anonymous = [name for kind, name in image.externals if kind == _ANONYMOUS]
        if self._anonymous and not functions:
            raise Error(f"the model calls {quoted(self._anonymous)}, which only the process that compiled it had")
        self._callbacks = [
            None if kind == _NATIVE else _registry.callback(name, function)
            for (kind, name), function in zip_longest(image.externals, functions)
        ]
        self._native = _runtime.Model(image, self._threads, self._callbacks)
        arrays = describe(image.inputs)
        self._input_places = {info.name: (info.dtype, f'input "{info.name}"') for info in arrays}
        self._sparse = find_sparse(image.inputs)
        wholes = {part.name: sparse.info for sparse in self._sparse.values() for part in sparse.parts}
        self._inputs = tuple(dict.fromkeys(wholes.get(info.name, info) for info in arrays))
        self._names = [info.name for info in self._inputs]
        self._outputs = describe(image.outputs)
        self._output_names = [info.name for info in self._outputs]
        # Such a model's call with plain NumPy arrays needs nothing from Python.
        self._is_plain = all(info.dtype.name != "bfloat16" for info in arrays + self._outputs)
        self._defaulted = frozenset(image.defaulted_inputs)
        self._recompile = recompile if self._defaulted else None
        self._variants: dict[frozenset[str], Model] = {}

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What a call needs, in order. An input with a default value is not listed, but may be fed by name."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The source model's own metadata."""
        return self._image.metadata

    def run(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Runs the model, and returns its outputs by name, in its order.

        Results are PyTorch tensors if an input is one, else NumPy arrays, and alias nothing. `out` holds the caller's
        own arrays for some outputs; they are filled and returned. `timeout`, in seconds, is checked between kernels.
        """
        if (
            self._is_plain
            and out is None
            and timeout is None
            and type(inputs) is dict
            and inputs.keys() == self._input_places.keys()
        ):
            result = self._native.call(tuple(map(inputs.__getitem__, self._input_places)))
            if result is not None:
                return dict(zip(self._output_names, result if type(result) is tuple else [result], strict=True))
        results = self._run(inputs, out, timeout)
        return {info.name: result for info, result in zip(self._outputs, results, strict=True)}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes inputs in order or by name. Returns one output bare, and several as a tuple."""
        if self._is_plain and not kwargs:
            result = self._call_with_sparse(args) if self._sparse else self._native.call(args)
            if result is not None:
                return result
        if len(args) > len(self._inputs):
            count = len(self._inputs)
            raise Error(
                f"the model takes {count} input{'s' * (count != 1)} ({quoted(self._names)}), but got {len(args)}"
            )
        if len(args) == 1 and isinstance(args[0], Mapping):
            raise Error("a dict of inputs goes to model.run(inputs), or model(**inputs)")
        inputs = dict(zip(self._names, args, strict=False))
        if kwargs:
            if repeated := inputs.keys() & kwargs.keys():
                raise Error(f"input {quoted(repeated)} is given both by position and by name")
            inputs.update(kwargs)
        results = self._run(inputs, None, None)
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 10) -> list[KernelProfile]:
        """Each kernel that runs for these inputs, in order, with its median time over `runs` calls."""
        if as_integer(runs, "runs") < 1:
            raise Error(f"runs must be at least 1, not {runs}")
        model, arrays = self._prepare(inputs)
        calls = [model._native.profile(arrays) for _ in range(runs)]
        return [KernelProfile(*sorted(rows, key=lambda row: row[2])[runs // 2]) for rows in zip(*calls, strict=True)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .tdl file for `load`. If that fails, what was at `path` is untouched."""
        self._saveable_image().save(as_path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._saveable_image().to_bytes(), self._threads)

    def __repr__(self) -> str:
        def show(tensors: tuple[TensorInfo, ...]) -> str:
            return ", ".join(f"{t.name}: {t.dtype}[{', '.join(map(str, t.shape))}]" for t in tensors)

        return f"<treadle.Model ({show(self._inputs)}) -> ({show(self._outputs)}) for {self._image.target}>"

    def _call_with_sparse(self, args: tuple[Any, ...]) -> Any:
        """The short way for matrices that need no conversion."""
        if len(args) != len(self._names):
            return None
        arrays: tuple[Any, ...] = ()
        for name, value in zip(self._names, args, strict=True):
            arrays += self._sparse[name].as_they_are(value) if name in self._sparse else (value,)
        return self._native.call(arrays)

    def _saveable_image(self) -> _runtime.Image:
        if self._anonymous:
            raise Error(
                f"the model calls the Python function {quoted(dict.fromkeys(self._anonymous))}, so it cannot be saved; "
                "name that with td.register, and call it by the name"
            )
        return self._image

    def _variant_for(self, inputs: Mapping[str, Any]) -> Model:
        """The model that takes exactly these names: this one, unless they replace a default value."""
        if inputs.keys() == self._input_places.keys():
            return self
        if unknown := [name for name in inputs if name not in self._input_places and name not in self._defaulted]:
            raise Error(f"the model has no input {quoted(unknown)}; its inputs are {quoted(self._names)}")
        if missing := [name for name in self._input_places if name not in inputs]:
            for name, sparse in self._sparse.items():
                if all(part.name in missing for part in sparse.parts):
                    missing = [name]
            raise Error(f"input {quoted(missing)} is missing; the model's inputs are {quoted(self._names)}")
        fed = self._defaulted.intersection(inputs)
        if self._recompile is None:
            raise Error(
                f"input {quoted(sorted(fed))} was compiled in with its default value; "
                "only a model compiled straight from ONNX in this process can be fed it"
            )
        if fed not in self._variants:
            self._variants[fed] = Model(*self._recompile(sorted(fed)), self._threads)
        return self._variants[fed]

    def _prepare(self, inputs: Mapping[str, Any]) -> tuple[Model, list[Any]]:
        """The model that takes these inputs, and the arrays for it."""
        _require_mapping(inputs, "the inputs")
        for name, sparse in self._sparse.items():
            if name in inputs:
                inputs = {key: value for key, value in inputs.items() if key != name} | sparse.split(inputs[name])
        model = self._variant_for(inputs)
        return model, [
            _arrays.to_input(inputs[name], dtype, place) for name, (dtype, place) in model._input_places.items()
        ]

    def _destinations(self, out: Mapping[str, Any]) -> list[Any]:
        _require_mapping(out, "out")
        if unknown := [name for name in out if name not in self._output_names]:
            raise Error(f"the model has no output {quoted(unknown)}; its outputs are {quoted(self._output_names)}")
        return [
            _arrays.to_destination(out[info.name], info.dtype, f'output "{info.name}"') if info.name in out else None
            for info in self._outputs
        ]

    def _run(self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None, timeout: float | None) -> list[Any]:
        if timeout is not None:
            if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
                raise Error(f"timeout must be a number of seconds, not {timeout!r}")
            timeout = float(timeout)
        model, arrays = self._prepare(inputs)
        results = model._native.run(arrays, [] if out is None else self._destinations(out), timeout)
        as_torch = any(map(_arrays.is_torch, inputs.values()))
        return [
            out[info.name] if out is not None and result is None else _arrays.from_output(result, info.dtype, as_torch)
            for info, result in zip(self._outputs, results, strict=True)
        ]


def _unpickle(data: bytes, threads: int | None) -> Model:
    """Pickles name this function, so it keeps its name and arguments."""
    return Model(_runtime.Image.from_bytes(data), [], threads)


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Loads a model that `Model.save` or `treadle compile` wrote. It holds native code: load only files you trust."""
    return Model(_runtime.Image.load(as_path(path)), [], threads)
