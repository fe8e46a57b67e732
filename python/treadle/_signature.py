"""What a compiled model takes and gives. Pickles name this module."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. A dimension is a size, or the name of a symbol (for an output, an expression over them)."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    format: str = "dense"  # Or "csr", "bsr", "sequence", "optional" or "optional_sequence".
    block: tuple[int, int] | None = None
