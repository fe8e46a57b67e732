"""Sparse inputs: a matrix for the caller, and three or four arrays for the model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle._error import Error
from treadle._running import sparse_arrays
from treadle._running.arrays import numpy_dtype
from treadle._signature import TensorInfo


def describe(tensors: list[Any]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(name, numpy_dtype(dtype), shape) for name, dtype, shape, _ in tensors)


@dataclass(frozen=True)
class SparseInput:
    info: TensorInfo
    parts: tuple[TensorInfo, ...]  # Its data, indices and indptr, and with symbols, an empty array to bind them.

    def as_they_are(self, value: Any) -> tuple[Any, ...]:
        """The arrays of a SciPy matrix that has this format, shape and dtype, or else nothing."""
        fits = (
            len(self.parts) == 3
            and getattr(value, "format", None) == self.info.format
            and value.shape == self.info.shape
            and value.dtype == self.info.dtype
        )
        if not fits:
            return ()
        data, indices, indptr = value.data, value.indices, value.indptr
        fits = data.shape[1:] == (self.info.block or ()) and indices.dtype == indptr.dtype == self.parts[1].dtype
        return (data, indices, indptr) if fits and len(indptr) and indptr[-1] == len(indices) == len(data) else ()

    def split(self, value: Any) -> dict[str, Any]:
        info = self.info
        try:
            matrix = sparse_arrays.to_compressed(value, info.block)
            shape = self._shape_of(matrix.shape if np.ndim(value) == 2 else tuple(value.shape))
            sparse_arrays.require_dtype(value, matrix.data.dtype.name, info.dtype.name)
            pointers = [
                sparse_arrays.as_indices(a, self.parts[1].dtype, n)
                for a, n in [(matrix.indices, "indices"), (matrix.indptr, "indptr")]
            ]
        except Error as error:
            raise Error(f'input "{info.name}": {error}') from None
        arrays = [matrix.data, *pointers, np.empty((*shape, 0), bool)]
        return {part.name: array for part, array in zip(self.parts, arrays, strict=False)}

    def _shape_of(self, given: tuple[int, ...]) -> tuple[int, ...]:
        """A matrix stands for a tensor whose other axes are fixed."""
        declared = self.info.shape
        fixed = [size for size in declared[1:] if isinstance(size, int)]
        if len(given) == 2 and len(fixed) == len(declared) - 1 and given[1] == math.prod(fixed):
            given = (given[0], *fixed)
        if len(given) != len(declared) or any(
            isinstance(d, int) and d != g for d, g in zip(declared, given, strict=True)
        ):
            raise Error(f"expected shape ({', '.join(map(str, declared))}), but got {given}")
        return given


def find_sparse(tensors: list[Any]) -> dict[str, SparseInput]:
    found = {}
    infos = describe(tensors)
    for i, (name, _, shape, sparse_shape) in enumerate(tensors):
        if sparse_shape:
            name = name.removesuffix(".data")
            count = 4 if i + 3 < len(infos) and infos[i + 3].name == f"{name}.shape" else 3
            info = TensorInfo(name, infos[i].dtype, sparse_shape, "bsr" if shape[1:] else "csr", shape[1:] or None)
            found[name] = SparseInput(info, infos[i : i + count])
    return found
