"""The options of an `InferenceSession`: Treadle's, or ONNX Runtime's own."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle._error import Error, as_integer, quoted
from treadle._onnx import ort_probe
from treadle._running.arrays import to_host, to_input

# The configuration entries that change results, each with the value at which it does not. The others tune ONNX
# Runtime's speed, or allow it less precision.
_REFUSED_ENTRIES = {
    "session.set_denormal_as_zero": "0",
    "session.gqa_value_layout": "BNSH",
    "session.load_model_format": "ONNX",
    "session.model_external_initializers_file_folder_path": "",
}


def _copy_of(value: Any, name: str) -> NDArray[np.generic]:
    array = value.numpy() if ort_probe.is_onnx_runtimes(value) else to_host(value, f'initializer "{name}"')
    return np.array(array)


class SessionOptions:
    """ONNX Runtime's settings for a session. Of the attributes, only `intra_op_num_threads` has an effect."""

    __module__ = "treadle"
    intra_op_num_threads = 0  # A thread for each core.

    def __init__(self) -> None:
        self._initializers: dict[str, NDArray[np.generic]] = {}
        self._required: list[str] = []  # The initializers that the model must have.
        self._sizes_by_name: dict[str, int] = {}
        self._sizes_by_denotation: dict[str, int] = {}
        self._entries: dict[str, str] = {}

    def add_initializer(self, name: str, value: ArrayLike) -> None:
        """Replaces the model's initializer of this name, if it has one, by a copy of an array or an `OrtValue`."""
        if name in self._initializers:
            raise Error(f'the initializer "{name}" has been added already')
        self._initializers[name] = _copy_of(value, name)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[ArrayLike]) -> None:
        """The same for initializers that the model must have. Their external files need not exist."""
        if len(names) != len(values):
            raise Error(f"{len(names)} names are given for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
        self._required += names

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Pins the inputs' dimensions of this name, if there are any."""
        self._sizes_by_name[name] = as_integer(size, f'dimension "{name}"')

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Pins the inputs' dimensions with this denotation, such as "DATA_BATCH"."""
        self._sizes_by_denotation[denotation.lower()] = as_integer(size, f'dimension "{denotation}"')

    def add_session_config_entry(self, key: str, value: str) -> None:
        """A session refuses the entries that would change its results, and ignores the others."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Error(f'the options have no entry "{key}"')
        return self._entries[key]

    def _overrides(
        self, initializers: Sequence[str], dimensions: Sequence[tuple[str, str]]
    ) -> tuple[dict[str, NDArray[np.generic]], dict[str, int]]:
        if unknown := [name for name in self._required if name not in initializers]:
            raise Error(f"the model has no initializer {quoted(unknown)}")
        sizes = [(n, self._sizes_by_name.get(n, self._sizes_by_denotation.get(d.lower()))) for n, d in dimensions]
        return (
            {name: self._initializers[name] for name in initializers if name in self._initializers},
            {name: size for name, size in sizes if size is not None},
        )


@dataclass(frozen=True)
class Settings:
    """What the options come to for one model, in the compiler's terms."""

    threads: int | None
    dims: dict[str, int]
    initializers: dict[str, Any]


def _free_dimensions(declared: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The name that `dims` takes for each, and its denotation."""
    denotations = {(name, axis): denotation for name, axis, denotation in declared["denotations"]}
    return [
        (f"{name}.{axis}" if size in (None, "?", "-1") else size, denotations.get((name, axis), ""))
        for name, _, shape, is_sequence, is_optional in declared["inputs"]
        if not (is_sequence or is_optional or name in declared["initializers"])
        for axis, size in enumerate(shape or ())
        if not isinstance(size, int)
    ]


def _refuse_entries(options: SessionOptions) -> None:
    for key, harmless in _REFUSED_ENTRIES.items():
        value = harmless
        with contextlib.suppress(RuntimeError, Error):
            value = options.get_session_config_entry(key)
        if value not in (harmless, ""):
            raise Error(f'the configuration entry "{key}" = "{value}" is not supported; leave it out')


def read_settings(options: SessionOptions, declared: Mapping[str, Any]) -> Settings:
    """`declared` is what the model's file declares."""
    is_foreign = ort_probe.is_onnx_runtimes(options)
    if not is_foreign and not isinstance(options, SessionOptions):
        raise Error(f"sess_options must be a td.SessionOptions or ONNX Runtime's, not {type(options).__name__}")
    _refuse_entries(options)
    wanted = list(dict.fromkeys(declared["all_initializers"])), _free_dimensions(declared)
    values, dims = ort_probe.read_overrides(options, *wanted) if is_foreign else options._overrides(*wanted)
    initializers = {name: to_input(a, a.dtype, f'initializer "{name}"') for name, a in values.items()}
    return Settings(options.intra_op_num_threads or None, dims, initializers)
