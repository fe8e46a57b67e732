"""ONNX Runtime's Python interface, on top of Treadle. `interface.py` lists its names."""
