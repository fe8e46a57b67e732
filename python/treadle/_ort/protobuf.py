"""Just enough of the wire format of protocol buffers that a session needs no `onnx` package."""

import mmap
from collections.abc import Iterator

_VARINT, _FIXED64, _LENGTH, _FIXED32 = 0, 1, 2, 5


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | _LENGTH) + _varint(len(data)) + data


def _read_varint(data: bytes | mmap.mmap, at: int) -> tuple[int, int]:
    number = shift = 0
    while True:
        number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return number, at


def fields(data: bytes | mmap.mmap, message: slice) -> Iterator[tuple[int, int | slice]]:
    """Of a well-formed message: each field's number, with its value if that is a varint, and else where it lies."""
    at = message.start
    while at < message.stop:
        tag, at = _read_varint(data, at)
        if tag & 7 == _VARINT:
            value, at = _read_varint(data, at)
            yield tag >> 3, value
        else:
            size, at = _read_varint(data, at) if tag & 7 == _LENGTH else ({_FIXED64: 8, _FIXED32: 4}[tag & 7], at)
            yield tag >> 3, slice(at, at + size)
            at += size
