"""The one exception type, and checks of plain arguments that raise it."""

import enum
import operator
import os
from collections.abc import Iterable
from typing import Any


class Kind(enum.IntEnum):
    """What went wrong, for code that handles an error. src/support/error_kind.h describes each."""

    GENERAL = 0
    DIMENSION_MISMATCH = 1
    DEGENERATE_SIZE = 2
    DYNAMIC_RANK = 3


class Error(Exception):
    """Any failure that input can cause. The message names the place and the cause."""

    __module__ = "treadle"
    _kind = Kind.GENERAL


def error_of_kind(kind: int, message: str) -> Error:
    """The native modules raise their errors through this."""
    error = Error(message)
    error._kind = Kind(kind)
    return error


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def as_integer(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{what} must be an integer, not {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise Error(f"{what} is out of range: {number}")
    return number


def as_path(path: str | bytes | os.PathLike[str]) -> bytes:
    try:
        encoded = os.fsencode(path)
    except TypeError:
        raise Error(f"expected a path, but got {type(path).__name__}") from None
    if b"\0" in encoded:
        raise Error("a path cannot contain a NUL character")
    return encoded


def as_integers(values: object, what: str) -> list[int]:
    return [as_integer(value, what) for value in (values if isinstance(values, tuple | list) else [values])]
