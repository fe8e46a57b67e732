"""Making `import onnxruntime` give Treadle.

The folder stand_in/ holds a package of that name and its metadata. At the front of the module search path, it hides
any other. The processes that `multiprocessing` starts get that path, and so does any program through PYTHONPATH.
The metadata is an egg-info folder, because the wheel's builder drops every dist-info folder inside a package.
"""

import importlib
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from treadle._error import Error

_STAND_IN = str(Path(__file__).resolve().parent / "stand_in")
_NAME = "onnxruntime"

# If ONNX Runtime was imported before it was replaced: a module with the names that it had.
_real: ModuleType | None = None


def _is_stand_in(module: ModuleType) -> bool:
    return hasattr(module, "__treadle__")


def _is_replaced(name: str) -> bool:
    """ONNX Runtime's other modules are tools in plain Python, which work on top of Treadle."""
    return name in (_NAME, f"{_NAME}.capi") or name.startswith(f"{_NAME}.capi.")


def _names_in(module: ModuleType) -> dict[str, Any]:
    """Without the attribute look-up that would make a lazy module load."""
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


def _rebind(replaced: dict[str, ModuleType]) -> None:
    """Points the globals of all modules, such as those from `from onnxruntime import ...`, at the stand-in."""
    pairs: list[tuple[object, object]] = []
    for name, old in replaced.items():
        if new := sys.modules.get(name):
            pairs.append((old, new))
            pairs += [
                (value, getattr(new, key))
                for key, value in vars(old).items()
                if callable(value) and not key.startswith("_") and hasattr(new, key)
            ]
    successors = {id(old): new for old, new in pairs}
    # The real package is among them, for the sake of a function that holds it in a variable.
    for module in [*sys.modules.values(), replaced[_NAME]]:
        if issubclass(type(module), ModuleType):
            names = _names_in(module)
            names.update({key: successors[id(x)] for key, x in list(names.items()) if id(x) in successors})


def replace_onnxruntime() -> None:
    """From now on, the name `onnxruntime` means Treadle in this process and in its `multiprocessing` workers.

    ONNX Runtime need not be installed. Libraries that have imported it already change over too, but sessions that
    exist already do not.
    """
    global _real
    sys.path[:] = [_STAND_IN, *(folder for folder in sys.path if folder != _STAND_IN)]
    current = sys.modules.get(_NAME)
    if current is not None and _is_stand_in(current):
        return
    replaced = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_replaced(name)}
    stand_in = importlib.import_module(_NAME)
    if current is None:
        return
    _real = ModuleType(_NAME)
    vars(_real).update(vars(current))
    for name, value in vars(current).items():
        if sys.modules.get(f"{_NAME}.{name}") is value:
            setattr(stand_in, name, value)
    _rebind({name: module for name, module in replaced.items() if module is not None})


def run_replaced(command: Sequence[str]) -> NoReturn:
    """Becomes `command`, in which every Python process gets the stand-in."""
    path = os.pathsep.join(filter(None, [_STAND_IN, os.environ.get("PYTHONPATH")]))
    try:
        os.execvpe(command[0], list(command), os.environ | {"PYTHONPATH": path})
    except OSError as error:
        raise Error(f'cannot run "{command[0]}": {error.strerror}') from None


def tool_folders() -> list[str]:
    """Where the stand-in finds modules such as `onnxruntime.quantization`: in the real package, if there is one."""
    others = [folder for folder in sys.path if os.path.realpath(folder) != _STAND_IN]
    spec = importlib.machinery.PathFinder.find_spec(_NAME, others)
    installed = spec.submodule_search_locations if spec else None
    return [*(installed or ()), str(Path(_STAND_IN).with_name("fallback"))]


def real_onnxruntime() -> Any:
    """ONNX Runtime itself, never the stand-in."""
    if _real:
        return _real
    import onnxruntime

    if _is_stand_in(onnxruntime):
        raise Error("this needs ONNX Runtime itself, which Treadle has replaced in this process")
    return onnxruntime
