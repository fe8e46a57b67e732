"""A stand-in for ONNX Runtime's session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from treadle._compiling.options import Options
from treadle._error import Error, quoted
from treadle._model import cancelled_by
from treadle._onnx.ort_probe import is_onnx_runtimes, refuse_adapters
from treadle._onnx.run_options import RunOptions, watching
from treadle._onnx.session_options import SessionOptions, read_settings
from treadle._onnx.source import OnnxModel, onnx_source
from treadle._onnx.variants import Variants

_PROVIDER = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1", "float8_e8m0fnu": "float8e8m0"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


def _describe(
    name: str, dtype: str | None, shape: list[int | str | None] | None, is_sequence: bool, is_optional: bool
) -> NodeArg:
    kind = f"tensor({_TYPE_NAMES.get(str(dtype), str(dtype).replace('_', ''))})"
    kind = f"seq({kind})" if is_sequence else kind
    return NodeArg(name, f"optional({kind})" if is_optional else kind, [] if is_sequence else shape or [])


class InferenceSession:
    """Takes the calls of `onnxruntime.InferenceSession`. It always runs on the CPU.

    The options may be ONNX Runtime's own. A setting that changes results is honoured, or else refused.
    """

    __module__ = "treadle"

    def __init__(
        self,
        path_or_bytes: OnnxModel,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
    ) -> None:
        names = [provider if isinstance(provider, str) else provider[0] for provider in providers or [_PROVIDER]]
        if _PROVIDER not in names:
            raise Error(f'the only provider is "{_PROVIDER}", but the choices given are {quoted(names)}')
        self._options = sess_options
        self._declared = onnx_source(path_or_bytes).declarations()
        settings = read_settings(sess_options or SessionOptions(), self._declared)
        self._dims = settings.dims
        self._has_defaults = bool(self.get_overridable_initializers())
        options = Options(dims=settings.dims, threads=settings.threads)
        self._model = Variants(path_or_bytes, options, settings.initializers).first()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or with no names, all of them."""
        if run_options is None:
            results = self._model.run(input_feed)
        else:
            # An adapter can only feed inputs that have a default: any other would be missing, or unknown.
            if self._has_defaults and is_onnx_runtimes(run_options):
                refuse_adapters(run_options)
            with watching(run_options) as cancellation, cancelled_by(cancellation):
                results = dict(zip(self._model._output_names, self._model._run(input_feed, None, None), strict=True))
        if unknown := [name for name in output_names or () if name not in results]:
            raise Error(f"the model has no output {quoted(unknown)}; its outputs are {quoted(results)}")
        return [results[name] for name in output_names or self._model._output_names]

    def get_inputs(self) -> list[NodeArg]:
        def pinned(name: str, shape: list[int | str | None] | None) -> list[int | str | None]:
            sizes = list(enumerate(shape or ()))
            return [size if isinstance(size, int) else self._dims.get(size or f"{name}.{i}", size) for i, size in sizes]

        return [
            _describe(name, dtype, pinned(name, shape), *kind)
            for name, dtype, shape, *kind in self._declared["inputs"]
            if name not in self._declared["initializers"]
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

    def get_session_options(self) -> SessionOptions:
        return self._options or SessionOptions()
