"""The machine's own limits."""

from treadle import _compiler


def peak_flops(threads: int, target: str = "native") -> float:
    """The best of many runs. Other tenants only ever lower it, and a low peak would give shares above 100%."""
    return max(_compiler.measure_peak_flops(target, threads) for _ in range(8))


def bandwidth(threads: int, size: int = 512 << 20, target: str = "native") -> float:
    """The bytes a second at which data of this size is read, as the best of several runs."""
    return max(_compiler.measure_bandwidth(target, threads, size) for _ in range(3))
