"""What a hook may do to its tensor."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from treadle._error import Error
from treadle._running.arrays import fit_to_dtype, torch_to_numpy
from treadle._running.devices import is_torch


def _replacement(returned: object, tensor: NDArray[np.generic], place: str) -> NDArray[np.generic]:
    way_out = "return None, or an array to take its place"
    if not hasattr(returned, "__array__") and not isinstance(returned, int | float | list | tuple):
        raise Error(f"{place} returned a {type(returned).__name__}; {way_out}")
    array = fit_to_dtype(torch_to_numpy(returned) if is_torch(returned) else returned, tensor.dtype, place)
    if array.shape != tensor.shape:
        raise Error(f"{place} returned the shape {array.shape}, but the tensor has {tensor.shape}; {way_out}")
    return array


def run_hook(function: Callable[..., object], name: str, tensor: NDArray[np.generic]) -> None:
    """Leaves in `tensor` what the hook returns, if anything. The compiler makes it read-only if it must not change."""
    place = f'the hook on "{name}"'
    own = tensor if tensor.flags.writeable else tensor.copy()
    if (returned := function(own)) is not None:
        own[...] = _replacement(returned, tensor, place)
    if own is not tensor and own.tobytes() != tensor.tobytes():
        raise Error(
            f"{place} changed it, but its values are compiled into the ops that use them, or are the indices of a "
            "sparse tensor; make it an input of the model, and change that"
        )
