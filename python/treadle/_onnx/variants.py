"""Compiling an ONNX model more than once, where one compile cannot serve every call."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from treadle import _runtime
from treadle._compiling.options import Options
from treadle._error import Error, Kind, as_path, quoted
from treadle._model import Model, require_mapping
from treadle._native import native
from treadle._onnx import custom_ops
from treadle._onnx.source import OnnxModel, onnx_source
from treadle._running.arrays import numpy_dtype, to_host
from treadle._signature import TensorInfo

_MOST_KEPT = 64
_LONGEST_VALUE = 64  # Of an input that a model may be compiled for.

Shapes = Mapping[str, tuple[int, ...]]


def _stamp(path: object) -> object:
    """Changes when the file does, if the source is one."""
    try:
        status = os.stat(path) if isinstance(path, str | os.PathLike) else None
    except OSError:
        return None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


class Variants:
    """The models compiled from one source. Those not used for longest are dropped."""

    def __init__(self, model: OnnxModel, options: Options, initializers: Mapping[str, object] | None = None) -> None:
        """`initializers` replace those of the model."""
        self._pins, self._resources = options.pins(), options.resources()
        self._options, has_user_code = options.for_compiler()
        self._has_state = bool(options.state)
        self._initializers = dict(initializers or {})
        self._source, self._stamp = onnx_source(model), _stamp(model)
        self._path = os.path.join(os.getcwdb(), as_path(cast(str, model))) if self._stamp else None
        self._custom = custom_ops.importers_for(self._source)
        self._has_user_code = has_user_code or bool(self._custom)
        self._models: OrderedDict[Any, Model] = OrderedDict()
        self._lock = threading.RLock()

    def first(self) -> Model:
        """The model that the caller gets."""
        try:
            return Model(*self._compile(self._import()), self._resources, self)
        except Error:
            values, shapes = self.needs()
            if (not values and not shapes) or self._has_state:
                raise
        finally:
            # The first compile's errors have the path as it was given. By the next, the process may be elsewhere.
            if self._path:
                self._source = native.OnnxSource.from_path(self._path)
        return Deferred(self, self._source.declarations(), values, shapes)

    def get(self, **choices: Any) -> Model:
        """Takes the arguments of `_import`."""
        key = repr([(name, self._key(choice)) for name, choice in sorted(choices.items())])
        with self._lock:
            if key not in self._models:
                if self._path and _stamp(os.fsdecode(self._path)) != self._stamp:
                    raise Error(
                        f"{os.fsdecode(self._path)}: the file has changed since it was compiled; compile it again"
                    )
                self._models[key] = Model(*self._compile(self._import(**choices)), self._resources)
                if len(self._models) > _MOST_KEPT:
                    self._models.popitem(last=False)
            self._models.move_to_end(key)
            return self._models[key]

    def needs(self, **choices: Any) -> tuple[list[str], list[str]]:
        """The inputs whose values, and those whose shapes, such a variant lacks."""
        values, shapes = self._source.needs(self._import(**choices))
        return values, shapes

    def without_assumption(
        self, error: Error, inputs: Mapping[str, Any], defaulted: frozenset[str]
    ) -> Iterator[tuple[Model, Mapping[str, Any]]]:
        """Variants that might not fail with `error`, the most general first, each with the inputs that it takes."""
        fed = defaulted.intersection(inputs)
        if error._kind is Kind.DIMENSION_MISMATCH:
            yield self.get(fed=fed, ignores_names=True), inputs
            if any(0 in getattr(value, "shape", ()) for value in inputs.values()):
                yield self.get(fed=fed, ignores_names=True, allows_degenerate_sizes=True), inputs
        elif error._kind is Kind.DEGENERATE_SIZE:
            yield self.get(fed=fed, ignores_names=True, allows_degenerate_sizes=True), inputs
        elif error._kind is Kind.DYNAMIC_RANK:
            arrays = {
                name: to_host(value, f'input "{name}"') for name, value in inputs.items() if hasattr(value, "__array__")
            }
            shapes = {name: array.shape for name, array in arrays.items()}
            yield self.get(fed=fed, ignores_names=True, shapes=shapes), inputs
            values = {name: a for name, a in arrays.items() if a.dtype.kind in "bi" and a.size <= _LONGEST_VALUE}
            rest = {name: value for name, value in inputs.items() if name not in values}
            yield self.get(fed=fed, ignores_names=True, shapes=shapes, values=values), rest

    @staticmethod
    def _key(choice: object) -> object:
        if isinstance(choice, Mapping):
            return [(name, np.asarray(value).tolist(), np.shape(value)) for name, value in sorted(choice.items())]
        return sorted(choice) if isinstance(choice, frozenset) else choice

    def _import(
        self,
        fed: frozenset[str] = frozenset(),
        values: Mapping[str, Any] | None = None,
        shapes: Shapes | None = None,
        ignores_names: bool = False,
        allows_degenerate_sizes: bool = False,
    ) -> native.Import:
        pins = native.Pins(self._pins.dims, dict(shapes or {}) | self._pins.shapes)
        constants = {name: value for name, value in self._initializers.items() if name not in fed} | dict(values or {})
        options = native.Import(pins, sorted(fed), constants, ignores_names, self._custom)
        options.allows_degenerate_sizes = allows_degenerate_sizes
        return options

    def _compile(self, choices: native.Import) -> tuple[_runtime.Image, list[Callable[..., object] | None]]:
        if not self._has_user_code:
            return self._source.compile(choices, self._options), []
        image, functions = self._source.import_graph(choices).compile(self._options)
        image.add_sources(native.sources_of(self._source))
        return image, functions


def declared_info(declaration: Any) -> TensorInfo:
    name, dtype, shape, is_sequence, is_optional = declaration
    kind = "_".join(["optional"] * is_optional + ["sequence"] * is_sequence) or "dense"
    sizes = tuple(f"{name}.{axis}" if size is None else size for axis, size in enumerate(shape or ()))
    return TensorInfo(name, numpy_dtype(dtype or "float32"), sizes if kind == "dense" else (), kind)


class Deferred(Model):
    """A model whose ranks or axes depend on its inputs. It is compiled when it is called, once for each case."""

    def __init__(self, variants: Variants, declared: dict[str, Any], values: list[str], shapes: list[str]) -> None:
        self._source, self._values, self._shapes = variants, values, shapes
        self._declared = {info.name: info for info in map(declared_info, declared["inputs"])}
        self._defaulted = frozenset(declared["initializers"]).intersection(self._declared)
        self._inputs = tuple(info for name, info in self._declared.items() if name not in self._defaulted)
        self._outputs = tuple(map(declared_info, declared["outputs"]))
        self._names = [info.name for info in self._inputs]
        self._output_names = [info.name for info in self._outputs]
        self._metadata: dict[str, str] = declared["custom_metadata_map"]
        self._is_plain = False

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._metadata)

    def __repr__(self) -> str:
        return f"<treadle.Model ({', '.join(self._names)}), compiled for each {self._reason()}>"

    def start(self, initial: Mapping[str, Any] | None = None) -> NoReturn:
        raise Error(f"the model is compiled for each {self._reason()}, so it has no state")

    def _remarks(self) -> list[str]:
        return [f"The model is compiled for each {self._reason()}, so the work that it skips depends on the call."]

    def _reason(self) -> str:
        return f"value of {quoted(self._values)}" if self._values else f"shape of {quoted(self._shapes)}"

    def _saveable_image(self) -> _runtime.Image:
        way_out = "make that a constant" if self._values else "pin that"
        raise Error(f"the model is compiled for each {self._reason()}, so it cannot be saved; {way_out}")

    def _value_of(self, name: str, value: object) -> NDArray[Any]:
        dtype = self._declared[name].dtype
        array = to_host(value, f'input "{name}"', dtype)
        if array.dtype != dtype:
            raise Error(f'input "{name}": expected dtype {dtype}, but got {array.dtype}')
        return array

    def _choose(self, inputs: Mapping[str, Any], **more: bool) -> tuple[Model, dict[str, Any]]:
        """The model for these inputs, and those of them that it still takes."""
        require_mapping(inputs, "the inputs")
        while True:
            if missing := [name for name in self._values + self._shapes if name in self._names and name not in inputs]:
                raise Error(f"input {quoted(missing)} is missing; the model's inputs are {quoted(self._names)}")
            values = {name: self._value_of(name, inputs[name]) for name in self._values if name in inputs}
            shapes = {name: np.shape(inputs[name]) for name in self._values + self._shapes if name in inputs}
            choices = {"fed": self._defaulted.intersection(inputs), "values": values, "shapes": shapes, **more}
            try:
                model = self._source.get(ignores_names=True, **choices)
                return model, {name: value for name, value in inputs.items() if name not in values}
            except Error:
                more_values, more_shapes = self._source.needs(ignores_names=True, **choices)
                if {*more_values} <= {*self._values} and {*more_shapes} <= {*self._shapes}:
                    raise
                self._values, self._shapes = (
                    sorted({*self._values, *more_values}),
                    sorted({*self._shapes, *more_shapes}),
                )

    def _prepare(self, inputs: Mapping[str, Any], stream: int) -> tuple[Model, list[Any]]:
        model, rest = self._choose(inputs)
        return model._prepare(rest, stream)

    def _run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None, timeout: float | None, stream: object = None
    ) -> list[Any]:
        model, rest = self._choose(inputs)
        try:
            return model._run(rest, out, timeout, stream)
        except Error as error:
            if error._kind is not Kind.DEGENERATE_SIZE:
                raise
        model, rest = self._choose(inputs, allows_degenerate_sizes=True)
        return model._run(rest, out, timeout, stream)
