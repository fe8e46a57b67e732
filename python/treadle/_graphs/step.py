"""How tensors remember where they came from.

Each op call is a step: it builds a fragment of a graph, and so checks its operands at once. `assemble` replays the
steps that some outputs need into one graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from treadle._error import Error
from treadle._native import native

_serials = itertools.count()
_open: ContextVar[Step | None] = ContextVar("open_step", default=None)


class Step:
    def __init__(self, needs: Iterable[object] = ()) -> None:
        self.serial = next(_serials)
        self.needs: set[Step] = set()
        self.builder: native.Builder  # Only while the step is open.
        self.fragment: native.Graph | None = None
        self.input: native.Value | None = None  # If the step only declares an input.
        self.rename: tuple[native.Value, str] | None = None
        self.tag: tuple[native.Value, dict[str, str]] | None = None
        self.depend_on(needs)

    def depend_on(self, sources: Iterable[object]) -> None:
        self.needs.update(source for source in sources if isinstance(source, Step) and source is not self)


@contextmanager
def open_step(op: str, name: str | None = None) -> Iterator[Step]:
    """Ops that an op calls join its step."""
    if outer := _open.get():
        yield outer
        return
    step = Step()
    step.builder = native.Builder(op, name or op)
    token = _open.set(step)
    try:
        yield step
        step.fragment = step.builder.finish_fragment()
        step.serial = next(_serials)
    except Error as error:
        place = op if name is None else f'{op} "{name}"'
        raise Error(f"{place}: {error}").with_traceback(error.__traceback__) from None
    finally:
        del step.builder
        _open.reset(token)


def needed_steps(steps: Iterable[Step]) -> list[Step]:
    """These and all that they need, in order."""
    needed: set[Step] = set()
    pending = list(steps)
    while pending:
        if (step := pending.pop()) not in needed:
            needed.add(step)
            pending += step.needs
    return sorted(needed, key=lambda step: step.serial)


def assemble(
    inputs: list[native.Value], outputs: list[tuple[str, native.Value]], steps: Iterable[Step], metadata: dict[str, str]
) -> native.Graph:
    """The native graph from these native values, which `steps` and the steps that they need made."""
    ordered = needed_steps(steps)
    builder = native.Builder("graph", "graph")
    replay = native.Replay(builder)
    for value in inputs:
        replay.add_input(value)
    for step in ordered:
        if step.rename:
            replay.rename(*step.rename)
    for step in ordered:
        if step.fragment:
            replay.run(step.fragment)
        if step.tag:
            builder.tag(replay.value(step.tag[0]), step.tag[1])
    return builder.finish([(name, replay.value(value)) for name, value in outputs], metadata)
