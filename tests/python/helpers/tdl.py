"""Reads and writes .tdl files, from docs/format.md alone."""

import struct
from dataclasses import dataclass

import numpy as np
from treadle import _runtime

HEADER, ENTRY, PIECE = struct.Struct("<8s5Q"), struct.Struct("<7Q"), struct.Struct("<3Q")


@dataclass
class Build:
    abi_version: int
    signature: bytes
    code: bytes
    weights: list[bytes]


def xxh3(data):
    return _runtime.checksum(np.frombuffer(data, np.uint8))


def checksum_of(piece):
    return xxh3(b"".join(struct.pack("<Q", xxh3(piece[i : i + (8 << 20)])) for i in range(0, len(piece), 8 << 20)))


def read(data):
    _, version, *_, count = HEADER.unpack_from(data)
    builds = []
    for i in range(count):
        entry = ENTRY.unpack_from(data, HEADER.size + i * (64 if version == 1 else ENTRY.size))
        signature, code, last = (data[entry[j] : entry[j] + entry[j + 1]] for j in (1, 3, 5))
        pieces = [last] if version == 1 else [data[at : at + size] for at, size, _ in PIECE.iter_unpack(last)]
        builds.append(Build(entry[0], signature, code, pieces))
    return builds


def write(builds, version=2):
    start = HEADER.size + len(builds) * ENTRY.size
    end = start + sum(len(build.signature + build.code) + len(build.weights) * PIECE.size for build in builds)
    front = end + -end % 4096
    entries, parts, weights, places = b"", b"", b"", {}
    for build in builds:
        for piece in build.weights:
            if piece not in places:
                weights += bytes(-len(weights) % 64)
                places[piece] = front + len(weights)
                weights += piece
        listed = b"".join(PIECE.pack(places[piece], len(piece), checksum_of(piece)) for piece in build.weights)
        extents = []
        for part in (build.signature, build.code, listed):
            extents += [start + len(parts), len(part)]
            parts += part
        entries += ENTRY.pack(build.abi_version, *extents)
    checked = struct.pack("<3Q", front, front + len(weights), len(builds)) + entries + parts + bytes(front - end)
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
