"""What a session says of its model, in ONNX Runtime's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle._ort.model_file import ModelFile
from treadle._ort.values import tensor_type
from treadle._signature import TensorInfo

Shape = list[int | str | None]
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """An input or output of a session. A dimension is a size, a name, or `None`."""

    __module__ = "treadle"
    name: str
    type: str
    shape: Shape


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says of itself."""

    __module__ = "treadle"
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def read_metadata(declared: Mapping[str, Any], file: ModelFile) -> ModelMetadata:
    fields = ("producer_name", "graph_name", "domain", "description", "custom_metadata_map")
    version = declared["version"] if file.has_version() else _NO_VERSION
    return ModelMetadata(
        graph_description=file.graph_description(), version=version, **{field: declared[field] for field in fields}
    )


def _describe(name: str, dtype: str | None, shape: Shape | None, is_sequence: bool, is_optional: bool) -> NodeArg:
    kind = f"seq({tensor_type(str(dtype))})" if is_sequence else tensor_type(str(dtype))
    return NodeArg(name, f"optional({kind})" if is_optional else kind, [] if is_sequence else shape or [])


def _pinned(name: str, shape: Shape | None, dims: Mapping[str, int]) -> Shape:
    sizes = enumerate(shape or ())
    return [size if isinstance(size, int) else dims.get(size or f"{name}.{axis}", size) for axis, size in sizes]


def _merged(declared: Shape | None, inferred: Sequence[int | str], names: set[Any]) -> Shape:
    """The compiler's size takes the place of a declared name. Its name only fills a gap, if an input has that name."""
    if declared is None:
        declared = [None] * len(inferred)
    if len(declared) != len(inferred):
        return declared
    return [
        found if isinstance(found, int) or (size is None and found in names) else size
        for size, found in zip(declared, inferred, strict=True)
    ]


class Signature:
    """A session's inputs and outputs."""

    def __init__(self, declared: Mapping[str, Any], dims: Mapping[str, int], outputs: Sequence[TensorInfo]) -> None:
        """`declared` is from the file, `dims` are the pinned dimensions, and `outputs` are the compiler's."""
        defaulted = set(declared["initializers"])
        self.accepted = {
            name: _describe(name, dtype, _pinned(name, shape, dims), *kind)
            for name, dtype, shape, *kind in declared["inputs"]
        }
        self.inputs = [value for name, value in self.accepted.items() if name not in defaulted]
        self.initializers = [value for name, value in self.accepted.items() if name in defaulted]
        self.required = [value.name for value in self.inputs if not value.type.startswith("optional")]
        self._ranked = {name for name, _, shape, *_ in declared["inputs"] if shape is not None}
        names = {size for value in self.inputs for size in value.shape}
        self.outputs = [
            _describe(name, dtype or info.dtype.name, _merged(shape, info.shape, names), *kind)
            for (name, dtype, shape, *kind), info in zip(declared["outputs"], outputs, strict=True)
        ]
        self.output_dtypes = {info.name: info.dtype.name for info in outputs}

    def takes(self, name: str, value: object) -> bool:
        """False if the model has no such input, or if `value` is an array that its declaration rules out."""
        if name not in self.accepted:
            return False
        wanted = self.accepted[name]
        if not isinstance(value, np.ndarray) or not wanted.type.startswith("tensor"):
            return True
        sizes = zip(wanted.shape, value.shape, strict=False)
        has_shape = value.ndim == len(wanted.shape) and all(a == b for a, b in sizes if isinstance(a, int))
        return tensor_type(value.dtype.name) == wanted.type and (has_shape or name not in self._ranked)
