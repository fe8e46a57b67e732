"""Tracing so that the graph also holds where a dynamic size is 0 or 1, or says that it does not.

By default `torch.export` takes each dynamic size for 2 or more. It then settles a test such as `n == 1` without leaving
a guard, and folds `max(n, 1)` to `n`. Here sizes start at 0. PyTorch's own code still gets the answers for larger
sizes, as its general case holds for small ones too. What the module's code asked is noted, and checked in each call.

PyTorch cannot trace every module so: `x[-1:]` broadcasts only if `x` cannot be empty. Sizes then start at 1, or at 2.
"""

import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

_TORCH = os.path.dirname(torch.__file__) + os.sep
# The files that a test on a size passes through, on its way from whoever asks.
_PLUMBING = (torch.__file__, sys.modules[SymNode.__module__].__file__, symbolic_shapes.__file__, __file__)
# Showing that n conditions make no difference takes 2^n - 1 more traces.
_MOST_HARMLESS = 3


def _is_asked_by_pytorch() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename in _PLUMBING:
        frame = frame.f_back
    return frame is None or frame.f_code.co_filename.startswith(_TORCH)


def _answer_for_larger_sizes(shapes: ShapeEnv, test: sympy.Basic) -> sympy.Basic | None:
    """The answer to a test that only a size of 0 or 1 could change."""
    larger = ValueRanges(2, int_oo)
    ranges = tuple(
        (symbol, known & larger if shapes.backed_var_to_val.get(symbol, 0) >= 2 else known)
        for symbol in test.free_symbols
        if (known := shapes.var_to_range.get(symbol)) is not None and known.is_int
    )
    if len(ranges) < len(test.free_symbols) or shapes._maybe_evaluate_static(test) is not None:
        return None
    return shapes._maybe_evaluate_static(test, var_to_range=ranges)


@contextmanager
def sizes_from(least: int, negated: Collection[sympy.Basic] = ()) -> Iterator[list[sympy.Basic]]:
    """Yields the conditions that the module's code relies on, as a trace finds them. Those in `negated` are denied."""
    conditions: list[sympy.Basic] = []
    evaluate, make_symbol = ShapeEnv.evaluate_sym_node, symbolic_shapes.make_symbol

    def make_nonnegative_symbol(*args: Any, **assumptions: Any) -> sympy.Symbol:
        if least == 0 and assumptions.get("integer") and assumptions.get("positive"):
            assumptions = {"integer": True, "nonnegative": True}
        return make_symbol(*args, **assumptions)

    def evaluate_without_guard(shapes: ShapeEnv, node: SymNode, *args: Any, **kwargs: Any) -> sympy.Basic:
        answer = _answer_for_larger_sizes(shapes, node.expr) if node.is_bool() else None
        if answer is None:
            return evaluate(shapes, node, *args, **kwargs)
        if _is_asked_by_pytorch():
            return answer
        condition = node.expr if answer else sympy.Not(node.expr)
        if condition not in conditions:
            conditions.append(condition)
        return sympy.Not(answer) if condition in negated else answer

    with (
        _config.patch(backed_size_oblivious=least < 2),
        mock.patch.object(ShapeEnv, "_default_value_range", return_value=ValueRanges(least, int_oo)),
        mock.patch.object(symbolic_shapes, "make_symbol", make_nonnegative_symbol),
        mock.patch.object(ShapeEnv, "evaluate_sym_node", evaluate_without_guard),
    ):
        yield conditions


def _code_of(program: ExportedProgram) -> list[str]:
    return [part.code for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]


def _are_alike(a: ExportedProgram, b: ExportedProgram) -> bool:
    if _code_of(a) != _code_of(b) or a.call_spec != b.call_spec:
        return False
    return all(x is y or torch.equal(x, y) for x, y in zip(a.constants.values(), b.constants.values(), strict=True))


def trace(export: Callable[[], ExportedProgram], least: int) -> tuple[ExportedProgram, list[sympy.Basic]]:
    """The program, and the conditions on sizes that must hold for it to be right.

    A condition is left out if denying it gives the same program, as `n > 1 and is_causal` does when that is false.
    """
    with sizes_from(least) as conditions:
        program = export()

    def makes_no_difference(negated: list[sympy.Basic]) -> bool:
        try:
            with sizes_from(least, negated) as asked:
                other = export()
        except Exception:
            return False
        return set(asked) <= set(conditions) and _are_alike(program, other)

    harmless: list[sympy.Basic] = []
    for condition in conditions:
        others = (group for count in range(len(harmless) + 1) for group in itertools.combinations(harmless, count))
        if len(harmless) < _MOST_HARMLESS and all(makes_no_difference([condition, *group]) for group in others):
            harmless.append(condition)
    return program, [condition for condition in conditions if condition not in harmless]
