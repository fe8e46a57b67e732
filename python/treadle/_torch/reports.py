"""Telling what the back end leaves to PyTorch: in a warning, and to `td.explain`."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
# A reason that holds for more ops than this is not about any one of them.
_MOST_NAMED = 8


@dataclass(frozen=True)
class LeftOp:
    op: str
    reason: str
    place: str  # As `place_of` gives it.


@dataclass
class Tally:
    """What has run while `td.explain` watches."""

    compiled: int = 0
    parts: set[object] = field(default_factory=set)
    left: Counter[LeftOp] = field(default_factory=Counter)
    why_eager: str | None = None  # Set while the back end runs a whole graph in PyTorch.


current_tally: ContextVar[Tally | None] = ContextVar("current_tally", default=None)
_warned: set[object] = set()


def place_of(frames: Sequence[tuple[str, object]]) -> str:
    """The end of a sentence. Of these files and lines, outermost first, it names the last that is the user's."""
    own = [(file, line) for file, line in frames if not file.startswith((*_LIBRARIES, "<"))]
    return f", at {own[-1][0]}:{own[-1][1]}" if own else ""


def place_in_trace(stack_trace: str | None) -> str:
    return place_of(re.findall(r'File "(.+)", line (\d+)', stack_trace or ""))


def note_compiled(part: object, operations: int) -> None:
    if tally := current_tally.get():
        tally.compiled += operations
        tally.parts.add(part)


def note_left(ops: Iterable[LeftOp]) -> None:
    if tally := current_tally.get():
        tally.left.update(ops)


@contextmanager
def noting_its_own_ops() -> Iterator[None]:
    """`td.explain` sees each op that PyTorch runs. In here it does not, as a program says itself what it ran."""
    if current_tally.get() is None:
        yield
        return
    with _disable_current_modes():
        yield


@contextmanager
def in_eager_mode(reason: str) -> Iterator[None]:
    """Gives `td.explain` the reason for the ops that it sees in here."""
    tally = current_tally.get() or Tally()
    tally.why_eager = reason
    try:
        yield
    finally:
        tally.why_eager = None


def names(ops: Iterable[str]) -> str:
    ops = list(ops)
    return ", ".join(ops[:_MOST_NAMED]) + (f" and {len(ops) - _MOST_NAMED} more" if len(ops) > _MOST_NAMED else "")


def _warn(message: str, subjects: set[object]) -> None:
    if not subjects <= _warned and current_tally.get() is None:
        warnings.warn(message, stacklevel=2)
        _warned.update(subjects)


def warn_of_graph(reason: str) -> None:
    _warn(f"Treadle leaves a part of the model to PyTorch: {reason}", {reason})


def warn_of_ops(left: Iterable[LeftOp]) -> None:
    """Once for each op, however many graphs have it, and whatever sizes a reason names."""
    ops: dict[str, dict[str, None]] = defaultdict(dict)
    for each in left:
        if each.op not in _warned:
            ops[each.reason][each.op] = None
    listed = "; ".join(f"{names(own)} ({reason})" for reason, own in ops.items())
    message = f"Treadle leaves these ops to PyTorch: {listed}. td.explain(module, *args) says where they are"
    _warn(message, {op for own in ops.values() for op in own})


def forget_warnings() -> None:
    _warned.clear()
