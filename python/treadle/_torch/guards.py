"""Making TorchDynamo trace again when the arguments lie in memory otherwise than a graph assumes.

TorchDynamo guards on shapes and strides. It does not on storage offsets, which `as_strided` reads, nor on which
arguments share storage, which decides who sees a write in place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard
from torch.fx import GraphModule

from treadle._torch.memory import addresses_storage


def _placement(tensors: Sequence[torch.Tensor], written: Sequence[int], has_offsets: bool) -> object:
    """Which tensors share a storage that is written to, and where in it they start. Or where all of them do."""
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    counts = Counter(storages)
    shared = {storages[i]: i for i in written if counts[storages[i]] > 1}
    return [
        (i, shared.get(storage), tensors[i].storage_offset())
        for i, storage in enumerate(storages)
        if has_offsets or storage in shared
    ]


def guard_storage(module: GraphModule, arguments: Sequence[Any], written: Collection[int]) -> None:
    """`written` has the positions of the arguments that the graph may change."""
    has_offsets = addresses_storage(module)
    if not has_offsets and not written:
        return
    sources = [node._dynamo_source for node in module.graph.find_nodes(op="placeholder")]
    dense = [i for i, x in enumerate(arguments) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    # The tensors that TorchDynamo makes of numbers and arrays are new in each call.
    dense = [i for i in dense if not sources[i].name.startswith(("___as_tensor", "__random"))]
    targets = [place for place, i in enumerate(dense) if i in written]
    traced = _placement([arguments[i] for i in dense], targets, has_offsets)

    def lie_as_traced(*tensors: torch.Tensor) -> bool:
        return _placement(tensors, targets, has_offsets) == traced

    def add_guard(builder: GuardBuilder, _: Guard) -> None:
        code = f"lie_as_traced({', '.join(sources[i].name for i in dense)})"
        scope = _get_closure_vars() | {"lie_as_traced": lie_as_traced}
        builder.add_python_lambda_leaf_guard_to_root([code], ["the arguments lie otherwise in their storage"], scope)

    install_guard(GlobalStateSource().make_guard(add_guard))
