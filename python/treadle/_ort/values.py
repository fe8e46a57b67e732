"""ONNX Runtime's tensors, which here are dense NumPy arrays, and its names for their types."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle._error import as_integer
from treadle._ort import errors
from treadle._ort.errors import BadTypeError, UsageError
from treadle._ort.probe import is_onnx_runtimes
from treadle._running.arrays import numpy_dtype

# By their numbers in onnx.TensorProto.
_DTYPES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16"},
    **{11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz"},
    **{19: "float8_e5m2", 20: "float8_e5m2fnuz", 24: "float8_e8m0fnu"},
}
# ONNX Runtime packs several of these into a byte, and NumPy gives each a byte of its own.
_PACKED_DTYPES = {
    **{21: "uint4", 22: "int4", 23: "float4_e2m1fn", 25: "uint2", 26: "int2"},
    **{27: "float6_e2m3fn", 28: "float6_e3m2fn"},
}
ELEMENT_TYPES = {name: number for number, name in (_DTYPES | _PACKED_DTYPES).items()}
_TYPE_NAMES = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1", "float8_e8m0fnu": "float8e8m0"}
_TYPE_NAMES |= {"float6_e2m3fn": "float6e2m3", "float6_e3m2fn": "float6e3m2"}


def tensor_type(dtype: str) -> str:
    """As ONNX spells it: "tensor(float)"."""
    return f"tensor({_TYPE_NAMES.get(dtype, dtype.replace('_', ''))})"


def _dtype_of(element_type: Any) -> np.dtype[Any]:
    """For a NumPy type or ONNX's number for one. Its memory must be laid out as in ONNX Runtime."""
    try:
        is_number = isinstance(element_type, int)
        name = (_DTYPES | _PACKED_DTYPES).get(element_type) if is_number else np.dtype(element_type).name
    except TypeError:
        name = None
    if name in _PACKED_DTYPES.values():
        raise errors.NotImplemented(f"Treadle does not pack {name} into bytes; give `run` an array of ml_dtypes.{name}")
    if element_type is None or name not in _DTYPES.values():
        raise UsageError(f"the element type {element_type!r} is not supported")
    return numpy_dtype(str(name))


def _shape_of(shape: Sequence[int]) -> list[int]:
    sizes = [as_integer(size, "a dimension") for size in shape]
    if min(sizes, default=0) < 0:
        raise UsageError(f"the shape {sizes} has a negative dimension")
    return sizes


def require_cpu(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise UsageError(f'a session and its values are on the device "cpu", not "{device_type}"')


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> NDArray[Any]:
    """A view of memory that the caller owns, and keeps alive."""
    dtype, sizes = _dtype_of(element_type), _shape_of(shape)
    if (count := math.prod(sizes)) == 0:
        return np.empty(sizes, dtype)
    if as_integer(address, "buffer_ptr") <= 0:
        raise UsageError(f"buffer_ptr is {address}, but the shape {sizes} has elements")
    memory = (ctypes.c_uint8 * (count * dtype.itemsize)).from_address(int(address))
    return np.frombuffer(memoryview(memory), np.uint8).view(dtype).reshape(sizes)


class _Capsule:
    """NumPy takes a DLPack capsule only from an object that has the protocol's methods."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # The CPU. NumPy checks the capsule's own device.


class OrtValue:
    """A tensor on the CPU, which shares its memory with a NumPy array; or a sequence, or an empty optional."""

    __module__ = "treadle"

    def __init__(self, content: NDArray[Any] | list[NDArray[Any]] | None, item_dtype: str = "") -> None:
        """Private. `item_dtype` is for a sequence, which may be empty."""
        self._content, self._item_dtype = content, item_dtype

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Wraps a NumPy array. It shares the array's memory if that is contiguous, and otherwise has a copy."""
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray | np.generic):
            raise BadTypeError(f"expected a NumPy array, but got {type(numpy_obj).__name__}")
        if numpy_obj.dtype.name not in ELEMENT_TYPES:
            raise UsageError(f"the dtype {numpy_obj.dtype} is not supported")
        return cls(np.require(numpy_obj, numpy_dtype(numpy_obj.dtype.name), ["C", "A", "E"]))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        """Reads the array's bits as another type of the same size, such as bfloat16."""
        dtype, array = _dtype_of(onnx_element_type), cls.ortvalue_from_numpy(data).numpy()
        if array.itemsize != dtype.itemsize:
            raise UsageError(f"an array of {array.dtype} cannot be read as {dtype}, whose size differs")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> OrtValue:
        """Zeros. The type is NumPy's, or a number from `onnx.TensorProto`."""
        require_cpu(device_type if memory_info is None else memory_info.name)
        return cls(np.zeros(_shape_of(shape), _dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Shares the memory of a contiguous tensor on the CPU."""
        try:
            array = np.from_dlpack(data if hasattr(data, "__dlpack__") else _Capsule(data))
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"cannot share a {type(data).__name__} through DLPack: {error}") from None
        if not array.flags.c_contiguous:
            raise UsageError(f"the tensor must be contiguous, but its strides in bytes are {array.strides}")
        return cls.ortvalue_from_numpy(array)

    def numpy(self) -> NDArray[Any]:
        """The array itself, not a copy."""
        if not isinstance(self._content, np.ndarray):
            raise UsageError(f"the value is {'a sequence' if self.has_value() else 'empty'}, not a tensor")
        return self._content

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Copies in as many elements as it has, of its own dtype."""
        given, own = content_of(data), self.numpy()
        if not isinstance(given, np.ndarray):
            raise BadTypeError(f"expected a NumPy array or an OrtValue, but got {type(given).__name__}")
        if given.size != own.size or given.dtype != own.dtype:
            raise UsageError(f"the value is {own.dtype} {own.shape}, so {given.dtype} {given.shape} cannot update it")
        own[...] = given.reshape(own.shape)

    def data_ptr(self) -> int:
        """The address of the tensor's first element."""
        _dtype_of(self.numpy().dtype)
        return int(self.numpy().ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        """The number of bytes that the tensor's elements take."""
        return self.numpy().size * _dtype_of(self.numpy().dtype).itemsize

    def shape(self) -> list[int]:
        """The tensor's dimensions, as a list."""
        return list(self.numpy().shape)

    def data_type(self) -> str:
        """The type as ONNX spells it, such as "tensor(float)" or "seq(tensor(int64))"."""
        if self.is_tensor_sequence():
            return f"seq({tensor_type(self._item_dtype)})"
        return tensor_type(self.numpy().dtype.name)

    def element_type(self) -> int:
        """The number of the element type in `onnx.TensorProto`."""
        return ELEMENT_TYPES[self._item_dtype if self.is_tensor_sequence() else self.numpy().dtype.name]

    def device_name(self) -> str:
        """Always "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """False for an empty optional, and for a bound output that no call has written yet."""
        return self._content is not None

    def is_tensor(self) -> bool:
        """Whether it holds one tensor."""
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        """Whether it holds a sequence of tensors."""
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        """Always false: a session neither takes nor returns sparse tensors."""
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype) if copy is None else np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()


def content_of(value: Any) -> Any:
    """What an `OrtValue` holds, whether it is Treadle's or ONNX Runtime's. Anything else is left as it is."""
    if isinstance(value, OrtValue):
        return value._content
    return value.numpy() if is_onnx_runtimes(value) else value


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    """Copies each of `src` into the same place of `dst`."""
    if len(src) != len(dst):
        raise UsageError(f"there are {len(src)} sources, but {len(dst)} destinations")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


class OrtDevice:
    """The CPU, which is the only device of a session."""

    __module__ = "treadle"

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """Returns the CPU. Any name but "cpu" is an error."""
        require_cpu(ort_device_name)
        return cls()

    def device_id(self) -> int:
        """Always 0."""
        return 0

    def device_type(self) -> int:
        """Always 0, which is ONNX Runtime's number for a CPU."""
        return 0


class SparseTensor:
    """For annotations and `isinstance`. A session neither takes nor returns one; see `treadle.sparse`."""

    __module__ = "treadle"
