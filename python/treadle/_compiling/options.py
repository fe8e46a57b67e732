"""The options of `td.compile`, and their form for the compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from treadle._error import Error, as_integer, as_path
from treadle._graphs.expr import kernel_scope
from treadle._graphs.tensor import Tensor
from treadle._kernels.calls import callee_of
from treadle._kernels.final_stores import FinalStores
from treadle._kernels.kernel import Kernel
from treadle._kernels.schedule import Schedule
from treadle._model import Resources
from treadle._native import native
from treadle._running.devices import cuda_homes

Path: TypeAlias = str | os.PathLike[str]
ScheduleFunction: TypeAlias = Callable[[Schedule], object]
Schedules: TypeAlias = ScheduleFunction | Mapping[Any, ScheduleFunction] | None
Targets: TypeAlias = str | Sequence[str]
Passes: TypeAlias = Iterable[Callable[[Kernel], Kernel] | FinalStores]
StatePairs: TypeAlias = Mapping[str, str] | str | None
Hooks: TypeAlias = Mapping[Any, Callable[[NDArray[Any]], object] | str] | None


def _by_name(functions: object, what: str, *also: type) -> dict[str, Any]:
    if not isinstance(functions, Mapping) or not all(callable(f) or isinstance(f, also) for f in functions.values()):
        raise Error(f"{what} must be a dict from tensors' names to functions, not {functions!r}")
    return {key.name if isinstance(key, Tensor) else str(key): function for key, function in functions.items()}


def _scheduler(
    for_all: ScheduleFunction | None, by_name: dict[str, ScheduleFunction], target: str
) -> Callable[[native.Schedule], native.Schedule]:
    def run(kernel: native.Schedule) -> native.Schedule:
        schedule = Schedule(kernel, target)
        for function in [for_all] if for_all else [f for name, f in by_name.items() if name in schedule.stages]:
            function(schedule)
        return schedule._schedule

    return run


def _pass(function: Callable[[Kernel], Kernel]) -> tuple[str, Callable[[native.Kernel], native.Stmt]]:
    name = getattr(function, "__name__", None) or getattr(getattr(function, "func", None), "__name__", repr(function))
    if not callable(function):
        raise Error(f"a pass must be a function, not {function!r}")

    def run(kernel: native.Kernel) -> native.Stmt:
        try:
            with kernel_scope():
                result = function(Kernel(kernel))
        except Exception as error:
            raise Error(
                f'the pass "{name}" raised {type(error).__name__} on kernel "{kernel.name}": {error}'
            ) from error
        if not isinstance(result, Kernel):
            raise Error(f'the pass "{name}" must return a td.ir.Kernel, but it returned {type(result).__name__}')
        return result._kernel.body

    return name, run


def _target_list(targets: object) -> str:
    names = targets if isinstance(targets, list | tuple) else [targets]
    if not names:
        raise Error("target is an empty list; it needs at least one name")
    return ",".join(map(str, names))


class Pins(NamedTuple):
    """The sizes that a caller fixes: symbols, and whole inputs."""

    dims: dict[str, int]
    shapes: dict[str, list[int]]


def pins_of(dims: Mapping[str, int] | None, shapes: Mapping[str, Sequence[int]] | None) -> Pins:
    def items(pins: object, what: str) -> Iterable[tuple[str, Any]]:
        if pins is not None and not (isinstance(pins, Mapping) and all(isinstance(name, str) for name in pins)):
            raise Error(f"{what} must be a dict with names for keys, not {pins!r}")
        return pins.items() if pins else ()

    def sizes(name: str, shape: object) -> list[int]:
        if not hasattr(shape, "__iter__"):
            raise Error(f'the shape of "{name}" must be a sequence of sizes, not {shape!r}')
        return [as_integer(size, f'each size in the shape of "{name}"') for size in shape]

    return Pins(
        {name: as_integer(size, f'dimension "{name}"') for name, size in items(dims, "dims")},
        {name: sizes(name, shape) for name, shape in items(shapes, "shapes")},
    )


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `td.compile`, as the user gave them."""

    target: Targets | None = None
    dims: Mapping[str, int] | None = None
    shapes: Mapping[str, Sequence[int]] | None = None
    precision: str = "float32"
    weights: str | None = None
    threads: int | None = None
    memory_limit: int | None = None
    schedule: Schedules = None
    passes: Passes = ()
    hooks: Hooks = None
    tuning: Path | None = None
    padding: str | None = None
    state: StatePairs = None

    def pins(self) -> Pins:
        return pins_of(self.dims, self.shapes)

    def resources(self) -> Resources:
        return Resources(self.threads, self.memory_limit)

    def for_compiler(self) -> tuple[native.Options, bool]:
        """The native options, and whether they hold any of the user's code."""
        target, schedule = _target_list("native" if self.target is None else self.target), self.schedule
        for_all = schedule if callable(schedule) else None
        by_name = {} if schedule is None or for_all else _by_name(schedule, "schedule, unless it is a function,")
        scheduler = _scheduler(for_all, by_name, target) if for_all or by_name else None

        if not isinstance(self.passes, Iterable):
            raise Error(f"passes must be a list of functions, not {self.passes!r}")
        passes, final_stores = [], {}
        for each in self.passes:
            if not isinstance(each, FinalStores):
                passes.append(_pass(each))
            elif each.tensor in final_stores:
                raise Error(f'more than one pass asks for the final stores of "{each.tensor}"; join their functions')
            else:
                final_stores[each.tensor] = each.change
        hooks = _by_name({} if self.hooks is None else self.hooks, "hooks", str)
        callees = {name: callee_of(function, False) for name, function in hooks.items()}

        weights = "" if self.weights is None else str(self.weights) or '""'
        homes = cuda_homes() if "cuda" in target else []
        options = native.Options(target, scheduler, list(by_name), passes, callees, str(self.precision), weights, homes)
        for tensor, change in final_stores.items():
            options.add_final_stores(tensor, change)
        if self.padding is not None and not isinstance(self.padding, str):
            raise Error(f'padding must be the name of an input, such as "attention_mask", not {self.padding!r}')
        options.padding = self.padding
        options.finds_state = isinstance(self.state, str) and self.state == "auto"
        pairs = {} if self.state is None or options.finds_state else self.state
        if not isinstance(pairs, Mapping) or not all(isinstance(name, str) for pair in pairs.items() for name in pair):
            raise Error(f'state must be "auto", or a dict from the names of inputs to those of outputs, not {pairs!r}')
        for past, present in pairs.items():
            options.add_state(past, present, b"")
        if self.tuning is not None:
            options.use_records(as_path(self.tuning))
        return options, bool(scheduler or passes or final_stores or callees)
