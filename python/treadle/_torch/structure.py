"""Between a module's nested arguments and results, and a model's flat ones.

Pickled models name these classes, so they keep their module, names and fields.
"""

from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from treadle._error import Error, quoted


def _are_equal(a: Any, b: Any) -> bool:
    """NaN equals itself."""
    return bool(a == b or (a != a and b != b))


@dataclass(frozen=True)
class Leaf:
    """An input or output by name, or else a value that the trace has fixed."""

    name: str | None
    value: Any = None
    is_number: bool = False


@dataclass(frozen=True)
class Structure:
    parameters: tuple[str, ...]  # The names of the traced arguments, in order.
    trees: tuple[Any, ...]  # Of each argument.
    leaves: tuple[Leaf, ...]
    result_tree: Any
    result_leaves: tuple[Leaf, ...]

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.parameters) or kwargs.keys() != set(self.parameters[len(args) :]):
            raise Error(f"the model takes the arguments that it was traced with: {quoted(self.parameters)}")
        values: list[Any] = []
        for name, tree, value in zip(
            self.parameters, self.trees, [*args, *map(kwargs.get, self.parameters[len(args) :])], strict=True
        ):
            try:
                values += [value] if tree.is_leaf() else tree.flatten_up_to(value)
            except ValueError as error:
                raise Error(f'argument "{name}" is not nested as it was when traced: {error}') from None
        for leaf, value in zip(self.leaves, values, strict=True):
            if leaf.name is None and (hasattr(value, "shape") or not _are_equal(value, leaf.value)):
                raise Error(f"the model was traced with the argument {leaf.value!r}, and cannot take {value!r} for it")
        return {leaf.name: value for leaf, value in zip(self.leaves, values, strict=True) if leaf.name is not None}

    def results(self, outputs: list[Any]) -> Any:
        given = iter(outputs)
        leaves = [
            leaf.value if leaf.name is None else next(given).item() if leaf.is_number else next(given)
            for leaf in self.result_leaves
        ]
        return pytree.tree_unflatten(leaves, self.result_tree)
