"""Sparse tensors: multiply by them with `@` or `td.nn.linear`, and convolve with them by `td.nn.conv`."""

from treadle._graphs.sparse import Tensor, constant, input

__all__ = ["Tensor", "constant", "input"]
