"""The functions on tensors, with NumPy's names. A module for each family."""
