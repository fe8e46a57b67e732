"""Treadle compiles ONNX models to fast native code.

>>> import treadle as td
>>> model = td.compile("resnet50.onnx")
>>> logits = model(image)
"""

from treadle._compile import Graph, compile, from_onnx, lower
from treadle._error import Error
from treadle._model import KernelProfile, Model, TensorInfo, load

__version__ = "0.1.0"
__all__ = ["Error", "Graph", "KernelProfile", "Model", "TensorInfo", "compile", "from_onnx", "load", "lower"]
