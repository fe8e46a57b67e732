"""ONNX's sequences and optionals: lists and `None` for the caller, three arrays for the model."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle._error import Error
from treadle._running.arrays import to_host
from treadle._running.devices import DeviceArray
from treadle._signature import TensorInfo

_LAYOUT_WIDTH = 10  # An item's offset in the data, its rank, and its dimensions.


@dataclass(frozen=True)
class Container:
    info: TensorInfo
    parts: tuple[TensorInfo, ...]  # Its data, its layout, and whether it is present.

    def split(self, value: Any) -> dict[str, NDArray[Any]]:
        info = self.info
        is_absent = value is None and info.format != "sequence"
        if not is_absent and info.format != "optional" and not isinstance(value, list | tuple):
            raise Error(f'input "{info.name}": expected a list of arrays, but got {type(value).__name__}')
        items = [self._item(item) for item in ([] if is_absent else [value] if info.format == "optional" else value)]
        layout, offset = np.zeros((len(items), _LAYOUT_WIDTH), np.int64), 0
        for row, item in zip(layout, items, strict=True):
            row[: item.ndim + 2] = offset, item.ndim, *item.shape
            offset += item.size
        data = np.concatenate([np.empty(0, info.dtype), *(item.ravel() for item in items)])
        return dict(zip((part.name for part in self.parts), [data, layout, np.array(not is_absent)], strict=True))

    def join(self, data: Any, layout: Any, present: Any) -> Any:
        if isinstance(data, DeviceArray):
            raise Error(f'output "{self.info.name}" is a sequence or an optional, so the inputs must be on the CPU')
        if not present:
            return None
        shapes = [(offset, sizes[:rank]) for offset, rank, *sizes in layout.tolist()]
        items = [data[offset : offset + math.prod(shape)].reshape(shape) for offset, shape in shapes]
        return items[0] if self.info.format == "optional" else items

    def _item(self, value: object) -> NDArray[Any]:
        item = to_host(value, f'input "{self.info.name}"', self.info.dtype)
        if item.dtype != self.info.dtype or item.ndim > _LAYOUT_WIDTH - 2:
            raise Error(
                f'input "{self.info.name}": expected items of {self.info.dtype} with at most {_LAYOUT_WIDTH - 2} '
                f"dimensions, but got {item.dtype} {item.shape}"
            )
        return item


def find_containers(tensors: tuple[TensorInfo, ...]) -> dict[str, Container]:
    found = {}
    for i, first in enumerate(tensors):
        match = re.fullmatch(r"((.*)\.(sequence|optional|optional_sequence))\.data", first.name, re.DOTALL)
        if match and [part.name for part in tensors[i + 1 : i + 3]] == [f"{match[1]}.layout", f"{match[1]}.present"]:
            found[match[2]] = Container(TensorInfo(match[2], first.dtype, (), match[3]), tensors[i : i + 3])
    return found
