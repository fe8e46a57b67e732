"""The counterpart of `onnxruntime.capi`."""

from treadle.capi import build_and_package_info, onnxruntime_pybind11_state

# ONNX Runtime spreads its names over three modules.
_pybind_state = onnxruntime_inference_collection = onnxruntime_pybind11_state

__all__ = ["build_and_package_info", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
