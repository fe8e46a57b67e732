"""Matrix products, dense and sparse."""

from __future__ import annotations

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error
from treadle._graphs.apply import apply_op
from treadle._graphs.methods import register_methods
from treadle._graphs.sparse import to_sparse
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Tensor, to_tensor
from treadle._ops import elementwise
from treadle._ops.elementwise import promoted
from treadle._running.sparse_arrays import is_sparse


def matmul(a: object, b: object, *, out_dtype: DTypeLike | None = None) -> Tensor:
    """The matrix product `a @ b`, as in NumPy. With `out_dtype`, narrow integers are summed in int32, and the result is
    converted.
    """
    with open_step("matmul"):
        if is_sparse(a) or is_sparse(b):
            return converted(_sparse_matmul(a, b, out_dtype), out_dtype)
        left, right = promoted(a, b)
        # Bytes of both signs would become int16, at twice the size and half the speed.
        if out_dtype is not None and {str(getattr(x, "dtype", "")) for x in (a, b)} == {"int8", "uint8"}:
            left, right = to_tensor(a), to_tensor(b)
        return converted(apply_op("matmul", left, right, sum_dtype(left.dtype, out_dtype)), out_dtype)


def sum_dtype(dtype: str, out_dtype: DTypeLike | None) -> str | None:
    """What products of `dtype` are summed in, on their way to `out_dtype`. `None` if that is not given."""
    if out_dtype is None:
        return None
    wanted = _dtypes.dtype_name(out_dtype)
    if wanted == "float64" or (wanted == "int64" and dtype not in _dtypes.FLOATS):
        return wanted
    return (
        "int32" if dtype in ("int8", "uint8", "int16") else "int64" if dtype == "uint16" else _dtypes.accumulator(dtype)
    )


def converted(x: Tensor, dtype: DTypeLike | None) -> Tensor:
    return x if dtype is None else elementwise.astype(x, dtype)


def sparse_operands(dense: object, sparse: object, out_dtype: DTypeLike | None = None) -> tuple[Tensor, object]:
    """Both operands for an op of the table, in the dtype that their products are summed in."""
    x, w = to_tensor(dense), to_sparse(sparse)
    dtype = elementwise.common_dtype([x, w])
    dtype = sum_dtype(dtype, out_dtype) or dtype
    return elementwise.astype(x, dtype), w._as_argument(dtype)


def _sparse_matmul(a: object, b: object, out_dtype: DTypeLike | None) -> Tensor:
    if is_sparse(a) and is_sparse(b):
        raise Error("one factor must be dense; use to_dense() on it")
    x, w = sparse_operands(b, a, out_dtype) if is_sparse(a) else sparse_operands(a, to_sparse(b).T, out_dtype)
    return apply_op("sparse_matmul", w, x, not is_sparse(a))


register_methods(matmul)
