"""The options of an `InferenceSession`: Treadle's, or ONNX Runtime's own."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle._error import Error, as_integer, quoted
from treadle._ort import errors, probe
from treadle._ort.enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, OrtExecutionProviderDevicePolicy
from treadle._ort.environment import check_providers, process
from treadle._ort.values import content_of
from treadle._running.arrays import to_host, to_input

# The configuration entries that change results or what a session is for, each with the value at which it does not. The
# others tune ONNX Runtime's speed, or allow it less precision.
_REFUSED_ENTRIES = {
    "session.set_denormal_as_zero": "0",
    "session.gqa_value_layout": "BNSH",
    "session.load_model_format": "ONNX",
    "session.model_external_initializers_file_folder_path": "",
    "session.save_model_format": "ONNX",
    "session.disable_cpu_ep_fallback": "0",
    "session.compile_only": "0",
    "ep.context_enable": "0",
}


class ConfigEntries:
    """Settings as pairs of strings."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def add(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise errors.BadTypeError(f"a configuration entry is two strings, not {key!r} and {value!r}")
        self._values[key] = value

    def get(self, key: str) -> str:
        if key not in self._values:
            raise errors.UsageError(f'the options have no entry "{key}"')
        return self._values[key]


class SessionOptions:
    """ONNX Runtime's settings for a session. Those that only tune its own speed or logging have no effect."""

    __module__ = "treadle"
    intra_op_num_threads = 0  # A thread for each core.
    use_per_session_threads = True
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    optimized_model_filepath = ""
    # These have no effect.
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads = 0
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""
    use_deterministic_compute = False

    def __init__(self) -> None:
        self._initializers: dict[str, NDArray[np.generic]] = {}
        self._required: list[str] = []  # The initializers that the model must have.
        self._sizes_by_name: dict[str, int] = {}
        self._sizes_by_denotation: dict[str, int] = {}
        self._entries = ConfigEntries()
        self._has_providers = False
        self._is_cancelled = False

    def add_initializer(self, name: str, value: ArrayLike) -> None:
        """Replaces the model's initializer of this name, if it has one, by a copy of an array or an `OrtValue`."""
        if name in self._initializers:
            raise Error(f'the initializer "{name}" has been added already')
        self._initializers[name] = np.array(to_host(content_of(value), f'initializer "{name}"'))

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
        self._entries.add(key, value)

    def get_session_config_entry(self, key: str) -> str:
        """The value that `add_session_config_entry` gave this key."""
        return self._entries.get(key)

    def add_provider(self, provider_name: str, provider_options: Mapping[str, str]) -> None:
        """Warns of any but the CPU's."""
        check_providers([provider_name], [provider_options])
        self._has_providers = True

    def has_providers(self) -> bool:
        """Whether `add_provider` or `set_provider_selection_policy` has been called."""
        return self._has_providers

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Every policy chooses the CPU."""
        self._has_providers = True

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        """While it is set, no session starts. A compile that has begun goes on."""
        self._is_cancelled = bool(cancel)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Raises an error, as ONNX Runtime's op libraries cannot be loaded. Use `td.register_onnx_op`."""
        raise errors.NotImplemented(f"{path}: libraries of ops are not supported; use td.register_onnx_op")

    def add_external_initializers_from_files_in_memory(self, names: Any, buffers: Any, lengths: Any) -> NoReturn:
        """Raises an error, as it is not supported. Use `add_external_initializers`."""
        raise errors.NotImplemented(
            "external files in memory are not supported; give the model's path, or use add_external_initializers"
        )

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
    profile_prefix: str | None
    copy_path: str  # Where to write the model, or "".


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


def _entry(options: SessionOptions, key: str) -> str:
    with contextlib.suppress(RuntimeError):
        return options.get_session_config_entry(key)
    return ""


def _refuse_entries(options: SessionOptions) -> None:
    for key, harmless in _REFUSED_ENTRIES.items():
        if (value := _entry(options, key)) not in (harmless, ""):
            raise errors.NotImplemented(f'the configuration entry "{key}" = "{value}" is not supported; leave it out')


def _threads(options: SessionOptions) -> int | None:
    """ONNX Runtime takes any count below 1 to mean its default."""
    is_own = getattr(options, "use_per_session_threads", True)
    count = as_integer(options.intra_op_num_threads, "intra_op_num_threads") if is_own else process.threads
    return count if count > 0 else None


def read_settings(options: SessionOptions, declared: Mapping[str, Any]) -> Settings:
    """`declared` is what the model's file declares."""
    is_foreign = probe.is_onnx_runtimes(options)
    if not is_foreign and not isinstance(options, SessionOptions):
        raise errors.BadTypeError(f"sess_options must be a SessionOptions, not {type(options).__name__}")
    if not is_foreign and options._is_cancelled:
        raise errors.ModelLoadCanceled("the session was cancelled by set_load_cancellation_flag")
    _refuse_entries(options)
    wanted = list(dict.fromkeys(declared["all_initializers"])), _free_dimensions(declared)
    values, dims = probe.read_overrides(options, *wanted) if is_foreign else options._overrides(*wanted)
    initializers = {name: to_input(a, a.dtype, f'initializer "{name}"') for name, a in values.items()}
    prefix = str(options.profile_file_prefix) if options.enable_profiling else None
    return Settings(_threads(options), dims, initializers, prefix, os.fspath(options.optimized_model_filepath))
