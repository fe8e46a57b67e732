"""ONNX Runtime's session."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle._compiling.options import Options
from treadle._error import Error, as_path, quoted
from treadle._model import cancelled_by, require_mapping
from treadle._onnx.source import OnnxModel, onnx_source
from treadle._onnx.variants import Variants
from treadle._ort import background, errors
from treadle._ort.binding import IOBinding
from treadle._ort.environment import CPU_PROVIDER, check_providers, process
from treadle._ort.metadata import ModelMetadata, NodeArg, Signature, read_metadata
from treadle._ort.model_file import ModelFile
from treadle._ort.probe import is_onnx_runtimes, refuse_adapters
from treadle._ort.profiling import Profiler
from treadle._ort.run_options import RunOptions, watching
from treadle._ort.session_options import SessionOptions, Settings, read_settings
from treadle._ort.values import OrtValue, content_of, require_cpu
from treadle._running.arrays import to_host

_RANDOM_OPS = ["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]


def _path_or_bytes(model: OnnxModel) -> str | bytes:
    if isinstance(model, str | os.PathLike):
        if not os.path.exists(as_path(model)):
            raise errors.NoSuchFile(f"{os.fsdecode(model)}: there is no such file")
        return os.fsdecode(model)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if type(model).__name__ != "ModelProto":
        raise errors.BadTypeError(f"a session takes a path, bytes or an onnx.ModelProto, not {type(model).__name__}")
    try:
        return bytes(model.SerializeToString())
    except Exception as error:
        raise Error(f"cannot serialize the model ({error}); save one over 2 GB, and give its path") from error


def _declarations(source: str | bytes) -> dict[str, Any]:
    try:
        declared: dict[str, Any] = onnx_source(source).declarations()
    except Error as error:
        raise errors.InvalidProtobuf(str(error)) from None
    if process.has_seed and onnx_source(source).uses(_RANDOM_OPS):
        raise errors.NotImplemented(
            'set_seed is not supported for a model with random ops; leave it out, and give each a "seed" attribute'
        )
    return declared


def _write_copy(source: str | bytes, file: ModelFile, settings: Settings) -> None:
    """For `optimized_model_filepath`. Treadle's optimized form is not ONNX, and the model itself has its results."""
    path, place = os.path.realpath(settings.copy_path), f'optimized_model_filepath "{settings.copy_path}"'
    if path.endswith(".ort") or settings.initializers:
        kind = "a model with replaced initializers" if settings.initializers else "the ORT format"
        raise errors.NotImplemented(f"{place}: Treadle cannot write {kind}; leave the setting out")
    if isinstance(source, str):
        if path == os.path.realpath(source):
            return
        if os.path.dirname(path) != os.path.realpath(os.path.dirname(source)) and file.has_external_data():
            raise errors.NotImplemented(f"{place}: the model has external data, so choose a path in its own folder")
    try:
        file.save(path)
    except OSError as error:
        raise errors.Fail(f"{place}: {error.strerror}") from None


class InferenceSession:
    """Takes the calls of `onnxruntime.InferenceSession`. It always runs on the CPU.

    The options may be ONNX Runtime's own. A setting that changes results is honoured, or else refused. Other keywords,
    such as `disabled_optimizers` and `enable_fallback`, only steer ONNX Runtime's own work, and are ignored.
    """

    __module__ = "treadle"

    def __init__(
        self,
        path_or_bytes: OnnxModel,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: object,
    ) -> None:
        check_providers(providers, provider_options)
        source = _path_or_bytes(path_or_bytes)
        # These two are private in ONNX Runtime, but libraries read them.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._options = SessionOptions() if sess_options is None else sess_options
        declared = _declarations(source)
        settings = read_settings(self._options, declared)
        self._profiler = None if settings.profile_prefix is None else Profiler(settings.profile_prefix)
        self._profiling_start_ns = self._profiler.start_ns if self._profiler else 0
        try:
            options = Options(dims=settings.dims, threads=settings.threads)
            self._model = Variants(source, options, settings.initializers).first()
        except Error as error:
            raise errors.CompileError(str(error)) from error.__cause__
        file = ModelFile.at(source) if isinstance(source, str) else ModelFile(source)
        self._metadata = read_metadata(declared, file)
        self._signature = Signature(declared, settings.dims, self._model.outputs)
        if settings.copy_path:
            _write_copy(source, file, settings)
        if self._profiler:
            self._profiler.end_initialization()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or with no names, all of them."""
        return self._call(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with an `OrtValue` for each result."""
        return self._as_values(output_names, self._call(output_names, input_dict_ort_values, run_options))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(results, user_data, error)`, where `error` is "" or why
        there are no results."""
        require_mapping(input_feed, "the inputs")
        self._require_inputs(input_feed)
        names, feeds = list(output_names or ()), dict(input_feed)

        def job() -> None:
            try:
                results, message = self._call(names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error) or type(error).__name__
            callback(results, user_data, message)

        background.submit(job)

    def io_binding(self) -> IOBinding:
        """A new `IOBinding` for this session, with nothing bound."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Reads the bound inputs, and writes the bound outputs."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise errors.BadValueError("the binding must be one from this session's io_binding()")
        if not (names := list(iobinding._outputs)):
            raise errors.UsageError("no output is bound")
        try:
            results = self._call(names, iobinding._inputs, run_options, iobinding._buffers or None)
        except Error as error:
            raise errors.UsageError(str(error)) from error.__cause__
        iobinding._keep(self._as_values(names, results))

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """An `OrtValue` of zeros. The device must be "cpu"."""
        require_cpu(device_type)
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type)

    def get_inputs(self) -> list[NodeArg]:
        """A `NodeArg` for each input, apart from those that have an initializer."""
        return list(self._signature.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """A `NodeArg` for each initializer that a call may replace by feeding it."""
        return list(self._signature.initializers)

    def get_outputs(self) -> list[NodeArg]:
        """A `NodeArg` for each output. What the file does not declare is what the compiler has worked out."""
        return list(self._signature.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says of itself, as a `ModelMetadata`."""
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        """The session's `SessionOptions`."""
        return self._options

    def get_providers(self) -> list[str]:
        """Always `["CPUExecutionProvider"]`."""
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider: an empty dict, for the CPU's."""
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Any] | None = None
    ) -> None:
        """The session stays on the CPU, and warns of any other choice."""
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """Has no effect, as there is only one provider."""

    def enable_fallback(self) -> None:
        """Has no effect, as there is only one provider."""

    def end_profiling(self) -> str:
        """Writes the trace that `enable_profiling` asked for, and returns its path; or "" if there is none."""
        profiler, self._profiler = self._profiler, None
        return profiler.write(self._model) if profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, in nanoseconds since the epoch; or 0 if it was not enabled."""
        return self._profiling_start_ns

    def _as_values(self, names: Sequence[str] | None, results: list[Any]) -> list[OrtValue]:
        dtypes = self._signature.output_dtypes
        return [
            OrtValue(x if x is None or isinstance(x, list) else to_host(x, f'output "{name}"'), dtypes[name])
            for name, x in zip(names or self._model._output_names, results, strict=True)
        ]

    def _require_inputs(self, feeds: Mapping[str, Any]) -> None:
        if missing := [name for name in self._signature.required if name not in feeds]:
            names = [value.name for value in self._signature.inputs]
            raise errors.BadValueError(f"input {quoted(missing)} is missing; the model's inputs are {quoted(names)}")

    def _call(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        out: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        known = self._signature.output_dtypes
        if names and (unknown := [name for name in names if name not in known]):
            raise errors.InvalidArgument(f"the model has no output {quoted(unknown)}; its outputs are {quoted(known)}")
        if type(feeds) is not dict or {*map(type, feeds.values())} != {np.ndarray}:
            require_mapping(feeds, "the inputs")
            # ONNX Runtime takes None for an input that is left out, whatever its name.
            feeds = {name: x for name, value in feeds.items() if (x := content_of(value)) is not None}
        profiler = self._profiler
        begun = profiler and profiler.begin_call(feeds)
        try:
            results = self._model.run(feeds, out=out) if options is None else self._run_until(options, feeds, out)
        except Error as error:
            raise self._classified(error, feeds, options) from error.__cause__
        if profiler and begun:
            profiler.end_call(begun)
        return [results[name] for name in names or self._model._output_names]

    def _run_until(self, options: RunOptions, feeds: Mapping[str, Any], out: Mapping[str, Any] | None) -> Any:
        # An adapter can only feed inputs that have a default: any other would be missing, or unknown.
        if self._signature.initializers and is_onnx_runtimes(options):
            refuse_adapters(options)
        with watching(options) as cancellation, cancelled_by(cancellation):
            return dict(zip(self._model._output_names, self._model._run(feeds, out, None), strict=True))

    def _classified(self, error: Error, feeds: Mapping[str, Any], options: RunOptions | None) -> Error:
        """The failure of a call, in the class that ONNX Runtime would raise."""
        if any(name not in feeds for name in self._signature.required):
            return errors.BadValueError(str(error))
        if not all(self._signature.takes(name, value) for name, value in feeds.items()):
            return errors.InvalidArgument(str(error))
        if type(error).__module__ == errors.__name__:
            return error
        return (errors.Fail if getattr(options, "terminate", False) else errors.NodeError)(str(error))
