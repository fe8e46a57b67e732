"""What `Model.profile` returns."""

import html
from dataclasses import dataclass


@dataclass(frozen=True)
class KernelProfile:
    """One kernel's part in a call. How nodes group into kernels, and their names, may change between releases."""

    kernel: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    device: str  # "cpu", "cuda" or "opencl".


class Profile(list[KernelProfile]):
    """A list of a call's kernels, in their order. Printed or in a notebook, it is a table with the slowest first."""

    __module__ = "treadle"
    _HEADER = ("ms", "time", "GFLOP/s", "GB/s", "kernel", "nodes")

    def _rows(self) -> list[tuple[float, list[str]]]:
        """The cells of each kernel, and its time as a share of the slowest's."""
        rows = []
        slowest_first = sorted(self, key=lambda entry: -entry.seconds)
        total = sum(entry.seconds for entry in self)
        for entry in slowest_first:
            seconds = max(entry.seconds, 1e-9)
            rates = (f"{amount / seconds / 1e9:.1f}" for amount in (entry.flops, entry.bytes))
            times = [f"{seconds * 1e3:.4f}", f"{seconds / max(total, seconds):.1%}"]
            share = seconds / max(slowest_first[0].seconds, seconds)
            rows.append((share, [*times, *rates, entry.kernel, ", ".join(entry.nodes)]))
        return rows

    def __repr__(self) -> str:
        lines = [self._HEADER, *(cells for _, cells in self._rows())]
        return "\n".join("{:>9} {:>6} {:>8} {:>7}  {:<32} {}".format(*cells).rstrip() for cells in lines)

    def _repr_html_(self) -> str:
        lines = ["<tr><th></th>" + "".join(f"<th>{title}</th>" for title in self._HEADER) + "</tr>"]
        for share, cells in self._rows():
            bar = f'<td><div style="background:#ea580c;height:0.9em;width:{share * 10:.2f}em"></div></td>'
            numbers = "".join(f"<td>{cell}</td>" for cell in cells[:4])
            names = "".join(f'<td style="text-align:left">{html.escape(cell)}</td>' for cell in cells[4:])
            lines.append(f"<tr>{bar}{numbers}{names}</tr>")
        return f'<div style="max-height:40em;overflow:auto"><table>{"".join(lines)}</table></div>'
