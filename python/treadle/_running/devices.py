"""Arrays on a GPU, which come and go through DLPack."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from treadle import _runtime
from treadle._error import Error, as_integer

_CUDA, _OPENCL, _MANAGED = 2, 4, 13  # DLPack's device types.
_LEGACY_STREAM = 1  # What CUDA and DLPack both call the default stream.


def cuda_homes() -> list[str]:
    """Where pip puts NVIDIA's toolkit, the newest first."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else None
    return [str(home) for folder in folders or () for home in sorted(Path(folder).glob("cu[0-9]*"), reverse=True)]


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _device_type(value: Any) -> int | None:
    if is_torch(value):
        return _CUDA if value.is_cuda else None
    return int(value.__dlpack_device__()[0]) if hasattr(value, "__dlpack_device__") else None


def is_on_gpu(value: Any) -> bool:
    return _device_type(value) in (_CUDA, _OPENCL, _MANAGED)


def stream_for(stream: object, arrays: Iterable[Any]) -> int:
    """The handle of a call's stream, or 0 if it has none. PyTorch's tensors bring their current one."""
    if stream is None:
        tensor = next((array for array in arrays if is_torch(array) and array.is_cuda), None)
        if tensor is None:
            return 0
        stream = sys.modules["torch"].cuda.current_stream(tensor.device)
    # As PyTorch, CuPy and PyOpenCL name the handle.
    names = [name for name in ("cuda_stream", "ptr", "int_ptr") if hasattr(stream, name)]
    handle = as_integer(getattr(stream, names[0]) if names else stream, "stream")
    if handle < 0:
        raise Error(f"stream must be a CUDA stream, an OpenCL queue or the handle of one, not {handle}")
    return handle or _LEGACY_STREAM


def to_capsule(value: Any, stream: int, place: str) -> object:
    """The array's owner makes `stream` wait for the work that writes it."""
    if isinstance(value, DeviceArray):
        return value._tensor.capsule()  # The runtime knows which stream its own results are on.
    try:
        if _device_type(value) == _OPENCL:
            return value.__dlpack__()
        # PyTorch shares only the tensors of its current GPU.
        with sys.modules["torch"].cuda.device(value.device) if is_torch(value) else contextlib.nullcontext():
            return value.__dlpack__(stream=stream or _LEGACY_STREAM)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{place}: it cannot be shared through DLPack: {error}") from error


class DeviceArray:
    """A result on a GPU. Give it to a library's `from_dlpack`, or to another model."""

    def __init__(self, tensor: _runtime.DeviceTensor, dtype: np.dtype[Any], stream: int) -> None:
        self._tensor, self._stream = tensor, stream
        self.shape, self.dtype = tensor.shape, dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self._tensor.device):
            raise BufferError("a result on a GPU can be shared, but not copied")
        # With -1, the consumer asks for no waiting. DLPack has no way to name an OpenCL queue.
        if self._stream and (stream or _LEGACY_STREAM) not in (self._stream, -1):
            self._tensor.wait()
        return self._tensor.capsule()

    def __repr__(self) -> str:
        kind, number = self._tensor.device
        return f"<{self.dtype}{list(self.shape)} on {'cuda' if kind == _CUDA else 'opencl'}:{number}>"
