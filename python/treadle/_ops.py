"""Ops on whole tensors, with NumPy's names."""

import builtins
from collections.abc import Sequence
from typing import Any

from treadle import _compute, _dtypes, _math
from treadle._error import Error, as_integer
from treadle._expr import Expr, dtype_of_number, is_number, to_expr, to_index, to_shape, to_size
from treadle._step import open_step
from treadle._tensor import Tensor, to_tensor, use, use_exprs
from treadle._view import expand_ellipsis

_FAR = 2**47


def run(op: str, method: str, *args: Any) -> Any:
    """Calls one of the compiler's ops. Tensors and expressions among `args`, and lists of them, become its operands."""
    with open_step(op) as step:

        def convert(arg: Any) -> Any:
            if isinstance(arg, list):
                return [convert(item) for item in arg]
            return (
                use(step, arg)
                if isinstance(arg, Tensor)
                else use_exprs(step, [arg])[0]
                if isinstance(arg, Expr)
                else arg
            )

        result = getattr(step.builder, method)(*map(convert, args))
        return [Tensor(value, step) for value in result] if isinstance(result, list) else Tensor(result, step)


def _tensor(op: str, *args: Any, method: str | None = None) -> Tensor:
    result: Tensor = run(op, method or op, *args)
    return result


def integers(values: Any, what: str) -> list[int]:
    return [as_integer(value, what) for value in (values if isinstance(values, tuple | list) else [values])]


def promoted(*operands: Any) -> list[Tensor]:
    tensors = [to_tensor(x) for x in operands]
    dtype = _math.common_dtype(tensors) if tensors else ""
    return [_math.astype(x, dtype) for x in tensors]


def full(shape: Any, value: Any, dtype: Any = None) -> Tensor:
    return _tensor("full", to_shape(shape), to_expr(value, None if dtype is None else _dtypes.dtype_name(dtype)))


def zeros(shape: Any, dtype: Any = "float32") -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = "float32") -> Tensor:
    return full(shape, 1, dtype)


def zeros_like(x: Tensor, dtype: Any = None) -> Tensor:
    return full(x.shape, 0, dtype or x.dtype)


def ones_like(x: Tensor, dtype: Any = None) -> Tensor:
    return full(x.shape, 1, dtype or x.dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    bounds: list[Any] = [
        to_size(b) if isinstance(b, str) else b for b in ((0, start, step) if stop is None else (start, stop, step))
    ]
    name = _dtypes.result_dtype([[dtype_of_number(b) if is_number(b) else to_expr(b).dtype for b in bounds]])
    with open_step("arange"):
        values = _tensor("arange", *(to_expr(b, "float64" if name in _dtypes.FLOATS else name) for b in bounds))
        result: Tensor = _math.astype(values, dtype or name)
        return result


def reshape(x: Any, shape: Any) -> Tensor:
    """One dimension may be -1."""
    return _tensor("reshape", to_tensor(x), to_shape(shape))


def flatten(x: Any) -> Tensor:
    return reshape(x, -1)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    x = to_tensor(x)
    return _tensor("transpose", x, list(range(x.ndim))[::-1] if axes is None else integers(axes, "an axis"))


def squeeze(x: Any, axis: Any = None) -> Tensor:
    return _tensor("squeeze", to_tensor(x), None if axis is None else integers(axis, "an axis"))


def expand_dims(x: Any, axis: Any) -> Tensor:
    return _tensor("expand_dims", to_tensor(x), integers(axis, "an axis"))


def broadcast_to(x: Any, shape: Any) -> Tensor:
    with open_step("broadcast_to"):
        return reshape(_tensor("expand", to_tensor(x), to_shape(shape)), shape)


def tile(x: Any, repeats: Any) -> Tensor:
    x, counts = to_tensor(x), to_shape(repeats)
    with open_step("tile"):
        x = expand_dims(x, list(range(len(counts) - x.ndim)))
        return _tensor("tile", x, to_shape([1] * (x.ndim - len(counts))) + counts)


def concatenate(parts: Sequence[Any], axis: int = 0) -> Tensor:
    with open_step("concatenate"):
        return _tensor("concatenate", promoted(*parts), as_integer(axis, "the axis"))


def stack(parts: Sequence[Any], axis: int = 0) -> Tensor:
    with open_step("stack"):
        return concatenate([expand_dims(x, axis) for x in parts], axis)


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """`pad_width` is a number, a (before, after) pair, or a pair for each axis."""
    x, modes = to_tensor(x), ["constant", "edge", "reflect", "wrap"]
    pairs = pad_width if isinstance(pad_width, tuple | list) else (pad_width, pad_width)
    pairs = pairs if builtins.all(isinstance(pair, tuple | list) for pair in pairs) else [pairs] * x.ndim
    if mode not in modes or len(pairs) != x.ndim or builtins.any(len(pair) != 2 for pair in pairs):
        raise Error(f"pad: needs a mode among {modes} and {x.ndim} pairs of widths, but got {mode!r} and {pad_width!r}")
    before, after = (to_shape([pair[side] for pair in pairs]) for side in (0, 1))
    return _tensor("pad", x, before, after, to_expr(constant_values, x.dtype), modes.index(mode))


def tril(x: Any, k: Any = 0) -> Tensor:
    return _tensor("tril", to_tensor(x), to_size(k), False, method="triangle")


def triu(x: Any, k: Any = 0) -> Tensor:
    return _tensor("triu", to_tensor(x), to_size(k), True, method="triangle")


def _indices(indices: Any) -> Tensor:
    tensor = to_tensor(indices)
    return _math.astype(tensor, "int64") if tensor.dtype in ("uint8", "uint16", "uint32") else tensor


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    """A negative index counts from the end, and one out of range is an error."""
    with open_step("take"):
        return _tensor(
            "take", flatten(x) if axis is None else to_tensor(x), _indices(indices), as_integer(axis or 0, "the axis")
        )


def gather_elements(x: Any, indices: Any, axis: int = 0) -> Tensor:
    with open_step("gather_elements"):
        return _tensor("gather_elements", to_tensor(x), _indices(indices), as_integer(axis, "the axis"))


def nonzero(x: Any) -> Tensor:
    """The coordinates of the elements that are not zero, as (rank, count)."""
    return _tensor("nonzero", to_tensor(x))


def index(x: Tensor, key: Any) -> Tensor:
    """Integers, slices, `None`, `...`, and one array of integers."""
    with open_step("index"):
        items = expand_ellipsis(key, x.ndim)
        is_array = [
            item is not None and not isinstance(item, slice | int | Expr) and getattr(item, "ndim", 1) > 0
            for item in items
        ]
        picks = [i for i, item in enumerate(items) if item is not None and not isinstance(item, slice)]
        if builtins.sum(is_array) > 1 or (builtins.any(is_array) and picks[-1] - picks[0] >= len(picks)):
            raise Error("one array may index a tensor, with any integers next to it; use td.compute for more")
        axis = 0
        for item in items:
            rank = x.ndim
            if item is None:
                x = expand_dims(x, axis)
            elif isinstance(item, slice):
                x = _slice(x, axis, item)
            else:
                size = x.shape[axis]
                if isinstance(item, int) and isinstance(size, int) and not -size <= item < size:
                    raise Error(f"index {item} is out of range for a dimension of size {size}")
                x = take(x, item, axis)
            axis += 1 if item is None else x.ndim - rank + 1
        return x


def _slice(x: Tensor, axis: int, item: slice) -> Tensor:
    step = as_integer(1 if item.step is None else item.step, "a slice's step")
    start = to_size((0 if step > 0 else -1) if item.start is None else item.start)
    stop = to_size((_FAR if step > 0 else -_FAR) if item.stop is None else item.stop)
    if step < 0 and item.start is not None:
        # Going backward from before the beginning gives nothing.
        stop = _math.where(start + x.shape[axis] < 0, 0, stop)
    return _tensor("slice", x, axis, start, stop, to_index(step))


def matmul(a: Any, b: Any, *, out_dtype: Any = None) -> Tensor:
    """With `out_dtype`, narrow integers are summed in int32, and the result is converted."""
    with open_step("matmul"):
        a, b = promoted(a, b)
        return converted(_tensor("matmul", a, b, sum_dtype(a.dtype, out_dtype)), out_dtype)


def sum_dtype(dtype: str, out_dtype: Any) -> str:
    """What products of `dtype` are summed in, on their way to `out_dtype`. Empty if that is not given."""
    if out_dtype is None:
        return ""
    wanted = _dtypes.dtype_name(out_dtype)
    if wanted == "float64" or (wanted == "int64" and dtype not in _dtypes.FLOATS):
        return wanted
    return (
        "int32" if dtype in ("int8", "uint8", "int16") else "int64" if dtype == "uint16" else _dtypes.accumulator(dtype)
    )


def converted(x: Tensor, dtype: Any) -> Tensor:
    return x if dtype is None else _math.astype(x, dtype)


def _axes(x: Tensor, axis: Any) -> list[int]:
    return list(range(x.ndim)) if axis is None else integers(axis, "an axis")


def _reduce(name: str, op: str, x: Any, axis: Any, keepdims: bool, init: Any) -> Any:
    if _compute.are_reduce_axes(axis):
        return _compute.reduction(op, x, axis, init)
    with open_step(name):
        tensor = to_tensor(x)
        if op in "+*" and tensor.dtype not in _dtypes.FLOATS:
            tensor = _math.astype(tensor, "int64")
        result = _tensor(name, op, tensor, _axes(tensor, axis), bool(keepdims), method="reduce")
        combine = {"+": _math.add, "*": _math.multiply, "min": _math.minimum, "max": _math.maximum}[op]
        return result if init is None else combine(result, init)


def sum(x: Any, axis: Any = None, *, keepdims: bool = False, init: Any = None) -> Any:
    """Of a tensor over its axes, or of an expression over `td.reduce_axis` axes. So are `prod`, `max` and `min`."""
    return _reduce("sum", "+", x, axis, keepdims, init)


def prod(x: Any, axis: Any = None, *, keepdims: bool = False, init: Any = None) -> Any:
    return _reduce("prod", "*", x, axis, keepdims, init)


def max(x: Any, axis: Any = None, *, keepdims: bool = False, init: Any = None) -> Any:
    """Over nothing, it is `init`, or else the lowest value: minus infinity for floats."""
    return _reduce("max", "max", x, axis, keepdims, init)


def min(x: Any, axis: Any = None, *, keepdims: bool = False, init: Any = None) -> Any:
    return _reduce("min", "min", x, axis, keepdims, init)


def any(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return max(_math.astype(x, "bool"), axis, keepdims=keepdims)


def all(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return min(_math.astype(x, "bool"), axis, keepdims=keepdims)


def mean(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    with open_step("mean"):
        tensor = to_tensor(x)
        tensor = tensor if tensor.dtype in _dtypes.FLOATS else _math.astype(tensor, "float32")
        return _tensor("mean", tensor, _axes(tensor, axis), bool(keepdims))


def _arg_extremum(op: str, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    with open_step(f"arg{op}"):
        if axis is not None:
            return _tensor("arg_extremum", op, to_tensor(x), as_integer(axis, "the axis"), bool(keepdims))
        return reshape(_arg_extremum(op, flatten(x), 0, False), [1] * (to_tensor(x).ndim if keepdims else 0))


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _arg_extremum("max", x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _arg_extremum("min", x, axis, keepdims)


def cumsum(
    x: Any, axis: int | None = None, *, exclusive: bool = False, reverse: bool = False, dtype: Any = None
) -> Tensor:
    with open_step("cumsum"):
        tensor = flatten(x) if axis is None else to_tensor(x)
        tensor = _math.astype(tensor, dtype or (tensor.dtype if tensor.dtype in _dtypes.FLOATS else "int64"))
        return _tensor("cumsum", tensor, as_integer(axis or 0, "the axis"), bool(exclusive), bool(reverse))
