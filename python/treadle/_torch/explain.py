"""`td.explain` of a module: one call under `torch.compile`, with an account of who ran each op."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch._dynamo import exc as dynamo_errors
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.utils._python_dispatch import TorchDispatchMode

from treadle._torch import reports
from treadle._torch.backend import backend
from treadle._torch.partition import is_operation


class Explanation(str):
    """The text, with its figures."""

    compiled: int  # How many operations ran in compiled code.
    total: int
    share: float  # `compiled / total`, or 1 if there were none.
    parts: int  # How many compiled parts they ran in.


@dataclass(frozen=True)
class _GraphBreak:
    kind: str
    explanation: str
    frames: tuple[tuple[str, int], ...]  # Files and lines, outermost first.


@contextmanager
def _collecting_graph_breaks() -> Iterator[list[_GraphBreak]]:
    breaks: list[_GraphBreak] = []
    explanations: dict[str, str] = {}  # The last for each kind. An exception has it only inside a page of advice.
    log, compose = InstructionTranslatorBase.log_graph_break, dynamo_errors.format_graph_break_message

    def note_explanation(kind: str, context: str, explanation: str, *rest: Any, **named: Any) -> Any:
        explanations[kind] = explanation.strip().partition("\n")[0]
        return compose(kind, context, explanation, *rest, **named)

    def collect(translator: InstructionTranslatorBase, code_options: Any, reason: str, exc: Exception) -> None:
        stack = getattr(exc, "real_stack", None) or torch._guards.TracingContext.extract_stack()
        frames = [(frame.filename, frame.lineno) for frame in stack]
        frames = frames or [(code_options["co_filename"], code_options["co_firstlineno"])]
        kind = getattr(exc, "gb_type", None) or str(exc).partition("\n")[0]
        found = _GraphBreak(kind, explanations.get(kind) or kind, tuple(frames))
        if not getattr(exc, "logged", False) and found not in breaks:
            breaks.append(found)
        log(translator, code_options, reason, exc)

    with (
        mock.patch.object(InstructionTranslatorBase, "log_graph_break", collect),
        mock.patch.object(dynamo_errors, "format_graph_break_message", note_explanation),
    ):
        yield breaks


def _frames_of_the_call() -> list[FrameType]:
    """Those inside `explain`, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not explain.__code__:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _cause_of(frames: Sequence[FrameType], breaks: Sequence[_GraphBreak]) -> _GraphBreak | None:
    """The graph break that keeps these frames eager: one on the same line, or else in the same function."""
    for frame in frames:
        file = frame.f_code.co_filename
        for lines in ({frame.f_lineno}, {line for _, _, line in frame.f_code.co_lines()}):
            for each in breaks:
                if any(own == file and line in lines for own, line in each.frames):
                    return each
    return None


def _place_of(frames: Sequence[FrameType]) -> str:
    owners = (frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward")
    modules = (x for x in owners if isinstance(x, torch.nn.Module) and not isinstance(x, torch.fx.GraphModule))
    module = next(modules, None)
    line = reports.place_of([(frame.f_code.co_filename, frame.f_lineno) for frame in reversed(frames)])
    return line if module is None else f" in {type(module).__name__}{line}"


class _EagerOps(TorchDispatchMode):  # type: ignore[misc]
    """Notes the ops that PyTorch runs outside of the back end's programs."""

    supports_higher_order_operators = True

    def __init__(self, tally: reports.Tally, breaks: Sequence[_GraphBreak]) -> None:
        super().__init__()
        self._tally, self._breaks = tally, breaks

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if is_operation(op):
            frames = _frames_of_the_call()
            cause = _cause_of(frames, self._breaks)
            reason = "TorchDynamo did not capture them" + (f" ({cause.kind})" if cause else "")
            self._tally.left[reports.LeftOp(str(op), self._tally.why_eager or reason, _place_of(frames))] += 1
        return op(*args, **(kwargs or {}))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _explanation(tally: reports.Tally, breaks: Sequence[_GraphBreak]) -> Explanation:
    total = tally.compiled + sum(tally.left.values())
    share = tally.compiled / total if total else 1.0
    # Rounded down, so that 100% means all.
    percent = (1000 * tally.compiled // total if total else 1000) / 10
    lines = [
        f"Treadle compiled {tally.compiled} of {_counted(total, 'operation')} ({percent:g}%), "
        f"in {_counted(len(tally.parts), 'part')}."
    ]
    groups: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for left, count in tally.left.items():
        groups[left.reason][left.place][left.op] += count
    for reason, places in groups.items():
        lines.append(f"Left to PyTorch, since {reason}:")
        for place, ops in places.items():
            listed = (op if count == 1 else f"{op} ({count} times)" for op, count in ops.most_common())
            lines.append(f"  {reports.names(listed)}{place}")
    lines += ["TorchDynamo broke the graph:"] if breaks else []
    lines += dict.fromkeys(f"  {each.explanation.rstrip('.')}{reports.place_of(each.frames)}" for each in breaks)
    explanation = Explanation("\n".join(lines))
    explanation.compiled, explanation.total, explanation.share = tally.compiled, total, share
    explanation.parts = len(tally.parts)
    return explanation


def explain(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> Explanation:
    tally = reports.Tally()
    token = reports.current_tally.set(tally)
    # TorchDynamo gives its reasons only as it traces, which it does not do again for code that it has seen.
    torch.compiler.reset()
    try:
        compiled = torch.compile(function, backend=backend)
        with torch.no_grad(), _collecting_graph_breaks() as breaks, _EagerOps(tally, breaks):
            compiled(*args, **kwargs)
    finally:
        reports.current_tally.reset(token)
        torch.compiler.reset()
    return _explanation(tally, breaks)
