"""Generated code calls a bound method: from an element's definition, and from a pass that names a scheduled loop."""

import numpy as np
import treadle as td


class Log:
    def __init__(self) -> None:
        self.seen: list[tuple[int, ...]] = []

    def note(self, *values: int) -> None:
        self.seen.append(values)


def schedule(s: td.Schedule) -> None:
    i, j, _k = s.loops("y")
    _outer, inner = s.split(i, 2)
    s.fuse(inner, j)


def run(*, trace: bool) -> list[tuple[int, ...]]:
    log = Log()
    x = td.input("x", (4, 3, 4), "float32")
    y = td.compute((4, 3, 4), lambda i, j, k: x[i, j, k] + td.call(log.note, i, dtype="float32"), name="y")

    def trace_stores(kernel: td.ir.Kernel) -> td.ir.Kernel:
        outer, fused = kernel.loop("i.outer").var, kernel.loop("i.inner.j").var
        return kernel.rewrite(td.ir.Store, lambda _store: td.ir.Evaluate(td.call(log.note, outer, fused)))

    model = td.compile(td.Graph([x], [y]), schedule=schedule, passes=[trace_stores] if trace else [])
    model(np.ones((4, 3, 4), np.float32))
    return log.seen


if __name__ == "__main__":
    print("i, from the definition:", run(trace=False))
    print("(i.outer, i.inner.j), from the pass:", run(trace=True))
