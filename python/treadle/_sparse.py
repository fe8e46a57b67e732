"""Sparse tensors of a graph that is being built."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal

import numpy as np

from treadle import _dtypes, _math, _ops, _sparse_arrays, _tensor
from treadle._error import Error
from treadle._expr import Expr, from_size, natives, to_shape
from treadle._native import native
from treadle._sparse_arrays import Block, is_sparse
from treadle._step import Step, open_step
from treadle._tensor import use

Dense = _tensor.Tensor


class Tensor(_sparse_arrays.SparseValue):
    """Compressed rows of elements (CSR) or of blocks (BSR). All axes but the first make up the columns."""

    __module__ = "treadle.sparse"
    __array_ufunc__ = None

    def __init__(self, name: str, shape: list[Expr], parts: list[Dense], *, is_transposed: bool = False) -> None:
        """Private. With `is_transposed`, `parts` are those of the transpose."""
        self.name = name
        self._shape = shape
        self._given = parts
        self._is_transposed = is_transposed
        self._inputs: list[Dense] = []  # What a graph takes for it, if it is an input.

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(from_size(size._expr) for size in self._shape)

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> str:
        return self._given[0].dtype

    @property
    def format(self) -> str:
        return "bsr" if self.block else "csr"

    @property
    def block(self) -> Block:
        return self._given[0].shape[1:][:: -1 if self._is_transposed else 1] or None

    @property
    def data(self) -> Dense:
        """The stored elements, as (count,), or the stored blocks, as (count, height, width)."""
        return self._parts[0]

    @property
    def indices(self) -> Dense:
        """The column of each; for blocks, counted in blocks."""
        return self._parts[1]

    @property
    def indptr(self) -> Dense:
        """Where each row, or row of blocks, starts among them; and where the last ends."""
        return self._parts[2]

    @cached_property
    def T(self) -> Tensor:
        if self.ndim != 2:
            raise Error(f"only a sparse matrix can be transposed, but the shape is {self.shape}")
        return Tensor(self.name, self._shape[::-1], self._given, is_transposed=not self._is_transposed)

    def to_dense(self) -> Dense:
        if self._is_transposed:
            return self.T.to_dense().T
        with open_step("to_dense") as step:
            return _ops.run_one("to_dense", self._native(step, self.dtype))

    def __matmul__(self, other: Any) -> Dense:
        return _ops.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Dense:
        return _ops.matmul(other, self)

    def __repr__(self) -> str:
        return f"{self.name}: {self.format}{self.block or ''} {self.dtype}{list(self.shape)}"

    @cached_property
    def _parts(self) -> list[Dense]:
        if not self._is_transposed:
            return self._given
        with open_step("transpose") as step:
            parts: list[Dense] = _ops.run("transpose", "transpose_sparse", self.T._native(step, self.dtype))
            return parts

    def _native(self, step: Step, dtype: str) -> Any:
        parts = [_math.astype(self.data, dtype), self.indices, self.indptr]
        return native.Builder.Sparse(*(use(step, part) for part in parts), natives(self._shape))


def _block(format: str | None, block: Any, own: Block = None) -> Block:
    if format not in ("csr", "bsr", None) or (format == "csr" and block is not None):
        raise Error(f'the format is "csr", or "bsr" with a block, not {format!r} with {block!r}')
    if block is None and (own or format != "bsr"):
        return None if format == "csr" else own
    sides = [] if block is None else _ops.integers(block, "a block's side")
    if len(sides) != 2 or min(sides) < 1:
        raise Error(f"a block is a positive height and width, not {block!r}")
    return sides[0], sides[1]


def input(
    name: str,
    shape: Any,
    dtype: Any = "float32",
    *,
    format: Literal["csr", "bsr"] | None = None,
    block: tuple[int, int] | None = None,
    index_dtype: Any = "int32",
) -> Tensor:
    """An input of a graph. One compile serves every pattern, and every count of stored elements.

    The format is CSR, or with a `block`, BSR. A model takes it in any format of SciPy's or PyTorch's, fastest in this.
    """
    sizes = to_shape(list(_tensor.input(name, shape).shape))
    sides = _block(format, block)
    if len(sizes) < 2 or _dtypes.dtype_name(index_dtype) not in ("int32", "int64"):
        raise Error(f'input "{name}": a sparse tensor has at least 2 dimensions, and int32 or int64 indices')
    rows = from_size(sizes[0]._expr)
    pointers = rows // (sides or (1, 1))[0] + 1 if isinstance(rows, int) else None
    inputs = [
        _tensor.input(f"{name}.data", (f"{name}.count", *(sides or ())), dtype),
        _tensor.input(f"{name}.indices", (f"{name}.count",), index_dtype),
        _tensor.input(f"{name}.indptr", (pointers,), index_dtype),
    ]
    inputs[0]._value.sparse_shape = natives(sizes)
    if any(size.op != "const" for size in sizes):
        # An array with no elements binds the symbols.
        inputs.append(_tensor.input(f"{name}.shape", (*sizes, 0), "bool"))
    with open_step("input", name) as step:
        step.builder.check_sparse(Tensor(name, sizes, inputs)._native(step, inputs[0].dtype))
    tensor = Tensor(name, sizes, [Dense(part._value, step, part.name) for part in inputs[:3]])
    tensor._inputs = inputs
    return tensor


def constant(
    matrix: Any,
    dtype: Any = None,
    *,
    shape: Any = None,
    format: Literal["csr", "bsr"] | None = None,
    block: tuple[int, int] | None = None,
    name: str = "sparse",
) -> Tensor:
    """A copy of a sparse matrix of SciPy's or PyTorch's, or of a dense array. The code is specialised to its pattern.

    `shape` views the columns as several axes, as a convolution's weight needs.
    """
    with open_step("constant"):
        arrays = _sparse_arrays.to_compressed(matrix, _block(format, block, _sparse_arrays.block_of(matrix)))
        _sparse_arrays.check(arrays)
        sizes = _ops.integers(tuple(np.shape(matrix) if shape is None else shape), "a dimension")
        if _sparse_arrays.as_matrix(sizes) != arrays.shape:
            raise Error(f"a matrix of shape {arrays.shape} cannot be viewed as {tuple(sizes)}")
        index_dtype = "int32" if max(*arrays.shape, len(arrays.indices)) < 2**31 else "int64"
        parts = [
            _tensor.constant(array, own_dtype, name=f"{name}.{part}")
            for array, own_dtype, part in zip(
                arrays, (dtype, index_dtype, index_dtype), ("data", "indices", "indptr"), strict=False
            )
        ]
        return Tensor(name, to_shape(sizes), parts)


def to_sparse(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else constant(value)


def promoted(dense: Any, sparse: Any, out_dtype: Any = None) -> tuple[Dense, Any]:
    """Within a step: the dense operand and the native sparse one, in the dtype that their products are summed in."""
    with open_step("promote") as step:
        x, w = _tensor.to_tensor(dense), to_sparse(sparse)
        dtype = _math.common_dtype([x, w])
        dtype = _ops.sum_dtype(dtype, out_dtype) or dtype
        return _math.astype(x, dtype), w._native(step, dtype)


def multiply(a: Any, b: Any, out_dtype: Any) -> Dense:
    if is_sparse(a) and is_sparse(b):
        raise Error("one factor must be dense; use to_dense() on it")
    x, w = promoted(b, a, out_dtype) if is_sparse(a) else promoted(a, to_sparse(b).T, out_dtype)
    return _ops.run_one("sparse_matmul", w, x, not is_sparse(a))
