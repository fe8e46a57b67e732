"""On the module search path, this folder makes Treadle the `onnxruntime` package. See ../replacement.py."""
