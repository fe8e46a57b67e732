"""A fault-injection campaign: 1,000 runs of ResNet-18 on one compile, each with one bit flipped in one activation.

Usage: fault_campaign.py [IMAGE]. Without an image, the input is noise. It needs timm, which downloads the weights.
"""

import sys
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import treadle as td
from PIL import Image

FIELDS = {
    "sign": range(31, 32),
    "top exponent bit": range(30, 31),
    "other exponent": range(23, 30),
    "mantissa": range(23),
}


class Fault(NamedTuple):
    tensor: str
    element: int
    bit: int


class Injector:
    """A model with a hook on each convolution's result. The fault is data, so a new one needs no new compile."""

    def __init__(self, graph: td.Graph) -> None:
        self.sizes: dict[str, int] = {}
        self.flips = 0
        self._fault: Fault | None = None
        graph.rewrite(self._note_site)
        self._model = td.compile(graph, hooks={name: partial(self._flip, name) for name in self.sizes})

    def run(self, image: Any, fault: Fault | None = None) -> Any:
        self._fault = fault
        return np.asarray(self._model(image))

    def _note_site(self, node: td.Node) -> None:
        if "conv" in node.op.lower():
            self.sizes[node.outputs[0].name] = int(np.prod(node.outputs[0].shape))

    def _flip(self, name: str, tensor: Any) -> None:
        if self._fault and self._fault.tensor == name:
            tensor.view(np.uint32).flat[self._fault.element] ^= np.uint32(1 << self._fault.bit)
            self.flips += 1


def draw_faults(sizes: dict[str, int], count: int) -> list[Fault]:
    """Every bit of every element is equally likely."""
    rng, names = np.random.default_rng(0), list(sizes)
    shares = np.array(list(sizes.values())) / sum(sizes.values())
    chosen = [names[i] for i in rng.choice(len(names), count, p=shares)]
    return [Fault(name, int(rng.integers(sizes[name])), int(rng.integers(32))) for name in chosen]


def outcome(healthy: Any, faulty: Any) -> str:
    if not np.isfinite(faulty).all():
        return "not finite"
    if faulty.argmax() != healthy.argmax():
        return "other class"
    return "masked" if np.array_equal(faulty, healthy) else "same class"


def campaign(module: torch.nn.Module, image: Any, count: int = 1000) -> None:
    injector = Injector(td.from_torch(module, (image,)))
    healthy = injector.run(image)
    faults = draw_faults(injector.sizes, count)
    results = [(fault.bit, outcome(healthy, injector.run(image, fault))) for fault in faults]

    print(f"{injector.flips} flips in {len(injector.sizes)} tensors, on one compile.")
    columns = ["masked", "same class", "other class", "not finite"]
    print(" " * 16 + "".join(f"{column:>13}" for column in columns))
    for field, bits in FIELDS.items():
        counts = Counter(result for bit, result in results if bit in bits)
        print(f"{field:16}" + "".join(f"{counts[column]:13}" for column in columns))


def main(path: str = "") -> None:
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    if path:
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        image = transform(Image.open(path).convert("RGB"))[None]
    else:
        image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    campaign(module, image)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        raise SystemExit(__doc__)
    main(*sys.argv[1:])
