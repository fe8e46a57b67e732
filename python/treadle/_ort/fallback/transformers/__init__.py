"""The counterpart of `onnxruntime.transformers`."""
