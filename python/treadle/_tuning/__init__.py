"""The search for faster kernels."""
