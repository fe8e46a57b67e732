"""Tracing a module that takes sparse matrices.

PyTorch's own trace of a sparse tensor fixes its shape, takes it to have no entries, and fails on many ops. So each is
traced as a dense stand-in. A function mode tells the module that it is sparse, and turns what only sparse tensors can
do into the ops below. They never run: `sparse.py` converts them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from treadle._error import Error

_LIBRARY = torch.library.Library("treadle", "FRAGMENT")


def _define(schema: str, result: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)
    torch.library.register_fake(f"treadle::{name}", result, lib=_LIBRARY)
    return getattr(torch.ops.treadle, name).default


def _new_entries(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    count = torch.library.get_ctx().new_dynamic_size()
    return a.new_empty(count), *(a.new_empty(size, dtype=torch.int64) for size in (count, count, a.shape[0] + 1))


SPARSE_INPUT = _define("sparse_input(Tensor a) -> Tensor", lambda a: a.new_empty(a.shape))
# The values, their rows and columns, and where each row starts.
_ENTRIES = _define("entries(Tensor a) -> (Tensor, Tensor, Tensor, Tensor)", _new_entries)
_FROM_COORDINATES = _define(
    "from_coordinates(Tensor indices, Tensor values, SymInt[] shape) -> Tensor",
    lambda _, values, shape: values.new_empty(shape),
)
_FROM_ROWS = _define(
    "from_rows(Tensor starts, Tensor columns, Tensor values, SymInt[] shape) -> Tensor",
    lambda _, __, values, shape: values.new_empty(shape),
)
_REDUCE_ROWS = _define(
    "reduce_rows(Tensor a, Tensor x, str how) -> Tensor", lambda a, x, _: x.new_empty(a.shape[0], x.shape[1])
)

_TRANSPOSED = {
    torch.sparse_coo: torch.sparse_coo,
    torch.sparse_csr: torch.sparse_csc,
    torch.sparse_csc: torch.sparse_csr,
    torch.sparse_bsr: torch.sparse_bsc,
    torch.sparse_bsc: torch.sparse_bsr,
}
_CONVERSIONS = {f"to_sparse_{name}": getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc")}
# These mean for a sparse matrix what they do for a dense one.
_GIVE_DENSE = ("mm", "matmul", "__matmul__", "__rmatmul__", "mv", "addmm", "linear")
_DESCRIBE = """shape size dim ndim numel __len__ dtype device is_cpu is_cuda is_meta is_nested requires_grad
    is_floating_point is_complex __hash__ __repr__ new_zeros new_ones new_full new_empty"""
_KEEP_LAYOUT = """to type float double half bfloat16 detach clone
    neg __neg__ abs sum mul __mul__ __rmul__ div __truediv__"""
_ENTRY_READERS = ("values", "indices", "crow_indices", "col_indices", "ccol_indices", "row_indices", "_nnz")


class _Format(NamedTuple):
    layout: torch.layout
    index_dtype: torch.dtype = torch.int64


def _format_of(x: torch.Tensor) -> _Format:
    if x.ndim != 2 or x.dense_dim():
        raise Error(f"a sparse input must be a matrix of numbers, but its shape is {tuple(x.shape)}")
    if x.layout == torch.sparse_coo:
        return _Format(x.layout)
    return _Format(x.layout, (x.crow_indices() if str(x.layout).endswith("r") else x.ccol_indices()).dtype)


def _name_of(function: Any) -> str:
    """Of a function, a method, or the property that it gets."""
    return str((function.__self__ if function.__name__ == "__get__" else function).__name__)


class _SparseMode(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.formats = WeakIdKeyDictionary()
        self._entries = WeakIdKeyDictionary()

    def marked(self, x: torch.Tensor, format: _Format) -> torch.Tensor:
        self.formats[x] = format
        return x

    def __torch_function__(self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(function)
        if name in ("sparse_coo_tensor", "sparse_csr_tensor"):
            return getattr(self, f"_{name}")(*args, **kwargs)
        matrices = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x) and x in self.formats]
        if not matrices or name in _GIVE_DENSE or name in _DESCRIBE.split():
            return function(*args, **kwargs)
        a, format = matrices[0], self.formats[matrices[0]]
        queries = {"layout": format.layout, "is_sparse": format.layout == torch.sparse_coo, "is_coalesced": True}
        queries |= {"is_sparse_csr": format.layout == torch.sparse_csr, "sparse_dim": a.ndim, "dense_dim": 0}
        if name in queries:
            return queries[name]
        if name in ("coalesce", "_coalesced_"):
            return a
        if name in _ENTRY_READERS:
            return self._read(a, format, name)
        if name == "to_dense":
            return a.clone()
        if name in _CONVERSIONS or (name == "to_sparse" and len(args) == 1):
            layout = _CONVERSIONS.get(name, kwargs.get("layout", torch.sparse_coo))
            return self.marked(a.clone(), _Format(layout))
        if name in ("_sparse_mm", "spmm"):
            return self._multiply(*args, **kwargs)
        if name == "_sparse_addmm":
            return torch.addmm(*args, **kwargs)
        if name == "to" and args[0] is not a:
            return function(*args, **kwargs)
        if name in ("t", "T", "mT", "transpose"):
            return self.marked(function(*args, **kwargs), format._replace(layout=_TRANSPOSED[format.layout]))
        if name not in _KEEP_LAYOUT.split():
            raise Error(f"{name} of a sparse tensor is not supported; use its to_dense()")
        result = function(*args, **kwargs)
        return self.marked(result, format) if torch.is_tensor(result) and result.ndim else result

    def _multiply(self, a: torch.Tensor, x: torch.Tensor, reduce: str = "sum") -> torch.Tensor:
        if x in self.formats:
            raise Error("a product of two sparse matrices is not supported; use to_dense() on one")
        return torch.mm(a, x) if reduce in ("sum", "add") else _REDUCE_ROWS(a, x, reduce)

    def _read(self, a: torch.Tensor, format: _Format, name: str) -> Any:
        if format.layout in (torch.sparse_bsr, torch.sparse_bsc):
            raise Error(f"{name} of a tensor of blocks is not supported")
        if a not in self._entries:
            self._entries[a] = _ENTRIES(a.t() if format.layout == torch.sparse_csc else a)
        values, rows, columns, starts = self._entries[a]
        if name in ("values", "_nnz"):
            return values if name == "values" else values.shape[0]
        indices = (
            torch.stack([rows, columns]) if name == "indices" else starts if name[:4] in ("crow", "ccol") else columns
        )
        return indices.to(format.index_dtype)

    @staticmethod
    def _entry_values(values: torch.Tensor, size: Sequence[int] | None, dtype: torch.dtype | None) -> torch.Tensor:
        if size is None or len(size) != 2 or values.ndim != 1:
            raise Error("a sparse tensor that the module makes must be a matrix of numbers, with its size given")
        return values.to(dtype or values.dtype)

    def _sparse_coo_tensor(self, indices: Any, values: Any, size: Any = None, dtype: Any = None, **_: Any) -> Any:
        matrix = _FROM_COORDINATES(indices, self._entry_values(values, size, dtype), size)
        return self.marked(matrix, _Format(torch.sparse_coo))

    def _sparse_csr_tensor(
        self, crow_indices: Any, col_indices: Any, values: Any, size: Any = None, dtype: Any = None, **_: Any
    ) -> Any:
        matrix = _FROM_ROWS(crow_indices, col_indices, self._entry_values(values, size, dtype), size)
        return self.marked(matrix, _Format(torch.sparse_csr, col_indices.dtype))


def export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: object
) -> ExportedProgram:
    """`torch.export.export`, for arguments that may be sparse."""
    leaves, tree = pytree.tree_flatten((args, kwargs))
    formats = {i: _format_of(x) for i, x in enumerate(leaves) if torch.is_tensor(x) and x.layout != torch.strided}
    mode = _SparseMode()

    def enter(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traced, tree = pytree.tree_flatten((args, kwargs))
        for i, format in formats.items():
            traced[i] = mode.marked(SPARSE_INPUT(traced[i]), format)
        inside.enter_context(mode)
        return pytree.tree_unflatten(traced, tree)

    def leave(_: object, __: object, results: object) -> None:
        inside.close()
        if any(torch.is_tensor(x) and x in mode.formats for x in pytree.tree_leaves(results)):
            raise Error("a sparse result is not supported; return its to_dense()")

    with ExitStack() as hooks, ExitStack() as inside:
        if formats:
            for i in formats:
                leaves[i] = torch.empty((), dtype=leaves[i].dtype, device=leaves[i].device).expand(leaves[i].shape)
            args, kwargs = pytree.tree_unflatten(leaves, tree)
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
