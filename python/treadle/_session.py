"""A stand-in for ONNX Runtime's session."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from treadle._compile import compile, onnx_source
from treadle._error import Error, quoted

_PROVIDER = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1", "float8_e8m0fnu": "float8e8m0"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


def _describe(name: str, dtype: str | None, shape: Any, is_sequence: bool, is_optional: bool) -> NodeArg:
    kind = f"tensor({_TYPE_NAMES.get(str(dtype), str(dtype).replace('_', ''))})"
    kind = f"seq({kind})" if is_sequence else kind
    return NodeArg(name, f"optional({kind})" if is_optional else kind, [] if is_sequence else shape or [])


class InferenceSession:
    """Takes the calls of `onnxruntime.InferenceSession`. It always runs on the CPU.

    Of `sess_options`, which may be ONNX Runtime's own, only `intra_op_num_threads` counts.
    """

    __module__ = "treadle"

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
    ) -> None:
        names = [provider if isinstance(provider, str) else provider[0] for provider in providers or [_PROVIDER]]
        if _PROVIDER not in names:
            raise Error(f'the only provider is "{_PROVIDER}", but the choices given are {quoted(names)}')
        self._options = sess_options
        self._model = compile(path_or_bytes, threads=getattr(sess_options, "intra_op_num_threads", 0) or None)
        self._declared = onnx_source(path_or_bytes).declarations()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or with no names, all of them."""
        results = self._model.run(input_feed)
        if unknown := [name for name in output_names or () if name not in results]:
            raise Error(f"the model has no output {quoted(unknown)}; its outputs are {quoted(results)}")
        return [results[name] for name in output_names or self._model._output_names]

    def get_inputs(self) -> list[NodeArg]:
        return [
            _describe(*value) for value in self._declared["inputs"] if value[0] not in self._declared["initializers"]
        ]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_describe(*value) for value in self._declared["inputs"] if value[0] in self._declared["initializers"]]

    def get_outputs(self) -> list[NodeArg]:
        """What the file does not declare is what the compiler has worked out."""
        return [
            _describe(name, dtype or info.dtype.name, list(info.shape) if shape is None else shape, *kind)
            for (name, dtype, shape, *kind), info in zip(self._declared["outputs"], self._model.outputs, strict=True)
        ]

    def get_modelmeta(self) -> SimpleNamespace:
        fields = ("producer_name", "graph_name", "domain", "description", "version", "custom_metadata_map")
        return SimpleNamespace(**{field: self._declared[field] for field in fields})

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_session_options(self) -> Any:
        return self._options or SessionOptions()


class SessionOptions:
    """Takes any of ONNX Runtime's settings. A count of 0 means a thread for each core."""

    __module__ = "treadle"
    intra_op_num_threads = 0
