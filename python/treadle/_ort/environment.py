"""ONNX Runtime's settings for the whole process, and its providers, of which Treadle has only the CPU's."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle._error import as_integer, quoted
from treadle._ort.enums import OrtAllocatorType, OrtMemType
from treadle._ort.errors import BadValueError

CPU_PROVIDER = "CPUExecutionProvider"
VERSION = "1.32.0"  # The release whose interface this follows. The metadata in stand_in/ has it too.


@dataclass
class _ProcessSettings:
    threads: int = 0  # Of sessions that have `use_per_session_threads` off.
    has_seed: bool = False


process = _ProcessSettings()


@dataclass(frozen=True)
class OrtMemoryInfo:
    """Names an allocator."""

    __module__ = "treadle"
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    """Settings for ONNX Runtime's arena, as four numbers or a dict. Treadle plans its own memory."""

    __module__ = "treadle"
    _FIELDS = ("max_mem", "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk")

    def __init__(self, *settings: Any) -> None:
        is_dict = len(settings) == 1 and isinstance(settings[0], Mapping)
        vars(self).update(settings[0] if is_dict else zip(self._FIELDS, settings, strict=False))


def check_providers(providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> None:
    """Warns of those that are not the CPU's, as a build of ONNX Runtime without them does."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise BadValueError(f"providers must be a list of names, or of pairs of a name and a dict, not {providers!r}")
    if provider_options is not None and len(provider_options) != len(providers):
        raise BadValueError(f"there are {len(providers)} providers, but {len(provider_options)} provider_options")
    names = [each[0] if isinstance(each, tuple | list) and len(each) == 2 else each for each in providers]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise BadValueError(f"a provider is a name, or a pair of a name and a dict, not {wrong[0]!r}")
    if others := [name for name in names if name != CPU_PROVIDER]:
        warnings.warn(f'Treadle has no provider {quoted(others)}; the session uses "{CPU_PROVIDER}"', stacklevel=3)


def get_available_providers() -> list[str]:
    """Only the CPU's. For a GPU, use `compile` with a `target`."""
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    """The same as `get_available_providers`."""
    return get_available_providers()


def get_device() -> str:
    """Where sessions run: "CPU"."""
    return "CPU"


def get_version_string() -> str:
    """The release of ONNX Runtime whose interface Treadle follows."""
    return VERSION


def get_build_info() -> str:
    """Tells Treadle from ONNX Runtime, for a log."""
    return f"Treadle, with the Python interface of ONNX Runtime {VERSION}"


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Sets the thread count of later sessions that have `use_per_session_threads` off."""
    process.threads = as_integer(intra_op_num_threads, "intra_op_num_threads")


def set_seed(seed: int) -> None:
    """Treadle has no seed for the whole process, so later sessions refuse a model with a random op."""
    as_integer(seed, "the seed")
    process.has_seed = True


def set_default_logger_severity(severity: int) -> None:
    """Has no effect: a session logs nothing."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Has no effect: a session logs nothing."""


def disable_telemetry_events() -> None:
    """Has no effect: Treadle has no telemetry."""


def enable_telemetry_events() -> None:
    """Has no effect: Treadle has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Has no effect: a session needs no other libraries."""


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena_config: OrtArenaCfg | None) -> None:
    """Has no effect: Treadle plans its own memory."""
