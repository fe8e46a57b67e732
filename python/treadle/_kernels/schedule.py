"""Schedules. The compiler checks and applies each step; this names the loops, and records the trace."""

from __future__ import annotations

import inspect
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from typing import Any, TypeVar

from treadle._error import Error, as_integer, quoted
from treadle._graphs.attributes import decode_attributes
from treadle._graphs.expr import Expr, from_size, loop_variable, to_index
from treadle._graphs.tensor import Tensor
from treadle._kernels.intrinsic import Intrinsic
from treadle._kernels.kernel import Kernel
from treadle._kernels.loop_boxes import nested_boxes
from treadle._kernels.trace import Trace
from treadle._native import native

_Option = TypeVar("_Option")

# The arguments of each step of a trace, in the order in which the compiler takes them.
_STEPS = {
    "split": ("loop", "factor"),
    "fuse": ("loop", "inner"),
    "reorder": ("loops",),
    "parallel": ("loop",),
    "vectorize": ("loop",),
    "unroll": ("loop",),
    "bind": ("loop", "axis", "atomic"),
    "peel": ("loop", "first", "last"),
    "inline": ("stage",),
    "compute_at": ("stage", "loop"),
    "reverse_compute_at": ("stage", "loop"),
    "stage": ("stage", "buffer", "layout", "loop"),
    "decompose_reduction": ("stage", "loop"),
    "rfactor": ("loop",),
    "tensorize": ("loop", "intrinsic"),
}


class Loop:
    """A handle on a loop, valid until a step consumes it. Where a name is unique, a step takes that instead."""

    __module__ = "treadle"

    def __init__(self, var: native.Expr, extent: native.Expr, mark: str) -> None:
        """Private."""
        self._var = var
        self.name: str = var.text
        self.extent: Any = from_size(extent)
        self.is_reduction = mark == "reduction"

    def __repr__(self) -> str:
        return f"<loop {self.name} in range({self.extent})>"


def _name(tensor: Tensor | str) -> str:
    return tensor.name if isinstance(tensor, Tensor) else str(tensor)


def _digit(expr: Expr, axes: list[Expr]) -> list[int]:
    """`axis // divisor % modulus` as [axis, divisor, modulus]."""
    numbers = {"%": 0, "/": 1}
    for op in numbers:
        if expr.op == op and expr.args[1].op == "const":
            expr, numbers[op] = expr.args[0], expr.args[1]._expr.value
    for position, axis in enumerate(axes):
        if axis.same_as(expr):
            return [position, numbers["/"], numbers["%"]]
    raise Error("stage: each result of an index map must have the form i, i // a, i % b or i // a % b")


class Schedule:
    """One kernel's loops, and the steps that rewrite them. No step changes the result; an illegal one is a `td.Error`.

    A kernel has a stage for each tensor that it computes. A stage is given by its name, or by its tensor.
    """

    __module__ = "treadle"

    def __init__(self, schedule: native.Schedule, target: str) -> None:
        """Private: `td.compile` hands one to your function."""
        self._schedule, self._target = schedule, target
        self._steps: list[dict[str, Any]] = []
        self._options: dict[str, list[str]] = {}

    @property
    def name(self) -> str:
        """The name of the kernel."""
        return str(self._schedule.name)

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that the kernel's ops carry, such as those from `with_attrs`."""
        return decode_attributes(self._schedule.attributes)

    @property
    def stages(self) -> list[str]:
        """The names of the kernel's stages: one for each tensor that it computes."""
        return [name for name, _, _ in self._schedule.stages]

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return Trace(self._steps)

    def loops(self, stage: Tensor | str | None = None) -> tuple[Loop, ...]:
        """A stage's loops, outermost first. The default is the stage with the most loops."""
        stages = self._schedule.stages
        index = None if stage is None else self._schedule.stage_named(_name(stage))
        _, loops, _ = max(reversed(stages), key=lambda s: len(s[1])) if index is None else stages[index]
        return tuple(self._handle(var) for var, _, _, _ in loops)

    def choose(self, name: str, options: Iterable[_Option]) -> _Option:
        """One of the options: the first, unless tuning picked another. Each is a number, a string or a tuple."""
        listed = list(options) if isinstance(options, Iterable) and not isinstance(options, str | Set) else []
        if not listed:
            raise Error(f"choose({name}): the options must be a list with at least one, not {options!r}")
        try:
            by_text = {o if isinstance(o, str) else json.dumps(o, default=operator.index): o for o in listed}
        except TypeError:
            raise Error(f"choose({name}): an option is a number, a string or a tuple of those; got {listed}") from None
        if self._options.setdefault(str(name), list(by_text)) != list(by_text):
            raise Error(f"choose({name}): that name already has other options")
        return by_text[self._schedule.choose(str(name), list(by_text))]

    def split(self, loop: Loop | str, factor: int) -> tuple[Loop, Loop]:
        """Returns the outer loop, and the inner one of `factor` iterations."""
        outer, inner = self._step("split", self._place(loop), as_integer(factor, "the factor"))
        return self._handle(outer), self._handle(inner)

    def fuse(self, outer: Loop | str, *inner: Loop | str) -> Loop:
        """Joins loops that are directly inside each other."""
        with self._atomically():
            for loop in inner:
                outer = self._handle(self._step("fuse", self._place(outer), self._place(loop)))
            return self._find(self._place(outer))

    def reorder(self, *loops: Loop | str) -> None:
        """Puts these loops in this order, in the places that they hold now."""
        self._step("reorder", [self._place(loop) for loop in loops])

    def parallel(self, loop: Loop | str) -> None:
        """Shares a loop's iterations among threads. They must be independent."""
        self._step("parallel", self._place(loop))

    def vectorize(self, loop: Loop | str) -> None:
        """Runs a loop's iterations in the lanes of vectors."""
        self._step("vectorize", self._place(loop))

    def unroll(self, loop: Loop | str) -> None:
        """Writes out a loop's body once for each iteration."""
        self._step("unroll", self._place(loop))

    def bind(self, loop: Loop | str, axis: str, *, atomic: bool = False) -> None:
        """Gives a loop's iterations to a GPU's blocks or threads: "blockIdx.x" to "threadIdx.z".

        With `atomic` it may be a reduction, whose terms then join the result in any order.
        """
        self._step("bind", self._place(loop), str(axis), bool(atomic))

    def peel(self, loop: Loop | str, *, first: int = 0, last: int = 0) -> None:
        """Runs the first and the last iterations as loops of their own, so that guards vanish from the rest."""
        self._step("peel", self._place(loop), as_integer(first, "first"), as_integer(last, "last"))

    def inline(self, stage: Tensor | str) -> None:
        """Substitutes an elementwise stage into those that read it."""
        self._step("inline", _name(stage))

    def compute_at(self, stage: Tensor | str, loop: Loop | str) -> None:
        """Computes, in each iteration of a consumer's loop, the part of `stage` that the iteration reads."""
        self._step("compute_at", _name(stage), self._place(loop))

    def reverse_compute_at(self, stage: Tensor | str, loop: Loop | str) -> None:
        """Computes, in each iteration of a producer's loop, the part of `stage` whose input is then finished."""
        self._step("reverse_compute_at", _name(stage), self._place(loop))

    def stage(
        self, tensor: Tensor | str, *, at: Loop | str | None = None, index_map: Callable[..., Any] | None = None
    ) -> str:
        """Works on a copy of a tensor, made (or for a result, written back) in each iteration of `at`, or else once.

        `index_map` gives the copy's indices from the tensor's: `lambda k, j: (j // 16, k, j % 16)`. A constant with no
        `at` is copied at compile time. Returns the name of the stage that copies.
        """
        name, place = _name(tensor), None if at is None else self._place(at)
        users = [(stage, b) for stage, _, buffers in self._schedule.stages for b in buffers if b.name == name]
        if not users:
            known = dict.fromkeys(b.name for _, _, buffers in self._schedule.stages for b in buffers)
            raise Error(f'stage({name}): kernel "{self.name}" uses only {quoted(known)}')
        user, buffer = min(users, key=lambda u: (place is not None and u[0] != place[0], u[0] == name))
        layout = []
        if index_map is not None:
            axes = [loop_variable("i") for _ in buffer.shape]
            try:
                inspect.signature(index_map).bind(*axes)
            except TypeError:
                raise Error(f"stage({name}): the index map must take {len(axes)} indices") from None
            mapped = index_map(*axes)
            layout = [_digit(to_index(e), axes) for e in (mapped if isinstance(mapped, tuple | list) else [mapped])]
        return str(self._step("stage", user, name, layout, place))

    def decompose_reduction(self, stage: Tensor | str, loop: Loop | str) -> None:
        """Sets a reduction's accumulators before `loop`, instead of directly before its first reduction loop."""
        self._step("decompose_reduction", _name(stage), self._place(loop))

    def rfactor(self, loop: Loop | str) -> str:
        """Makes a reduction loop independent: each iteration keeps a partial result. Returns their stage's name."""
        return str(self._step("rfactor", self._place(loop)))

    def tensorize(self, loop: Loop | str, intrinsic: Intrinsic) -> None:
        """Replaces `loop`, and those inside it, by an intrinsic that computes the same."""
        if not isinstance(intrinsic, Intrinsic):
            raise Error(f"tensorize needs a td.Intrinsic, but got {type(intrinsic).__name__}")
        self._step("tensorize", self._place(loop), intrinsic.name, intrinsics=[intrinsic])

    def replay(self, trace: Trace, *, intrinsics: Iterable[Intrinsic] = ()) -> None:
        """Applies a trace's steps, all or none. It names intrinsics, so those have to be given again."""
        known = list(intrinsics)
        with self._atomically():
            for number, step in enumerate(trace._steps, 1):
                try:
                    self._step(step["op"], *(step[key] for key in _STEPS[step["op"]]), intrinsics=known)
                except Error as error:
                    raise Error(f"step {number} of the trace: {error}") from None
                except (TypeError, KeyError, ValueError, IndexError):
                    raise Error(f"step {number} of the trace is not valid: {step}") from None

    def text(self, *, checks: bool = False, exact: bool = False) -> str:
        """The loops as `print` shows them. `checks` adds the run-time checks; `exact` gives the IR unabridged."""
        return Kernel(self._schedule.build()).text(checks=checks, exact=exact)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return nested_boxes(self.text())

    def _report(self) -> str:
        return self._schedule.report(self._target)

    @contextmanager
    def _atomically(self) -> Iterator[None]:
        before = self._schedule.copy(), list(self._steps)
        try:
            yield
        except Error:
            self._schedule, self._steps = before
            raise

    def _own_loops(self) -> Iterator[tuple[list[Any], Loop]]:
        """Each with its place: the first stage that owns it, its position there, and its name."""
        seen: list[Any] = []
        for stage, loops, _ in self._schedule.stages:
            for position, (var, extent, mark, is_borrowed) in enumerate(loops):
                if not is_borrowed and not any(var.same(other) for other in seen):
                    seen.append(var)
                    yield [stage, position, var.text], Loop(var, extent, mark)

    def _handle(self, var: native.Expr) -> Loop:
        return next(loop for _, loop in self._own_loops() if loop._var.same(var))

    def _place(self, loop: Loop | str) -> list[Any]:
        places = [
            place
            for place, own in self._own_loops()
            if (own._var.same(loop._var) if isinstance(loop, Loop) else own.name == loop)
        ]
        if len(places) > 1:
            raise Error(
                f'the stages {quoted(place[0] for place in places)} each have a loop "{loop}"; take it from s.loops'
            )
        if not places:
            names = ", ".join(own.name for _, own in self._own_loops())
            raise Error(f'kernel "{self.name}" has no loop "{getattr(loop, "name", loop)}"; its loops are {names}')
        return places[0]

    def _find(self, place: Any) -> Loop:
        for own_place, loop in self._own_loops():
            if own_place == place:
                return loop
        stage, position, name = place
        raise Error(f'kernel "{self.name}" has no loop "{name}" at position {position} of a stage "{stage}"')

    def _step(self, op: str, *values: Any, intrinsics: Iterable[Intrinsic] = ()) -> Any:
        """Applies a step that is given as a trace holds it, and records it."""

        def resolve(key: str, value: Any) -> Any:
            if key in ("loop", "inner") and value is not None:
                return self._find(value)._var
            if key == "loops":
                return [self._find(place)._var for place in value]
            if key == "intrinsic":
                for intrinsic in intrinsics:
                    if intrinsic.name == value:
                        return intrinsic._intrinsic
                raise Error(f'it needs the intrinsic "{value}"; pass that to replay')
            return self._schedule.stage_named(value) if key == "stage" else value

        if op == "vectorize" and self._find(values[0]).is_reduction:
            raise Error(f'vectorize({values[0][2]}): loop "{values[0][2]}" is a reduction; use rfactor first')
        if op == "bind" and not native.has_gpu(self._target):
            raise Error(
                f"bind({values[0][2]}, {values[1]}): the target is a CPU, which has no {values[1]}; use parallel"
            )
        arguments = dict(zip(_STEPS[op], values, strict=True))
        result = getattr(self._schedule, op)(*(resolve(key, value) for key, value in arguments.items()))
        self._steps.append({"op": op, **arguments})
        return result
