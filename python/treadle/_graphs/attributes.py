"""Attributes are strings in the compiler and in ONNX's metadata, and Python values for users."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from treadle._error import Error

_ENCODED = "\x01"  # Marks a string that holds a value as JSON.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,18})(?P<real>(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")


class _Spelled:
    """ONNX cannot say whether "8" means a number or a label. So this number also equals its text, and prints as it."""

    text: str

    def __eq__(self, other: object) -> bool:
        return self.text == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return self.text != other if isinstance(other, str) else super().__ne__(other)

    def __hash__(self) -> int:
        return super().__hash__()

    def __str__(self) -> str:
        return self.text


class _Integer(_Spelled, int):
    pass


class _Real(_Spelled, float):
    pass


def _encode(value: object) -> str:
    return value if isinstance(value, str) and not _NUMBER.fullmatch(value) else _ENCODED + json.dumps(value)


def _decode(text: str) -> Any:
    if text.startswith(_ENCODED):
        return json.loads(text[1:])
    if not (match := _NUMBER.fullmatch(text)):
        return text
    number = _Real(text) if match["real"] else _Integer(text)
    number.text = text
    return number


def encode_attributes(attributes: Mapping[str, object]) -> dict[str, str]:
    try:
        return {key: _encode(value) for key, value in attributes.items()}
    except (TypeError, ValueError) as error:
        raise Error(f"an attribute must be a string, or a value that JSON can hold: {error}") from None


def decode_attributes(attributes: Mapping[str, str]) -> dict[str, Any]:
    return {key: _decode(text) for key, text in attributes.items()}
