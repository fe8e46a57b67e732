"""A user's schedules, passes and hooks, as the compiler takes them."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from treadle import ir
from treadle._calls import callee_of
from treadle._devices import cuda_homes
from treadle._error import Error, as_path
from treadle._expr import kernel_scope
from treadle._native import native
from treadle._schedule import Schedule
from treadle._tensor import Tensor

Path: TypeAlias = str | os.PathLike[str]
ScheduleFunction: TypeAlias = Callable[[Schedule], Any]
Schedules: TypeAlias = ScheduleFunction | Mapping[Any, ScheduleFunction] | None
Passes: TypeAlias = Iterable[Callable[[ir.Kernel], ir.Kernel]]
Hooks: TypeAlias = Mapping[Any, Callable[[Any], Any] | str] | None


def _by_name(functions: Any, what: str, *also: type) -> dict[str, Any]:
    if not isinstance(functions, Mapping) or not all(callable(f) or isinstance(f, also) for f in functions.values()):
        raise Error(f"{what} must be a dict from tensors' names to functions, not {functions!r}")
    return {key.name if isinstance(key, Tensor) else str(key): function for key, function in functions.items()}


def _scheduler(
    for_all: ScheduleFunction | None, by_name: dict[str, ScheduleFunction], has_gpu: bool
) -> Callable[[Any], Any]:
    def run(kernel: Any) -> Any:
        schedule = Schedule(kernel, has_gpu)
        for function in [for_all] if for_all else [f for name, f in by_name.items() if name in schedule.stages]:
            function(schedule)
        return schedule._schedule

    return run


def _pass(function: Any) -> tuple[str, Callable[[Any], Any]]:
    name = getattr(function, "__name__", None) or getattr(getattr(function, "func", None), "__name__", repr(function))
    if not callable(function):
        raise Error(f"a pass must be a function, not {function!r}")

    def run(kernel: Any) -> Any:
        try:
            with kernel_scope():
                result = function(ir.Kernel(kernel))
        except Exception as error:
            raise Error(
                f'the pass "{name}" raised {type(error).__name__} on kernel "{kernel.name}": {error}'
            ) from error
        if not isinstance(result, ir.Kernel):
            raise Error(f'the pass "{name}" must return a td.ir.Kernel, but it returned {type(result).__name__}')
        return result._kernel.body

    return name, run


def make_options(
    target: str,
    precision: str,
    weights: str | None,
    schedule: Schedules,
    passes: Passes,
    hooks: Hooks,
    tuning: Path | None = None,
) -> tuple[Any, bool]:
    """The native options, and whether they hold any of the user's code."""
    for_all = schedule if callable(schedule) else None
    by_name = {} if schedule is None or for_all else _by_name(schedule, "schedule, unless it is a function,")
    if not isinstance(passes, Iterable):
        raise Error(f"passes must be a list of functions, not {passes!r}")
    wrapped = [_pass(function) for function in passes]
    callees = {name: callee_of(f, False) for name, f in _by_name({} if hooks is None else hooks, "hooks", str).items()}
    scheduler = _scheduler(for_all, by_name, native.has_gpu(str(target))) if for_all or by_name else None
    words = str(precision), "" if weights is None else str(weights) or '""'
    options = native.Options(
        str(target), scheduler, list(by_name), wrapped, callees, *words, cuda_homes() if "cuda" in str(target) else []
    )
    if tuning is not None:
        options.use_records(as_path(tuning))
    return options, bool(scheduler or wrapped or callees)
