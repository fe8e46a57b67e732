"""Ops on whole tensors, with NumPy's names."""

import builtins
from collections.abc import Sequence
from typing import Any

from treadle import _compute, _dtypes, _math
from treadle._error import Error, as_integer
from treadle._expr import Expr, dtype_of_number, is_number, to_expr, to_shape, to_size
from treadle._sparse_arrays import is_sparse
from treadle._step import open_step
from treadle._tensor import Tensor, to_tensor, use, use_exprs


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


def run_one(op: str, *args: Any, method: str | None = None) -> Tensor:
    result: Tensor = run(op, method or op, *args)
    return result


def integers(values: Any, what: str) -> list[int]:
    return [as_integer(value, what) for value in (values if isinstance(values, tuple | list) else [values])]


def promoted(*operands: Any) -> list[Tensor]:
    tensors = [to_tensor(x) for x in operands]
    dtype = _math.common_dtype(tensors) if tensors else ""
    return [_math.astype(x, dtype) for x in tensors]


def full(shape: Any, value: Any, dtype: Any = None) -> Tensor:
    return run_one("full", to_shape(shape), to_expr(value, None if dtype is None else _dtypes.dtype_name(dtype)))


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
        values = run_one("arange", *(to_expr(b, "float64" if name in _dtypes.FLOATS else name) for b in bounds))
        result: Tensor = _math.astype(values, dtype or name)
        return result


def reshape(x: Any, shape: Any) -> Tensor:
    """One dimension may be -1."""
    return run_one("reshape", to_tensor(x), to_shape(shape))


def flatten(x: Any) -> Tensor:
    return reshape(x, -1)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    if is_sparse(x) and (axes is None or tuple(axes) == (1, 0)):
        return x.T
    x = to_tensor(x)
    return run_one("transpose", x, list(range(x.ndim))[::-1] if axes is None else integers(axes, "an axis"))


def squeeze(x: Any, axis: Any = None) -> Tensor:
    return run_one("squeeze", to_tensor(x), None if axis is None else integers(axis, "an axis"))


def expand_dims(x: Any, axis: Any) -> Tensor:
    return run_one("expand_dims", to_tensor(x), integers(axis, "an axis"))


def broadcast_to(x: Any, shape: Any) -> Tensor:
    with open_step("broadcast_to"):
        return reshape(run_one("expand", to_tensor(x), to_shape(shape)), shape)


def tile(x: Any, repeats: Any) -> Tensor:
    x, counts = to_tensor(x), to_shape(repeats)
    with open_step("tile"):
        x = expand_dims(x, list(range(len(counts) - x.ndim)))
        return run_one("tile", x, to_shape([1] * (x.ndim - len(counts))) + counts)


def concatenate(parts: Sequence[Any], axis: int = 0) -> Tensor:
    with open_step("concatenate"):
        return run_one("concatenate", promoted(*parts), as_integer(axis, "the axis"))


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
    return run_one("pad", x, before, after, to_expr(constant_values, x.dtype), modes.index(mode))


def tril(x: Any, k: Any = 0) -> Tensor:
    return run_one("tril", to_tensor(x), to_size(k), False, method="triangle")


def triu(x: Any, k: Any = 0) -> Tensor:
    return run_one("triu", to_tensor(x), to_size(k), True, method="triangle")


def matmul(a: Any, b: Any, *, out_dtype: Any = None) -> Tensor:
    """With `out_dtype`, narrow integers are summed in int32, and the result is converted."""
    with open_step("matmul"):
        if is_sparse(a) or is_sparse(b):
            from treadle._sparse import multiply

            return converted(multiply(a, b, out_dtype), out_dtype)
        a, b = promoted(a, b)
        return converted(run_one("matmul", a, b, sum_dtype(a.dtype, out_dtype)), out_dtype)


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
        result = run_one(name, op, tensor, _axes(tensor, axis), bool(keepdims), method="reduce")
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
        return run_one("mean", tensor, _axes(tensor, axis), bool(keepdims))


def _arg_extremum(op: str, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    with open_step(f"arg{op}"):
        if axis is not None:
            return run_one("arg_extremum", op, to_tensor(x), as_integer(axis, "the axis"), bool(keepdims))
        return reshape(_arg_extremum(op, flatten(x), 0, False), [1] * (to_tensor(x).ndim if keepdims else 0))


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _arg_extremum("max", x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _arg_extremum("min", x, axis, keepdims)
