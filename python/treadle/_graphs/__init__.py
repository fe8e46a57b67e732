"""The values that a graph is built from: expressions, views and tensors."""
