"""The ONNX front end, and the stand-in for ONNX Runtime's session."""
