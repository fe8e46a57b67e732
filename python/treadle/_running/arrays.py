"""Between the caller's arrays and those that the runtime takes and returns."""

from __future__ import annotations

import contextlib
import importlib
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle import _runtime
from treadle._dtypes import DTypeLike
from treadle._error import Error
from treadle._running.devices import DeviceArray, current_stream_of, is_on_gpu, is_torch, to_capsule

if TYPE_CHECKING:
    import torch


_PLAIN_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]))


# These come from ml_dtypes, and cross to the runtime as their bits.
EXTRA_DTYPES = frozenset(
    ["bfloat16", "int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
    + [f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
)


def _ml_dtypes() -> Any:
    """It takes most of a second to import, and few programs need it."""
    return importlib.import_module("ml_dtypes")


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in EXTRA_DTYPES:
        return np.dtype(name)
    extra: np.dtype[Any] = np.dtype(getattr(_ml_dtypes(), name))
    return extra


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "b" or "int" in dtype.name


def _keeps_values(array: NDArray[Any], converted: NDArray[Any]) -> bool:
    """Floats may round. They may not become infinite or NaN, or stop at the dtype's limit."""
    if _is_integer(converted.dtype):
        return bool(array.tolist() == converted.tolist())
    given, kept = array.astype("f8"), converted.astype("f8")
    is_finite = np.isfinite(given)
    if (
        not np.array_equal(given[~is_finite], kept[~is_finite], equal_nan=True)
        or not np.isfinite(kept[is_finite]).all()
    ):
        return False
    if converted.dtype.name not in EXTRA_DTYPES:
        return True
    limits = _ml_dtypes().finfo(converted.dtype)
    return bool((np.abs(given[is_finite]) < float(limits.max) * (1 + float(limits.eps) / 2)).all())


def fit_to_dtype(value: object, dtype: np.dtype[Any], place: str) -> NDArray[Any]:
    """Numbers as an array of `dtype`, if their values fit it."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise Error(f"{place}: {error}") from None
    if array.dtype == dtype:
        return array
    is_number = array.dtype.kind in "biuf" or array.dtype.name in EXTRA_DTYPES
    if not is_number and not (array.dtype == object and all(isinstance(x, int | float) for x in array.flat)):
        raise Error(f"{place}: expected an array of {dtype}, but got {type(value).__name__}")
    # NumPy makes floats of a list whose integers share no dtype, or are beside floats, and so may round them.
    if array.dtype.kind == "f" and _is_integer(dtype) and isinstance(value, list | tuple):
        array = np.array(value, object)
    with np.errstate(all="ignore"), contextlib.suppress(OverflowError, ValueError, TypeError):
        converted = array.astype(dtype)
        if _keeps_values(array, converted):
            return converted
    raise Error(f"{place}: the values do not fit the dtype {dtype}")


class FreedStorageError(Error):
    """PyTorch's own kernels crash on such a tensor, so the back end must not leave it to them."""


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage lie from a tensor's first element to its last."""
    return 0 if 0 in shape else 1 + int(sum(map(operator.mul, shape, strides)) - sum(strides))


def stored_bytes(tensor: torch.Tensor, place: str) -> int:
    """The size of a dense tensor's span. PyTorch lets its storage be freed or shrunk under it, as FSDP does."""
    count = tensor.numel() if tensor.is_contiguous() else span(tensor.shape, tensor.stride())
    needed, held = (int(tensor.storage_offset()) + count) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if count and held < needed:
        raise FreedStorageError(
            f"{place}: the tensor needs {needed} bytes, but its storage has {held}; was it freed or resized?"
        )
    return int(count * tensor.element_size())


def require_storage(tensor: torch.Tensor, place: str) -> None:
    """For a tensor that is about to be read or written. A fake one, or a wrapper, has a storage with no data."""
    if str(tensor.layout) != "torch.strided" or tensor.is_meta or tensor.numel() == 0:
        return
    try:
        stored_bytes(tensor, place)
        storage = tensor.untyped_storage()
        has_data = storage.device.type != "meta" and storage.data_ptr()
    except RuntimeError as error:
        raise Error(f"{place}: the tensor has no memory of its own: {error}") from None
    if not has_data:
        raise Error(f"{place}: the tensor has no memory of its own")


def _share_numpy(array: NDArray[Any], dtype: np.dtype[Any], place: str) -> object:
    if array.dtype in _PLAIN_DTYPES:
        return array
    if array.dtype.name in EXTRA_DTYPES:
        return array.view(f"u{array.itemsize}"), array.dtype.name
    raise Error(f"{place}: expected dtype {dtype}, but got {array.dtype}")


def _share_torch(tensor: torch.Tensor, place: str, stream: int) -> object:
    if tensor.device.type not in ("cpu", "cuda") or str(tensor.layout) != "torch.strided":
        raise Error(
            f"{place}: expected a dense tensor on the CPU or on CUDA, but got a {tensor.layout} one on {tensor.device}"
        )
    if tensor.is_cuda:
        return to_capsule(tensor.detach(), stream, place)
    if (name := str(tensor.dtype).removeprefix("torch.")).startswith("float8"):
        return tensor.detach().view(sys.modules["torch"].uint8), name
    return tensor.detach()


def torch_to_numpy(tensor: torch.Tensor, place: str = "a PyTorch tensor") -> NDArray[Any]:
    """A dense tensor as a NumPy array, which shares its memory if it is on the CPU."""
    require_storage(tensor, place)
    tensor = tensor.detach().cpu().resolve_neg()
    torch = sys.modules["torch"]
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array: NDArray[Any] = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy()
    return array.view(numpy_dtype("bfloat16")) if is_bfloat16 else array


def to_host(value: object, place: str, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """For an input whose values Python has to read."""
    if is_torch(value):
        return torch_to_numpy(value, place)
    if is_on_gpu(value):
        raise Error(f"{place}: its values are needed on the CPU, but it is on a GPU")
    return (
        np.asarray(value) if dtype is None or hasattr(value, "dtype") else fit_to_dtype(value, np.dtype(dtype), place)
    )


def to_input(value: Any, dtype: np.dtype[Any], place: str, stream: int = 0) -> object:
    """What the runtime can borrow: `value` itself, wherever DLPack can describe it."""
    if type(value) is np.ndarray and value.dtype in _PLAIN_DTYPES and value.flags.aligned:
        return value
    if is_torch(value):
        require_storage(value, place)
        plain = value.resolve_neg()
        # The copy lives only as long as the call, which is long enough on the stream that made it.
        if value.is_cuda and str(value.layout) == "torch.strided" and stream == current_stream_of(value):
            plain = plain.contiguous()
        return _share_torch(plain, place, stream)
    if is_on_gpu(value):
        return to_capsule(value, stream, place)
    if isinstance(value, np.ndarray | np.generic) or (hasattr(value, "__array__") and not hasattr(value, "__dlpack__")):
        array = np.asarray(value)
        if not (array.dtype.isnative and array.flags.aligned):
            array = array.astype(array.dtype.newbyteorder("="))
    elif hasattr(value, "__dlpack__"):
        return value
    else:
        array = fit_to_dtype(value, dtype, place)
    return _share_numpy(array, dtype, place)


def to_destination(value: Any, dtype: np.dtype[Any], place: str, stream: int) -> object:
    """The same for an array that the runtime writes, so it is never a copy."""
    if is_torch(value):
        if value.is_neg():
            raise Error(f"{place}: the tensor is a negated view")
        require_storage(value, place)
        # Autograd refuses to use a tensor that it saved, once that has been written to.
        sys.modules["torch"].autograd.graph.increment_version(value)
        return _share_torch(value, place, stream)
    if isinstance(value, np.ndarray):
        if any(stride % value.itemsize for stride in value.strides):
            raise Error(f"{place}: the array's strides are not multiples of its element size")
        return _share_numpy(value, dtype, place)
    if not hasattr(value, "__dlpack__"):
        raise Error(f"{place}: expected an array to write to, but got {type(value).__name__}")
    return to_capsule(value, stream, place) if is_on_gpu(value) else value


def from_output(array: Any, dtype: np.dtype[Any], as_torch: bool, stream: int = 0) -> Any:
    if isinstance(array, _runtime.DeviceTensor):
        shared = DeviceArray(array, dtype, stream)
        return sys.modules["torch"].from_dlpack(shared) if as_torch else shared
    is_bits = array.dtype != dtype
    if not as_torch:
        return array.view(dtype) if is_bits else array
    torch = sys.modules["torch"]
    if is_bits and not (hasattr(torch, dtype.name) and "float" in dtype.name):
        return array.view(dtype)
    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, dtype.name)) if is_bits else tensor
