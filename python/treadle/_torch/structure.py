"""Between a module's nested arguments and results, and a model's flat ones.

Pickled models name these classes, so they keep their module, names and fields.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from treadle._error import Error, quoted
from treadle._torch.memory import is_dense


def _are_same(a: object, b: object) -> bool:
    """2 is not 2.0, nor is 0.0 the same as -0.0, but NaN is itself."""
    if isinstance(a, float) and isinstance(b, float):
        return a.hex() == b.hex()
    return type(a) is type(b) and bool(a == b)


def as_real(value: Any) -> Any:
    """A model holds a complex array with its parts on a last axis."""
    if isinstance(value, torch.Tensor) and value.is_complex():
        return torch.view_as_real(value.resolve_conj())
    if isinstance(value, np.ndarray) and value.dtype.kind == "c":
        return np.stack([value.real, value.imag], -1)
    return value


def _as_complex(pairs: Any) -> Any:
    return torch.view_as_complex(pairs) if torch.is_tensor(pairs) else pairs.view(np.result_type(pairs, 1j))[..., 0]


def _as_model_input(value: Any) -> Any:
    """A module that reads a sparse tensor's entries expects one for each place."""
    return value.coalesce() if isinstance(value, torch.Tensor) and value.is_sparse else as_real(value)


@dataclass(frozen=True)
class Leaf:
    """An input or output by name, or else a value that the trace has fixed."""

    name: str | None
    value: Any = None
    is_number: bool = False
    device: str | None = None  # Where a result goes, unless the whole trace was on the CPU.
    order: tuple[int, ...] | None = None  # Of an input's axes in memory, if the module calls `as_strided`.
    offset: int = 0  # Then also where the input starts in its storage.
    is_complex: bool = False  # Of a result, which the model gives with its parts on a last axis.

    def check(self, value: object) -> None:
        if self.name is None and not _are_same(value, self.value):
            raise Error(f"the model was traced with the argument {self.value!r}, and cannot take {value!r} for it")
        if self.order is None or not isinstance(value, torch.Tensor) or value.ndim != len(self.order):
            return
        if value.storage_offset() != self.offset or not is_dense(value, list(self.order)):
            raise Error(
                f'input "{self.name}": the module reads strides or storage, so it must lie in memory as its example '
                f"did, without gaps from offset {self.offset} and with the axes in the order {self.order}, but it has "
                f"the offset {value.storage_offset()} and the strides {value.stride()}"
            )

    def result(self, output: Any) -> Any:
        if self.is_number:
            return output.item()
        output = _as_complex(output) if self.is_complex else output
        return output if self.device is None else torch.as_tensor(output).to(self.device)


@dataclass(frozen=True)
class Structure:
    parameters: tuple[str, ...]  # The names of the traced arguments, in order.
    trees: tuple[Any, ...]  # Of each argument.
    leaves: tuple[Leaf, ...]
    result_tree: Any
    result_leaves: tuple[Leaf, ...]
    positional: tuple[str, ...] | None = None  # The parameters that the module takes by position, traced or not.

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: _as_model_input(value) for name, value in self.leaves_of(args, kwargs).items()}

    def leaves_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments as they are, by the names of the model's inputs."""
        positional = self.parameters if self.positional is None else self.positional
        given = dict(zip(positional, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or given.keys() != set(self.parameters):
            raise Error(
                f"the model takes the arguments that it was traced with: {quoted(self.parameters)}; "
                f"by position, the module takes {quoted(positional)}"
            )
        values: list[Any] = []
        for name, tree in zip(self.parameters, self.trees, strict=True):
            value = given[name]
            try:
                values += [value] if tree.is_leaf() else tree.flatten_up_to(value)
            except ValueError as error:
                raise Error(f'argument "{name}" is not nested as it was when traced: {error}') from None
        for leaf, value in zip(self.leaves, values, strict=True):
            leaf.check(value)
        return {leaf.name: value for leaf, value in zip(self.leaves, values, strict=True) if leaf.name is not None}

    def results(self, outputs: list[Any]) -> Any:
        given = iter(outputs)
        leaves = [leaf.value if leaf.name is None else leaf.result(next(given)) for leaf in self.result_leaves]
        return pytree.tree_unflatten(leaves, self.result_tree)
