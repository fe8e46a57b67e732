"""Instructions of the user's own."""

from collections.abc import Callable
from typing import Any

from treadle._error import Error
from treadle._graphs.step import assemble
from treadle._graphs.tensor import Tensor
from treadle._graphs.view import View
from treadle._kernels.stmt import record
from treadle._native import native


class Intrinsic:
    """Code that `Schedule.tensorize` can put in place of loops that compute what `description` does.

    `description` is one `td.compute` over `td.input` tensors. `update(out, *inputs)` gets views of the matched regions,
    with the inputs in the order in which they were declared. For a reduction, it folds into `out`, which `reset(out)`,
    if given, sets to the initial value. Each writes its code with the builder of `td.ir`, or returns a `td.call`.
    """

    __module__ = "treadle"

    def __init__(
        self, name: str, description: Tensor, *, update: Callable[..., Any], reset: Callable[..., Any] | None = None
    ) -> None:
        self.name = str(name)
        try:
            if not isinstance(description, Tensor) or description._step.fragment is None:
                raise Error("its description must come from td.compute")
            inputs = sorted((step for step in description._step.needs if step.input), key=lambda step: step.serial)
            graph = assemble(
                [step.input for step in inputs if step.input], [("out", description._value)], [description._step], {}
            )
            self._intrinsic = native.Intrinsic(self.name, graph)
            out, *operands = self._intrinsic.views
            views = [View(out, is_writable=True), *map(View, operands)]
            self._intrinsic.set_code(
                record(lambda: update(*views))[0], record(lambda: reset(views[0]))[0] if reset else None
            )
        except Error as error:
            raise Error(f'intrinsic "{name}": {error}') from None

    def __repr__(self) -> str:
        return f"<treadle.Intrinsic {self.name}>"
