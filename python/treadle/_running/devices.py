"""Arrays on a GPU, which come and go through DLPack."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Sequence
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


def _first_cuda_tensor(arrays: Iterable[Any]) -> Any:
    return next((array for array in arrays if is_torch(array) and array.is_cuda), None)


def current_stream_of(tensor: Any) -> int:
    """The handle of PyTorch's current stream on a tensor's GPU. `torch.cuda.current_stream` takes far longer."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(tensor.get_device()) or _LEGACY_STREAM


def stream_for(stream: object, arrays: Iterable[Any]) -> int:
    """The handle of a call's stream, or 0 if it has none. PyTorch's tensors bring their current one."""
    if stream is None:
        tensor = _first_cuda_tensor(arrays)
        return 0 if tensor is None else current_stream_of(tensor)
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
        if is_torch(value) and stream == current_stream_of(value):
            return sys.modules["torch"].to_dlpack(value)  # The stream's own order is enough.
        if _device_type(value) == _OPENCL:
            return value.__dlpack__()
        # PyTorch shares only the tensors of its current GPU.
        with sys.modules["torch"].cuda.device(value.device) if is_torch(value) else contextlib.nullcontext():
            return value.__dlpack__(stream=stream or _LEGACY_STREAM)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{place}: it cannot be shared through DLPack: {error}") from error


class TorchResults:
    """Gives a call's results memory from PyTorch's allocator, so that `record_stream` and CUDA graphs know of it."""

    def __init__(self, argument: Any, stream: int, dtypes: Sequence[np.dtype[Any]]) -> None:
        """The results go to the GPU that `argument` is on."""
        self._torch = torch = sys.modules["torch"]
        self._device = device = argument.device
        self._dtypes = dtypes
        self._other = None  # The call's stream, if that is not the current one.
        if stream != current_stream_of(argument):
            is_default = stream == _LEGACY_STREAM
            self._other = torch.cuda.default_stream(device) if is_default else torch.cuda.ExternalStream(stream, device)
        self._tensors: dict[int, Any] = {}

    def __call__(self, output: int, shape: list[int]) -> int:
        name = self._dtypes[output].name
        if not hasattr(self._torch, name) or name in ("int2", "int4", "uint2", "uint4"):
            raise Error(f"a result of dtype {name} cannot be a PyTorch tensor on a GPU")
        with self._torch.cuda.stream(self._other) if self._other is not None else contextlib.nullcontext():
            self._tensors[output] = self._torch.empty(shape, dtype=getattr(self._torch, name), device=self._device)
        return int(self._tensors[output].data_ptr())

    def finish(self) -> dict[int, Any]:
        """The results by number, ready for work on the current stream."""
        if self._other is not None:
            current = self._torch.cuda.current_stream(self._device)
            current.wait_stream(self._other)
            for tensor in self._tensors.values():
                tensor.record_stream(current)
        return self._tensors


def allocator_for(arrays: Iterable[Any], stream: int, dtypes: Sequence[np.dtype[Any]]) -> TorchResults | None:
    """None unless an array is one of PyTorch's CUDA tensors."""
    tensor = _first_cuda_tensor(arrays)
    return None if tensor is None else TorchResults(tensor, stream, dtypes)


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
