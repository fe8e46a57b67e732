"""Which weights the back end compiles in, and noticing that one has changed since.

PyTorch cannot report a write through NumPy, DLPack, a raw pointer or a mapped file. So every call hashes the bytes of
the weights that were compiled in.
"""

from collections.abc import Iterable

import torch
from torch.fx import Node

from treadle import _runtime
from treadle._running.arrays import stored_bytes
from treadle._torch.memory import is_view

aten = torch.ops.aten

# The first does not end the sharing of a lazy clone, but PyTorch 2.11 lacks it.
_address_of = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)

_LOOKUPS = (aten.embedding.default, aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.linear.default)
_GROUPED_PRODUCTS = ("aten._grouped_mm.", "transformers.grouped_mm_fallback.")


def is_worth_compiling_in(weight: Node) -> bool:
    """Hashing reads all of a weight. That costs more than it gains if the model reads it only once, or only in part."""

    def gains(user: Node) -> bool:
        if is_view(user):
            return is_worth_compiling_in(user)
        if user.target in _PRODUCTS:
            return not all(isinstance(rows, int) and rows == 1 for rows in user.meta["val"].shape[:-1])
        if str(user.target).startswith(_GROUPED_PRODUCTS):
            rows, stack = (operand.meta["val"].shape[0] for operand in user.args[:2])
            return not isinstance(rows, int) or rows > stack
        return user.target not in _LOOKUPS and user.op != "output"

    return any(map(gains, weight.users))


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def fingerprint(weights: Iterable[tuple[str, torch.Tensor]], threads: int) -> int:
    """A hash of these tensors' contents. Their shapes and strides are left to TorchDynamo's guards."""
    parts = [(name, part) for name, weight in weights for part in _dense_parts(weight)]
    return _runtime.checksum_of_ranges(
        [(_address_of(part), stored_bytes(part, f'"{name}"')) for name, part in parts], threads
    )
