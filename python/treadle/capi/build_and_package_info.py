"""What programs read to tell one build of ONNX Runtime from another. One without `cuda_version` is for the CPU."""

from treadle._ort.environment import VERSION

package_name = "onnxruntime"
__version__ = VERSION
