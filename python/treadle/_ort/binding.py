"""Inputs and outputs that stay bound to a session from call to call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle._error import quoted
from treadle._ort.errors import BadTypeError, BadValueError, UsageError
from treadle._ort.metadata import Signature
from treadle._ort.values import OrtValue, array_at, content_of, require_cpu


class _Session(Protocol):
    _signature: Signature


def _as_own(value: Any) -> OrtValue:
    if isinstance(value, OrtValue):
        return value
    if (content := content_of(value)) is value:
        raise BadTypeError(f"expected an OrtValue, but got {type(value).__name__}")
    return OrtValue.ortvalue_from_numpy(content)


class IOBinding:
    """What `run_with_iobinding` reads and writes. Memory that is bound by its address must outlive the calls."""

    __module__ = "treadle"

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}  # In the order of their first binding.
        self._buffers: dict[str, NDArray[Any]] = {}  # The outputs whose memory the caller gave.

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds an array to an input. Each call reads the array as it is then."""
        if name not in self._session._signature.accepted:
            names = self._session._signature.accepted
            raise UsageError(f'the model has no input "{name}"; its inputs are {quoted(names)}')
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """Binds dense memory by its address."""
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an `OrtValue` to an input, without copying it."""
        self.bind_cpu_input(name, _as_own(ortvalue)._content)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to the memory at `buffer_ptr`. Without one, the first call allocates the output, and later
        ones of that shape write over it.
        """
        require_cpu(device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, OrtValue(None))
        elif element_type is None or shape is None:
            raise BadValueError(f'output "{name}": a buffer_ptr needs an element_type and a shape')
        else:
            self.bind_ortvalue_output(name, OrtValue(array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an output to an `OrtValue`. A tensor must have the shape of the result. It may also be an input."""
        self._outputs[name] = value = _as_own(ortvalue)
        if value.is_tensor():
            self._buffers[name] = value.numpy()
        else:
            self._buffers.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs as `OrtValue`s, in the order in which they were bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the bound outputs as NumPy arrays, in the order in which they were bound."""

        def copy(content: Any) -> Any:
            return content.copy() if isinstance(content, np.ndarray) else content and [item.copy() for item in content]

        return [copy(value._content) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        """Unbinds all inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbinds all outputs."""
        self._outputs.clear()
        self._buffers.clear()

    def synchronize_inputs(self) -> None:
        """Has no effect on the CPU."""

    def synchronize_outputs(self) -> None:
        """Has no effect on the CPU."""

    def _keep(self, results: Sequence[OrtValue]) -> None:
        """Takes a call's results. Those with a buffer have been written there already."""
        for (name, old), new in zip(self._outputs.items(), results, strict=True):
            if name in self._buffers:
                continue
            if old.is_tensor() and new.is_tensor() and old.shape() == new.shape():
                old.update_inplace(new)
            else:
                self._outputs[name] = new
