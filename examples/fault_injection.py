"""Corrupts the largest element of a tensor inside an ONNX image classifier, and shows how far the logits move.

Usage: fault_injection.py MODEL.onnx [TENSOR]. The default tensor is the result of the first Relu.
"""

import sys
from typing import Any

import numpy as np
import treadle as td


def flip_exponent_bit(t: Any) -> None:
    """`t` is writable, and in the tensor's own logical layout, whichever one the compiler chose."""
    t.view(np.uint32)[np.unravel_index(t.argmax(), t.shape)] ^= 1 << 30


def first_relu(graph: td.Graph) -> str:
    names: list[str] = []
    graph.rewrite(lambda node: names.append(node.outputs[0].name) if node.op == "Relu" else None)
    return names[0]


def main(path: str, tensor: str = "") -> None:
    tensor = tensor or first_relu(td.from_onnx(path))
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    healthy = td.compile(path)(image)
    faulty = td.compile(path, hooks={tensor: flip_exponent_bit})(image)
    print(f"One flipped bit in {tensor} moves the logits by up to {np.abs(faulty - healthy).max():.3g}.")


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
