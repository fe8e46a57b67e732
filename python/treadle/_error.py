"""The one exception type, and checks of plain arguments that raise it."""

import operator
import os
from typing import Any


class Error(Exception):
    """Any failure that input can cause. The message names the place and the cause."""

    __module__ = "treadle"


def quoted(names: Any) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def as_integer(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{what} must be an integer, not {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise Error(f"{what} is out of range: {number}")
    return number


def as_path(path: Any) -> bytes:
    try:
        encoded = os.fsencode(path)
    except TypeError:
        raise Error(f"expected a path, but got {type(path).__name__}") from None
    if b"\0" in encoded:
        raise Error("a path cannot contain a NUL character")
    return encoded
