"""Sparse tensors of a graph that is being built."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error, as_integers
from treadle._graphs import tensor as dense
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import Expr, Shape, from_size, natives, to_shape
from treadle._graphs.methods import call_method
from treadle._graphs.step import open_step
from treadle._running import sparse_arrays
from treadle._running.sparse_arrays import Block


class Tensor(sparse_arrays.SparseValue):
    """Compressed rows of elements (CSR) or of blocks (BSR). All axes but the first make up the columns."""

    __module__ = "treadle.sparse"
    __array_ufunc__ = None

    def __init__(self, name: str, shape: list[Expr], parts: list[dense.Tensor], *, is_transposed: bool = False) -> None:
        """Private. With `is_transposed`, `parts` are those of the transpose."""
        self.name = name
        self._shape = shape
        self._given = parts
        self._is_transposed = is_transposed
        self._inputs: list[dense.Tensor] = []  # What a graph takes for it, if it is an input.

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the dense tensor that it stands for."""
        return tuple(from_size(size._expr) for size in self._shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def dtype(self) -> str:
        """The name of the stored elements' type."""
        return self._given[0].dtype

    @property
    def format(self) -> str:
        """Either "csr" if it stores single elements, or "bsr" if it stores blocks."""
        return "bsr" if self.block else "csr"

    @property
    def block(self) -> Block:
        """The height and width of a block, or `None` for CSR."""
        return self._given[0].shape[1:][:: -1 if self._is_transposed else 1] or None

    @property
    def data(self) -> dense.Tensor:
        """The stored elements, as (count,), or the stored blocks, as (count, height, width)."""
        return self._parts[0]

    @property
    def indices(self) -> dense.Tensor:
        """The column of each; for blocks, counted in blocks."""
        return self._parts[1]

    @property
    def indptr(self) -> dense.Tensor:
        """Where each row, or row of blocks, starts among them; and where the last ends."""
        return self._parts[2]

    @cached_property
    def T(self) -> Tensor:
        """The transpose of a matrix, which is sparse too."""
        if self.ndim != 2:
            raise Error(f"only a sparse matrix can be transposed, but the shape is {self.shape}")
        return Tensor(self.name, self._shape[::-1], self._given, is_transposed=not self._is_transposed)

    def to_dense(self) -> dense.Tensor:
        """An ordinary tensor with the same values, and zeros where nothing is stored."""
        if self._is_transposed:
            return self.T.to_dense().T
        return apply_op("to_dense", self._as_argument(self.dtype))

    def __matmul__(self, other: object) -> dense.Tensor:
        product: dense.Tensor = call_method("matmul", self, other)
        return product

    def __rmatmul__(self, other: object) -> dense.Tensor:
        product: dense.Tensor = call_method("matmul", other, self)
        return product

    def __repr__(self) -> str:
        return f"{self.name}: {self.format}{self.block or ''} {self.dtype}{list(self.shape)}"

    @cached_property
    def _parts(self) -> list[dense.Tensor]:
        if not self._is_transposed:
            return self._given
        return apply_op_list("transpose_sparse", self.T._as_argument(self.dtype), label="transpose")

    def _as_argument(self, dtype: str) -> object:
        """As the op table takes it."""
        return self.data.astype(dtype), self.indices, self.indptr, self._shape


def _block(format: str | None, block: object, own: Block = None) -> Block:
    if format not in ("csr", "bsr", None) or (format == "csr" and block is not None):
        raise Error(f'the format is "csr", or "bsr" with a block, not {format!r} with {block!r}')
    if block is None and (own or format != "bsr"):
        return None if format == "csr" else own
    sides = [] if block is None else as_integers(block, "a block's side")
    if len(sides) != 2 or min(sides) < 1:
        raise Error(f"a block is a positive height and width, not {block!r}")
    return sides[0], sides[1]


def input(
    name: str,
    shape: Shape,
    dtype: DTypeLike = "float32",
    *,
    format: Literal["csr", "bsr"] | None = None,
    block: tuple[int, int] | None = None,
    index_dtype: DTypeLike = "int32",
) -> Tensor:
    """An input of a graph. One compile serves every pattern, and every count of stored elements.

    The format is CSR, or with a `block`, BSR. A model takes it in any format of SciPy's or PyTorch's, fastest in this.
    """
    sizes = to_shape(list(dense.input(name, shape).shape))
    sides = _block(format, block)
    if len(sizes) < 2 or _dtypes.dtype_name(index_dtype) not in ("int32", "int64"):
        raise Error(f'input "{name}": a sparse tensor has at least 2 dimensions, and int32 or int64 indices')
    rows = from_size(sizes[0]._expr)
    pointers = rows // (sides or (1, 1))[0] + 1 if isinstance(rows, int) else None
    inputs = [
        dense.input(f"{name}.data", (f"{name}.count", *(sides or ())), dtype),
        dense.input(f"{name}.indices", (f"{name}.count",), index_dtype),
        dense.input(f"{name}.indptr", (pointers,), index_dtype),
    ]
    inputs[0]._value.sparse_shape = natives(sizes)
    if any(size.op != "const" for size in sizes):
        # An array with no elements binds the symbols.
        inputs.append(dense.input(f"{name}.shape", (*sizes, 0), "bool"))
    with open_step("input", name) as step:
        apply_op_list("check_sparse", Tensor(name, sizes, inputs)._as_argument(inputs[0].dtype))
    tensor = Tensor(name, sizes, [dense.Tensor(part._value, step, part.name) for part in inputs[:3]])
    tensor._inputs = inputs
    return tensor


def constant(
    matrix: object,
    dtype: DTypeLike | None = None,
    *,
    shape: Shape | None = None,
    format: Literal["csr", "bsr"] | None = None,
    block: tuple[int, int] | None = None,
    name: str = "sparse",
) -> Tensor:
    """A copy of a sparse matrix of SciPy's or PyTorch's, or of a dense array. The code is specialised to its pattern.

    `shape` views the columns as several axes, as a convolution's weight needs.
    """
    with open_step("constant"):
        arrays = sparse_arrays.to_compressed(matrix, _block(format, block, sparse_arrays.block_of(matrix)))
        sparse_arrays.check(arrays)
        sizes = as_integers(np.shape(cast(ArrayLike, matrix)) if shape is None else shape, "a dimension")
        if sparse_arrays.as_matrix(sizes) != arrays.shape:
            raise Error(f"a matrix of shape {arrays.shape} cannot be viewed as {tuple(sizes)}")
        index_dtype = "int32" if max(*arrays.shape, len(arrays.indices)) < 2**31 else "int64"
        parts = [
            dense.constant(array, own_dtype, name=f"{name}.{part}")
            for array, own_dtype, part in zip(
                (arrays.data, arrays.indices, arrays.indptr),
                (dtype, index_dtype, index_dtype),
                ("data", "indices", "indptr"),
                strict=True,
            )
        ]
        return Tensor(name, to_shape(sizes), parts)


def to_sparse(value: object) -> Tensor:
    return value if isinstance(value, Tensor) else constant(value)
