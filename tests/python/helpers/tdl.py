"""Reads and writes .tdl files, from docs/format.md alone."""

import struct
from dataclasses import dataclass

import numpy as np
from treadle import _runtime

HEADER, ENTRY = struct.Struct("<8s5Q"), struct.Struct("<8Q")


@dataclass
class Build:
    abi_version: int
    signature: bytes
    code: bytes
    weights: bytes


def xxh3(data):
    return _runtime.checksum(np.frombuffer(data, np.uint8))


def read(data):
    entries = [ENTRY.unpack_from(data, HEADER.size + i * ENTRY.size) for i in range(HEADER.unpack_from(data)[-1])]
    return [Build(e[0], *(data[e[i] : e[i] + e[i + 1]] for i in (1, 3, 5))) for e in entries]


def write(builds, version=1):
    start = HEADER.size + len(builds) * ENTRY.size
    parts = b"".join(build.signature + build.code for build in builds)
    parts += bytes(-(start + len(parts)) % 4096)
    front, entries, weights = start + len(parts), b"", b""
    for build in builds:
        weights += bytes(-len(weights) % 4096)
        blocks = [build.weights[i : i + (8 << 20)] for i in range(0, len(build.weights), 8 << 20)]
        checksum = xxh3(b"".join(struct.pack("<Q", xxh3(block)) for block in blocks))
        code = start + len(build.signature)
        places = start, len(build.signature), code, len(build.code), front + len(weights), len(build.weights)
        entries += ENTRY.pack(build.abi_version, *places, checksum)
        start, weights = code + len(build.code), weights + build.weights
    checked = struct.pack("<3Q", front, front + len(weights), len(builds)) + entries + parts
    return b"\x89TDL\r\n\x1a\n" + struct.pack("<2Q", version, xxh3(checked)) + checked + weights


def fields(message, number):
    """The values of a field of a protocol buffer that holds text or a message."""
    rest = iter(message)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + (varint(next(rest)) << 7)

    for tag in map(varint, rest):
        size = varint(next(rest))
        value = bytes(next(rest) for _ in range(size if tag % 8 == 2 else 0))
        if tag // 8 == number:
            yield value
