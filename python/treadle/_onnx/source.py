"""The forms in which an ONNX model can be given."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

from treadle._error import Error, as_path
from treadle._native import native

if TYPE_CHECKING:
    import onnx

OnnxModel: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"


def onnx_source(source: OnnxModel) -> native.OnnxSource:
    if isinstance(source, str | os.PathLike):
        return native.OnnxSource.from_path(as_path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return native.OnnxSource.from_bytes(bytes(source))
    if type(source).__name__ == "ModelProto":
        try:
            return native.OnnxSource.from_bytes(source.SerializeToString())
        except Exception as error:
            raise Error(f"cannot serialize the model ({error}); save one over 2 GB, and give its path") from error
    raise Error(
        f"cannot compile a {type(source).__name__}; "
        "a source is an ONNX file's path, its bytes, an onnx.ModelProto, a torch.export.ExportedProgram "
        "or a treadle.Graph" + ("; give a module to td.from_torch" if hasattr(source, "state_dict") else "")
    )
