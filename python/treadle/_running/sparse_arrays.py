"""From the caller's sparse arrays to compressed rows of blocks. It needs neither SciPy nor PyTorch."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle._error import Error
from treadle._running.arrays import torch_to_numpy
from treadle._running.devices import is_torch

Block = tuple[int, int] | None  # None is CSR.


class SparseValue:
    """The base of `td.sparse.Tensor`, for the modules that it imports to recognise it by."""


class Compressed(NamedTuple):
    data: NDArray[Any]
    indices: NDArray[Any]
    indptr: NDArray[Any]
    shape: tuple[int, int]

    @property
    def block(self) -> Block:
        return self.data.shape[1:] or None


def _is_scipy(value: object) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return scipy is not None and bool(scipy.issparse(value))


def is_sparse(value: Any) -> bool:
    return isinstance(value, SparseValue) or _is_scipy(value) or (is_torch(value) and "sparse" in str(value.layout))


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The first axis gives the rows, and all the others the columns."""
    if len(shape) < 2:
        raise Error(f"a sparse tensor needs at least 2 dimensions, but the shape is {tuple(shape)}")
    return int(shape[0]), int(np.prod(shape[1:]))


def check(matrix: Compressed, what: str = "columns") -> None:
    """What compiled code checks when it is given the arrays as they are."""
    data, indices, indptr, shape = matrix
    rows, columns = (size // side for size, side in zip(shape, matrix.block or (1, 1), strict=True))
    if len(indptr) != rows + 1 or len(data) != len(indices):
        raise Error(
            f"data, indices and indptr have {len(data)}, {len(indices)} and {len(indptr)} entries, which does not fit"
        )
    if indptr[0] != 0 or indptr[-1] > len(indices):
        raise Error(f"indptr must run from 0 to at most {len(indices)}, but it runs from {indptr[0]} to {indptr[-1]}")
    for row in np.flatnonzero(indptr[1:] < indptr[:-1])[:1]:
        raise Error(f"indptr falls from {indptr[row]} to {indptr[row + 1]} in row {row}")
    _check_range(indices[: indptr[-1]], columns, what)


def _check_range(indices: NDArray[Any], size: int, what: str) -> None:
    for index in indices[(indices < 0) | (indices >= size)][:1]:
        raise Error(f"indices holds {index}, but there are {size} {what}")


def _entries_of(matrix: Compressed, what: str) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    check(matrix, what)
    height, width = matrix.block or (1, 1)
    count = matrix.indptr[-1]
    rows = (
        np.repeat(np.arange(len(matrix.indptr) - 1), np.diff(matrix.indptr))[:, None, None] * height
        + np.arange(height)[:, None]
    )
    columns = matrix.indices[:count, None, None].astype(np.int64) * width + np.arange(width)
    rows, columns = np.broadcast_arrays(rows, columns)
    return matrix.data[:count].reshape(-1), rows.reshape(-1), columns.reshape(-1)


def _compress(
    values: NDArray[Any], coordinates: Sequence[NDArray[Any]] | NDArray[Any], shape: Sequence[int], block: Block
) -> Compressed:
    for axis, extent in enumerate(shape):
        _check_range(coordinates[axis], extent, "rows" if axis == 0 else "columns")
    size = as_matrix(shape)
    height, width = block or (1, 1)
    if size[0] % height or size[1] % width:
        raise Error(f"blocks of {block} do not divide the shape {size}")
    rows = coordinates[0].astype(np.int64)
    columns = np.ravel_multi_index(tuple(coordinates[1:]), tuple(shape[1:])) if len(values) else rows
    if block is None:
        order = np.argsort(rows, kind="stable")
        data, rows, columns = values[order], rows[order], columns[order]
    else:
        across = max(size[1] // width, 1)
        blocks, owners = np.unique(rows // height * across + columns // width, return_inverse=True)
        data = np.zeros((len(blocks), height, width), values.dtype)
        np.add.at(data, (owners, rows % height, columns % width), values)
        rows, columns = np.divmod(blocks, across)
    return Compressed(data, columns, np.searchsorted(rows, np.arange(size[0] // height + 1)), size)


def _own_arrays(value: Any) -> tuple[Compressed, bool] | None:
    """The arrays of a format with compressed rows or columns, and whether it is the second, as the transpose."""
    if _is_scipy(value) and value.format in ("csr", "bsr", "csc") and value.ndim == 2:
        arrays, by_columns = (value.data, value.indices, value.indptr), value.format == "csc"
    elif is_torch(value) and str(value.layout)[-3:] in ("csr", "bsr", "csc", "bsc"):
        if value.ndim != 2:
            raise Error(f"a compressed tensor must be a matrix, but its shape is {tuple(value.shape)}")
        by_columns = str(value.layout).endswith("c")
        pointers = (
            (value.row_indices(), value.ccol_indices()) if by_columns else (value.col_indices(), value.crow_indices())
        )
        data = torch_to_numpy(value.values())
        arrays = (
            data.transpose(0, 2, 1) if by_columns and data.ndim == 3 else data,
            torch_to_numpy(pointers[0]),
            torch_to_numpy(pointers[1]),
        )
    else:
        return None
    return Compressed(*arrays, as_matrix(value.shape[::-1] if by_columns else value.shape)), by_columns


def block_of(value: Any) -> Block:
    """That of its own format."""
    own = _own_arrays(value)
    return own[0].block if own and not own[1] else None


def to_compressed(value: Any, block: Block) -> Compressed:
    """Takes any format of SciPy's or PyTorch's, or a dense array. One that fits is shared, and not checked."""
    if own := _own_arrays(value):
        matrix, by_columns = own
        if matrix.block == block and not by_columns:
            used = matrix.indptr[-1] if len(matrix.indptr) else 0
            return matrix._replace(data=matrix.data[:used], indices=matrix.indices[:used])
        values, *coordinates = _entries_of(matrix, "rows" if by_columns else "columns")
        return _compress(values, coordinates[::-1] if by_columns else coordinates, value.shape, block)
    if _is_scipy(value):
        value = value.tocoo()
        return _compress(value.data, getattr(value, "coords", None) or (value.row, value.col), value.shape, block)
    if is_torch(value) and is_sparse(value) and value.dense_dim() == 0:
        return _compress(torch_to_numpy(value._values()), torch_to_numpy(value._indices()), value.shape, block)
    try:
        dense = torch_to_numpy(value.to_dense()) if is_torch(value) else np.asarray(value)
    except ValueError as error:
        raise Error(str(error)) from None
    if dense.ndim == 0 or dense.dtype == object:
        raise Error(f"expected a sparse matrix of SciPy's or PyTorch's, but got {type(value).__name__}")
    return _compress(dense[dense != 0], np.nonzero(dense), dense.shape, block)


def require_dtype(value: object, given: str, declared: str) -> None:
    """For the matrix that stands for a sparse input. SciPy's default is float64, and Treadle's is float32."""
    if given != declared:
        conversion = f"to(torch.{declared})" if is_torch(value) else f'astype("{declared}")'
        raise Error(
            f"expected dtype {declared}, but got {given}; convert the matrix with .{conversion}, "
            f'or declare the input with td.sparse.input(..., dtype="{given}")'
        )


def as_indices(array: NDArray[Any], dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    if array.dtype == dtype:
        return array
    limits = np.iinfo(dtype)
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not limits.min <= extreme <= limits.max:
            raise Error(
                f'{name} holds {extreme}, which is out of range for {dtype}; a larger matrix needs index_dtype="int64"'
            )
    return array.astype(dtype)
