"""Scans: running sums, any associative function, and any recurrence."""

from typing import Any

import numpy as np
import treadle as td


@td.jit
def positions(mask: Any) -> Any:
    """As in DETR's position encoding: how many real pixels lie above each, and to its left."""
    return td.cumsum(mask, axis=0, dtype="float32"), td.cumsum(mask, axis=1, dtype="float32")


@td.jit
def drawdown(prices: Any) -> Any:
    return td.associative_scan(td.maximum, prices) - prices


@td.jit
def decayed_sums(decay: Any, x: Any) -> Any:
    """h[t] = decay[t] * h[t - 1] + x[t]. Such steps compose, so they run on vectors and threads."""
    return td.associative_scan(lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), (decay, x))[1]


@td.jit
def recurrent_layer(xs: Any, weight: Any) -> Any:
    """Steps that do not compose run in order, in compiled code."""

    def step(state: Any, x: Any) -> Any:
        state = td.tanh(state @ weight + x)
        return state, state

    return td.scan(step, td.zeros(xs.shape[1:], xs.dtype), xs)[1]


def main() -> None:
    print("Positions:", [p.tolist() for p in positions(np.array([[True, True], [True, False]]))])
    print("Drawdown:", drawdown(np.array([3, 5, 4, 6, 1])).tolist())
    print("Decayed sums:", decayed_sums(np.full(4, 0.5), np.full(4, 8.0)).tolist())
    print("States:", recurrent_layer(np.ones((3, 1)), np.full((1, 1), -1.0)).ravel().round(3).tolist())


if __name__ == "__main__":
    main()
