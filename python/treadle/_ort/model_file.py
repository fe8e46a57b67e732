"""The facts about a model's file that only a session needs. The compiler has read it, so it is well formed."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator

from treadle._ort.protobuf import fields

# The numbers of fields in onnx.proto.
_MODEL_VERSION, _GRAPH, _GRAPH_DOC_STRING, _DATA_LOCATION = 5, 7, 10, 14
# For each kind of message, the fields that lead to tensors, and the kind of each.
_TOWARDS_TENSORS = {
    "model": {_GRAPH: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}


class ModelFile:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data, self._whole = data, slice(0, len(data))

    @classmethod
    def at(cls, path: str) -> ModelFile:
        """Maps the file, so that its weights are never read."""
        with open(path, "rb") as file:
            return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _parts(self, message: slice, number: int) -> Iterator[slice]:
        return (part for found, part in fields(self.data, message) if found == number and isinstance(part, slice))

    def has_version(self) -> bool:
        return any(number == _MODEL_VERSION for number, _ in fields(self.data, self._whole))

    def graph_description(self) -> str:
        parts = [part for graph in self._parts(self._whole, _GRAPH) for part in self._parts(graph, _GRAPH_DOC_STRING)]
        return self.data[parts[-1]].decode(errors="replace") if parts else ""

    def has_external_data(self) -> bool:
        waiting = [("model", self._whole)]
        while waiting:
            kind, message = waiting.pop()
            for number, value in fields(self.data, message):
                if kind == "tensor":
                    if (number, value) == (_DATA_LOCATION, 1):
                        return True
                elif number in _TOWARDS_TENSORS[kind] and isinstance(value, slice):
                    waiting.append((_TOWARDS_TENSORS[kind][number], value))
        return False

    def save(self, path: str) -> None:
        """By renaming, so that another process which looks for the file never finds a part of it."""
        partial = f"{path}.{os.urandom(6).hex()}.partial"
        try:
            with open(partial, "xb") as file:
                file.write(self.data)
            os.replace(partial, path)
        finally:
            if os.path.exists(partial):
                os.remove(partial)
