"""An attribute of one's own steers the schedule of an int8 convolution, and a pass that peels its borders."""

import numpy as np
import treadle as td

WEIGHT = np.random.default_rng(0).integers(-128, 128, (16, 3, 3, 3), np.int8)


def make_graph(*, tagged: bool) -> td.Graph:
    x = td.input("x", (1, 3, 1080, 1920), "int8")
    y = td.nn.conv(x, td.constant(WEIGHT), padding=1, out_dtype="float32")
    return td.Graph([x], [y.with_attrs(myAttribute="valueToRead") if tagged else y])


def schedule(s: td.Schedule) -> None:
    if s.attrs.get("myAttribute") != "valueToRead":
        return
    s.inline("pad")
    _n, co, h, w, ci, kh, kw = s.loops("conv")
    wo, wi = s.split(w, 4)
    s.reorder(h, wo, ci, kh, kw, wi, co)
    s.parallel(h)
    s.unroll(wi)
    s.vectorize(co)


def peel_borders(kernel: td.ir.Kernel) -> td.ir.Kernel:
    if "myAttribute" not in kernel.attrs or all(loop.name != "w.outer" for loop in kernel.find(td.ir.For)):
        return kernel
    return td.ir.peel_loop(td.ir.peel_loop(kernel, "w.outer", first=1, last=1), "h", first=1, last=1)


def main() -> None:
    print(td.lower(make_graph(tagged=True), schedule=schedule, passes=[peel_borders]))
    image = np.random.default_rng(1).integers(-128, 128, (1, 3, 1080, 1920), np.int8)
    tagged, plain = (
        td.compile(make_graph(tagged=t), schedule=schedule, passes=[peel_borders])(image) for t in (True, False)
    )
    print("The tag leaves the result as it was:", np.array_equal(tagged, plain))


if __name__ == "__main__":
    main()
