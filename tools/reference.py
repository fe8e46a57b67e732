"""Writes docs/reference.md from the package's public names, signatures and docstrings."""

import enum
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import treadle
import treadle.transformers
from treadle import onnx_backend

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
OPENING = """# Python reference

This page lists every public name; all others may change. `tools/reference.py` writes it from the docstrings, and
`help()` shows them whole. The C API is documented in [treadle.h](../include/treadle/treadle.h).

Elementwise functions, such as `add` and `exp`, take tensors or scalar expressions. Tensors broadcast as in NumPy, and
dtypes promote as in PyTorch.
"""


def parameters(function: Any) -> str:
    """Without annotations."""
    signature = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name not in ("self", "cls")]
    text = str(signature.replace(parameters=kept, return_annotation=signature.empty))
    return re.sub(r"<[^>]*>", "...", text).replace("(/, ", "(")


def description(name: str, value: Any) -> str:
    """The first paragraph of its docstring, which it must have."""
    summary = " ".join(inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0].split())
    # Without a docstring, a dataclass gets its signature for one, and in Python 3.10 an enum gets a stock phrase.
    if summary in ("", "An enumeration.") or summary.startswith(f"{name}("):
        raise ValueError(f"the public name {getattr(value, '__qualname__', name)} needs a docstring")
    return summary


def entry(name: str, value: Any, indent: str = "") -> str:
    if isinstance(value, enum.EnumMeta):
        listed = f" Its members are {', '.join(f'`{each}`' for each in value.__members__)}."
        return f"- `{name}`: {description(name, value)}{listed}"
    is_made_by_users = not (inspect.isclass(value) and (value.__init__.__doc__ or "").startswith("Private"))
    is_called = (inspect.isroutine(value) and not isinstance(value, cached_property)) or (
        inspect.isclass(value) and is_made_by_users and inspect.isfunction(value.__init__)
    )
    return f"{indent}- `{name}{parameters(value) if is_called else ''}`: {description(name, value)}"


def members(owner: type) -> Iterator[str]:
    # The members of a private base class are those of its first public heir.
    public = [each for each in owner.__mro__[1:-1] if not each.__module__.startswith("treadle._")]
    classes = [each for each in reversed(owner.__mro__) if not any(issubclass(base, each) for base in public)]
    for name, value in {name: value for each in classes for name, value in vars(each).items()}.items():
        if not name.startswith("_") and (
            callable(value) or isinstance(value, property | cached_property | classmethod)
        ):
            yield entry(name, getattr(owner, name), "    ")


def section(module: ModuleType) -> Iterator[str]:
    yield f"\n## `{module.__name__}`\n"
    for name in sorted(module.__all__):
        if not inspect.ismodule(value := getattr(module, name)):
            yield entry(name, value)
            yield from members(value) if inspect.isclass(value) else ()


def page() -> str:
    modules = [treadle, treadle.nn, treadle.vision, treadle.sparse, treadle.ir, treadle.transformers, onnx_backend]
    return OPENING + "".join(f"{line}\n" for module in modules for line in section(module))


if __name__ == "__main__":
    PAGE.write_text(page())
