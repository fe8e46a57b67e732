"""A compiled model. Pickles name this module."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any, NoReturn, Protocol

from treadle import _runtime
from treadle._error import Error, as_integer, as_path, quoted
from treadle._profile import KernelProfile, Profile
from treadle._running import callbacks
from treadle._running.arrays import EXTRA_DTYPES, from_output, numpy_dtype, to_destination, to_input
from treadle._running.containers import Container, find_containers
from treadle._running.devices import allocator_for, is_torch, stream_for
from treadle._running.sparse_inputs import SparseInput, describe, find_sparse
from treadle._signature import TensorInfo

_ANONYMOUS, _REGISTERED, _NATIVE = range(3)  # The kinds of external.


@dataclass(frozen=True)
class Resources:
    """What each call of a model may use. None is all that the process may."""

    threads: int | None = None
    memory_limit: int | None = None

    def __post_init__(self) -> None:
        for name in ("threads", "memory_limit"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, as_integer(value, name))


class CallStructure(Protocol):
    """Converts between the nested arguments and results of a PyTorch module, and a model's flat ones."""

    def inputs(self, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]: ...

    def results(self, outputs: list[Any]) -> object: ...


class Recompiler(Protocol):
    """Compiles a model's source again, for a call that breaks an assumption."""

    def get(self, *, fed: frozenset[str]) -> Model: ...

    def without_assumption(
        self, error: Error, inputs: Mapping[str, object], defaulted: frozenset[str]
    ) -> Iterator[tuple[Model, Mapping[str, object]]]: ...


_cancellation: ContextVar[_runtime.Cancellation | None] = ContextVar("cancellation", default=None)


@contextlib.contextmanager
def cancelled_by(cancellation: _runtime.Cancellation) -> Iterator[None]:
    """Inside, this thread's calls of `Model._run` end with an error once any thread sets `cancellation.is_set`."""
    token = _cancellation.set(cancellation)
    try:
        yield
    finally:
        _cancellation.reset(token)


def require_mapping(value: object, what: str) -> None:
    if not isinstance(value, Mapping):
        raise Error(f"{what} must be a dict from names to arrays, not {type(value).__name__}")


def _wholes(
    arrays: tuple[TensorInfo, ...], composites: Mapping[str, SparseInput | Container]
) -> tuple[TensorInfo, ...]:
    """With each sparse tensor or container in place of its parts."""
    wholes = {part.name: whole.info for whole in composites.values() for part in whole.parts}
    return tuple(wholes.get(a.name, a) for a in arrays if a.name not in wholes or a.name.endswith(".data"))


def bare(results: list[Any]) -> Any:
    """One result by itself, or else a tuple."""
    return results[0] if len(results) == 1 else tuple(results)


class Model:
    """Native code and its weights, from `compile` or `load`. Threads may share it, and it pickles."""

    __module__ = "treadle"
    _structure: CallStructure | None = None  # Of the arguments and results of a PyTorch module.

    def __init__(
        self,
        image: _runtime.Image,
        functions: list[Callable[..., object] | None],
        resources: Resources,
        variants: Recompiler | None = None,
    ) -> None:
        """Private. `functions` has the Python object, if any, behind each of the image's externals."""
        self._image = image
        self._resources = resources
        self._anonymous = [name for kind, name, _ in image.externals if kind == _ANONYMOUS]
        if self._anonymous and not functions:
            raise Error(f"the model calls {quoted(self._anonymous)}, which only the process that compiled it had")
        self._callbacks = [
            None if kind == _NATIVE else callbacks.callback(name, function, hooked)
            for (kind, name, hooked), function in zip_longest(image.externals, functions)
        ]
        self._native = _runtime.Model(image, resources.threads, resources.memory_limit, self._callbacks)
        arrays = describe(image.inputs)
        self._input_places = {info.name: (info.dtype, f'input "{info.name}"') for info in arrays}
        self._sparse = find_sparse(image.inputs)
        self._composites = self._sparse | find_containers(arrays)
        self._inputs = _wholes(arrays, self._composites)
        self._names = [info.name for info in self._inputs]
        self._output_arrays = describe(image.outputs)
        self._containers = find_containers(self._output_arrays)
        self._outputs = _wholes(self._output_arrays, self._containers)
        self._output_names = [info.name for info in self._outputs]
        # Such a model's call with plain NumPy arrays needs nothing from Python.
        self._is_plain = not (self._containers or len(self._composites) > len(self._sparse)) and all(
            info.dtype.name not in EXTRA_DTYPES for info in arrays + self._outputs
        )
        self._defaulted = frozenset(image.defaulted_inputs)
        self._variants = variants
        self._has_gpu = "+" in image.target

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What a call needs, in order. An input with a default value is not listed, but may be fed by name."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The name, dtype and shape of each result, in order."""
        return self._outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The source model's own metadata."""
        return self._image.metadata

    def _remarks(self) -> list[str]:
        return self._image.remarks

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        """Runs the model, and returns its outputs by name, in its order.

        Results are PyTorch tensors if an input is one, else NumPy arrays, and alias nothing. `out` holds the caller's
        own arrays for some outputs; they are filled and returned. `timeout` is in seconds.
        Results stay on a GPU if an input is there. `stream` is a CUDA stream or an OpenCL queue for the call's work.
        """
        if (
            self._is_plain
            and out is None
            and timeout is None
            and stream is None
            and type(inputs) is dict
            and inputs.keys() == self._input_places.keys()
        ):
            try:
                result = self._native.call(tuple(map(inputs.__getitem__, self._input_places)))
            except Error as error:
                return dict(zip(self._output_names, self._run_again(error, inputs, None, None), strict=True))
            if result is not None:
                return dict(zip(self._output_names, result if type(result) is tuple else [result], strict=True))
        results = self._run(inputs, out, timeout, stream)
        return {info.name: result for info, result in zip(self._outputs, results, strict=True)}

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Takes inputs in order or by name. Returns one output bare, and several as a tuple."""
        if self._structure:
            return self._structure.results(self._run(self._structure.inputs(args, kwargs), None, None))
        if self._is_plain and not kwargs:
            try:
                result = self._call_with_sparse(args) if self._sparse else self._native.call(args)
            except Error as error:
                return bare(self._run_again(error, dict(zip(self._names, args, strict=False)), None, None))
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
        return bare(self._run(inputs, None, None))

    def start(self, initial: Mapping[str, Any] | None = None) -> State:
        """A new state, through which a model that has one is called. Many may share the model, on any threads.

        `initial` has the first values of some of its tensors, by their inputs' names. The others start as zeros, empty
        if they grow, or as a PyTorch module's buffers were.
        """
        require_mapping({} if initial is None else initial, "initial")
        native = _runtime.State(self._native)
        for name, value in (initial or {}).items():
            dtype = numpy_dtype(self._image.state_dtypes.get(name, "float32"))
            native.set(str(name), to_input(value, dtype, f'state "{name}"'))
        return State(self, native)

    def profile(self, inputs: Mapping[str, Any], *, runs: int = 10) -> Profile:
        """Each kernel that runs for these inputs, in order, with its median time over `runs` calls."""
        if as_integer(runs, "runs") < 1:
            raise Error(f"runs must be at least 1, not {runs}")
        model, arrays = self._prepare(inputs, 0)
        calls = [model._native.profile(arrays) for _ in range(runs)]
        medians = (sorted(rows, key=lambda row: row[2])[runs // 2] for rows in zip(*calls, strict=True))
        return Profile(KernelProfile(*row) for row in medians)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .tdl file for `load`. If that fails, what was at `path` is untouched.

        It refuses to replace the model's source, or any other file that is neither a compiled model nor named *.tdl.
        """
        self._saveable_image().save(as_path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        data = self._saveable_image().to_bytes()
        return _unpickle, (data, self._resources.threads, self._resources.memory_limit), {"_structure": self._structure}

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
            for name, sparse in self._composites.items():
                if all(part.name in missing for part in sparse.parts):
                    missing = [name]
            raise Error(f"input {quoted(missing)} is missing; the model's inputs are {quoted(self._names)}")
        fed = self._defaulted.intersection(inputs)
        if self._variants is None:
            raise Error(
                f"input {quoted(sorted(fed))} was compiled in with its default value; "
                "only a model compiled straight from ONNX in this process can be fed it"
            )
        return self._variants.get(fed=fed)

    def _prepare(self, inputs: Mapping[str, Any], stream: int) -> tuple[Model, list[Any]]:
        """The model that takes these inputs, and the arrays for it."""
        require_mapping(inputs, "the inputs")
        for name, whole in self._composites.items():
            if name in inputs or whole.info.format.startswith("optional"):
                inputs = {key: value for key, value in inputs.items() if key != name} | whole.split(inputs.get(name))
        model = self._variant_for(inputs)
        return model, [
            to_input(inputs[name], dtype, place, stream) for name, (dtype, place) in model._input_places.items()
        ]

    def _destinations(self, out: Mapping[str, Any], stream: int) -> list[Any]:
        require_mapping(out, "out")
        if unknown := [name for name in out if name not in self._output_names]:
            raise Error(f"the model has no output {quoted(unknown)}; its outputs are {quoted(self._output_names)}")
        if containers := out.keys() & self._containers.keys():
            raise Error(f"output {quoted(containers)} is a sequence or an optional, so out cannot hold it")
        return [
            to_destination(out[info.name], info.dtype, f'output "{info.name}"', stream) if info.name in out else None
            for info in self._output_arrays
        ]

    def _run(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None, timeout: float | None, stream: object = None
    ) -> list[Any]:
        if timeout is not None:
            if not isinstance(timeout, numbers.Real) or not float(timeout) >= 0:
                raise Error(f"timeout must be a number of seconds, not {timeout!r}")
            timeout = float(timeout)
        require_mapping(inputs, "the inputs")
        # Without a GPU there is no stream to find, and the runtime refuses one that is given.
        queue = stream_for(stream, inputs.values()) if self._has_gpu or stream is not None else 0
        model, arrays = self._prepare(inputs, queue)
        allocator = allocator_for(inputs.values(), queue, [a.dtype for a in self._output_arrays]) if queue else None
        try:
            destinations = [] if out is None else self._destinations(out, queue)
            results = model._native.run(arrays, destinations, timeout, queue, _cancellation.get(), allocator)
        except Error as error:
            return self._run_again(error, inputs, out, timeout, stream)
        as_torch = any(map(is_torch, inputs.values()))
        filled = allocator.finish() if allocator else {}
        if out is not None:
            filled |= {number: out[info.name] for number, info in enumerate(self._output_arrays) if info.name in out}
        parts = (
            filled[number] if number in filled else from_output(result, info.dtype, as_torch, queue)
            for number, (info, result) in enumerate(zip(self._output_arrays, results, strict=True))
        )
        return [
            next(parts) if info.format == "dense" else self._containers[info.name].join(*islice(parts, 3))
            for info in self._outputs
        ]

    def _run_again(
        self,
        error: Error,
        inputs: Mapping[str, Any],
        out: Mapping[str, Any] | None,
        timeout: float | None,
        stream: object = None,
    ) -> list[Any]:
        """By a variant that does without the assumption which `error` is about. If that fails too, `error` stands."""
        with contextlib.suppress(Error):
            for model, own in (
                self._variants.without_assumption(error, inputs, self._defaulted) if self._variants else ()
            ):
                with contextlib.suppress(Error):
                    return model._run(own, out, timeout, stream)
        raise error


class State:
    """What a model keeps from call to call, such as a cache of keys. It serves one thread at a time.

    A call that fails, or is cancelled, leaves it as it was.
    """

    __module__ = "treadle"

    def __init__(self, model: Model, native: _runtime.State) -> None:
        """Private."""
        self._model, self._native = model, native
        # It is called as its model is, but never by another variant.
        self._caller = object.__new__(Model)
        vars(self._caller).update(vars(model), _native=native, _variants=None)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> dict[str, Any]:
        """As `Model.run`. The state is neither passed nor returned."""
        return self._caller.run(inputs, out=out, timeout=timeout, stream=stream)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """As a call of a `Model`."""
        return self._caller(*args, **kwargs)

    @property
    def length(self) -> int:
        """How many rows it has grown to, such as tokens. It is 0 if nothing in it grows."""
        return self._native.length

    def truncate(self, length: int) -> None:
        """Drops the rows from `length` on. It refuses if calls write over a part of the state, as an LSTM's do."""
        self._native.truncate(as_integer(length, "length"))

    def fork(self) -> State:
        """A copy that goes on by itself."""
        return State(self._model, self._native.fork(self._model._native))

    def reset(self) -> None:
        """Makes it as `Model.start()` gives it."""
        self._native.reset()

    def __copy__(self) -> State:
        return self.fork()

    def __deepcopy__(self, memo: object) -> State:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise Error("a state cannot be pickled; pickle its model, and start a state where that is loaded")

    def __repr__(self) -> str:
        return f"<treadle.State of length {self.length}>"


def _unpickle(data: bytes, threads: int | None, memory_limit: int | None) -> Model:
    """Pickles name this function, so it keeps its name and arguments."""
    return Model(_runtime.Image.from_bytes(data), [], Resources(threads, memory_limit))


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    memory_limit: int | None = None,
    check_weights: bool = True,
    mmap: bool = False,
) -> Model:
    """Loads a model that `Model.save` or `treadle compile` wrote. It holds native code: load only files you trust.

    `threads` and `memory_limit` are as for `compile`. Without `check_weights`, damaged weights go unnoticed. With
    `mmap`, processes share the file's pages instead of copying them, so it may be replaced by renaming, but not
    written to.
    """
    return Model(
        _runtime.Image.load(as_path(path), bool(check_weights), bool(mmap)), [], Resources(threads, memory_limit)
    )
