"""Optimum converts between the names of types with this."""

import importlib
from typing import Any

from treadle._ort.errors import BadValueError
from treadle._ort.values import ELEMENT_TYPES, tensor_type
from treadle._running.arrays import numpy_dtype

_DTYPES = {tensor_type(name): name for name in ELEMENT_TYPES}


def _dtype_name(ort_type: str) -> str:
    if ort_type not in _DTYPES:
        raise BadValueError(f"the type {ort_type} is not supported")
    return _DTYPES[ort_type]


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return numpy_dtype(_dtype_name(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        dtype = getattr(importlib.import_module("torch"), _dtype_name(ort_type), None)
        if dtype is None:
            raise BadValueError(f"PyTorch has no dtype for {ort_type}")
        return dtype

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return ELEMENT_TYPES[_dtype_name(ort_type)]
