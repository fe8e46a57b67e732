"""Treadle, under ONNX Runtime's name."""

import sys
from types import ModuleType

import treadle
from treadle import capi
from treadle._ort.environment import VERSION
from treadle._ort.interface import *  # noqa: F403
from treadle._ort.replacement import tool_folders

__treadle__ = treadle.__version__
__version__ = version = VERSION
package_name = "onnxruntime"
cuda_version = ""

__path__ = tool_folders()

sys.modules[f"{__name__}.capi"] = capi
sys.modules.update({f"{__name__}.capi.{name}": x for name, x in vars(capi).items() if isinstance(x, ModuleType)})
