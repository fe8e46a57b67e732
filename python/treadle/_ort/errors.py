"""ONNX Runtime's exception classes. Each is also a `td.Error`."""

from treadle._error import Error


class Fail(Error):
    """A model could not be compiled or run, or a call was cancelled."""


class InvalidArgument(Error):
    """A name, a dtype, a shape or a setting is not one that the model takes."""


class NoSuchFile(Error):
    """There is no file at the model's path."""


class InvalidProtobuf(Error):
    """The file is not an ONNX model."""


class InvalidGraph(Error):
    """The model breaks a rule of ONNX."""


class NotImplemented(Error):
    """The model or the program needs something that Treadle lacks."""


class RuntimeException(Error):
    """A node failed during a call."""


class ModelLoadCanceled(Error):
    """The session's options have their cancellation flag set."""


# Treadle has no cause to raise these, but programs name them in `except` clauses.
class DeviceReset(Error): ...


class EngineError(Error): ...


class EPFail(Error): ...


class ModelLoaded(Error): ...


class ModelRequiresCompilation(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...


# For these two kinds of failure, ONNX Runtime's class depends on the op. So they are of every class that it may use.
class CompileError(Fail, InvalidGraph, NotImplemented):
    """The compiler refused the model."""


class NodeError(Fail, InvalidArgument, RuntimeException):
    """A check inside the model failed, such as that of an index."""


# Where ONNX Runtime raises one of Python's own classes.
class BadValueError(Error, ValueError): ...


class BadTypeError(Error, TypeError): ...


class UsageError(Error, RuntimeError): ...
