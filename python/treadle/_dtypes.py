"""Dtypes by name, and PyTorch's rules for mixing them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from treadle._error import Error

if TYPE_CHECKING:
    import torch

DTypeLike: TypeAlias = "str | type | np.dtype[Any] | torch.dtype"

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
HALVES = FLOATS[:2]


def dtype_name(dtype: DTypeLike) -> str:
    """Takes a name, or a dtype of NumPy or PyTorch."""
    name = str(dtype).removeprefix("torch.")
    if name != "bfloat16" and dtype is not None:
        try:
            name = np.dtype(name if type(dtype).__module__ == "torch" else dtype).name
        except TypeError:
            raise Error(f"unknown dtype {dtype!r}") from None
    if name not in ("bool", *INTEGERS, *FLOATS):
        raise Error(f"the dtype {name} is not supported")
    return name


def category(dtype: str) -> int:
    return 2 if dtype in FLOATS else int(dtype != "bool")


def _promote(a: str, b: str) -> str:
    if a == b or category(a) != category(b):
        return max(a, b, key=category)
    if a in FLOATS:
        return "float64" if "float64" in (a, b) else "float32"
    promoted: str = np.promote_types(a, b).name
    if promoted not in INTEGERS:
        raise Error(f"no integer type holds both {a} and {b}; convert one with astype")
    return promoted


def result_dtype(tiers: Iterable[list[str]]) -> str:
    """A later tier (0-d tensors, then Python numbers) matters only if it is of a higher category."""
    return max((reduce(_promote, tier) for tier in tiers if tier), key=category)


def accumulator(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype
