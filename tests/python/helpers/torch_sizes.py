"""Comparing one compile with eager mode at several sizes."""

import torch
from torch_support import all_dynamic, check, traced


def check_at_sizes(function, arguments, *cases):
    """`arguments(*case)` makes the tensors of a case. The first is traced, with every dimension symbolic."""
    example = arguments(*cases[0])
    model = traced(function, *example, dynamic_shapes=all_dynamic(*example))
    for case in cases:
        given = arguments(*case)
        with torch.no_grad():
            expected = function(*given)
        try:
            check(model(*given), expected)
        except AssertionError as error:
            raise AssertionError(f"at {case}: {error}") from None
