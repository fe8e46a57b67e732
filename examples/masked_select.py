"""Selecting by a mask: a shape that only the data knows."""

from typing import Any

import torch
import treadle as td


def from_smaller_ops() -> td.Graph:
    """It looks for values that are not zero, so it drops a selected zero."""
    x, mask = td.input("x", (4, 4), "float32"), td.input("mask", (4, 4), "int32")
    flat, keep = td.flatten(x), td.flatten(mask)
    kept = td.where(td.not_equal(keep, td.zeros_like(keep)), flat, td.zeros_like(flat))
    index = td.reshape(td.nonzero(kept), (-1,))
    return td.Graph([x, mask], [td.gather_elements(kept, index, axis=0)])


@td.jit
def built_in(x: Any, mask: Any) -> Any:
    return td.masked_select(x, mask)


@td.jit
def two_largest_with_places(x: Any, mask: Any) -> Any:
    """Any op takes such a result, and an empty one is fine."""
    rows, columns = td.nonzero(mask)
    order = td.argsort(x[rows, columns], descending=True)[:2]
    return rows[order], columns[order]


def main() -> None:
    x = torch.arange(16.0).reshape(4, 4)
    mask = (x % 5 == 0).int()
    print(from_smaller_ops())
    print("From smaller ops:", td.compile(from_smaller_ops())(x, mask).tolist())
    print("Built in:", built_in(x, mask).tolist())
    for each in (mask, mask * 0):
        print("Largest at:", torch.stack(two_largest_with_places(x, each), 1).tolist())


if __name__ == "__main__":
    main()
