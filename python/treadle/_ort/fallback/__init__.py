"""The parts of ONNX Runtime's tools that inference needs, for the stand-in where the real ones are not installed."""
