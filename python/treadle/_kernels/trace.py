"""The steps of a schedule, as data."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any, Protocol

from treadle import _runtime
from treadle._error import Error, as_path

_FORMAT = "treadle-schedule"
_VERSION = 1
_OPENING = f'{{"format": "{_FORMAT}"'


class Replays(Protocol):
    """A `Schedule`."""

    def replay(self, trace: Trace) -> None: ...


class Trace:
    """What `Schedule.trace` gives. It is itself a schedule function, which replays the steps."""

    __module__ = "treadle"

    def __init__(self, steps: Iterable[dict[str, Any]] = ()) -> None:
        """Private."""
        self._steps = list(steps)

    def to_json(self) -> str:
        """The steps as JSON text, one to a line."""
        steps = ",\n".join("  " + json.dumps(step, ensure_ascii=False) for step in self._steps)
        return f'{_OPENING}, "version": {_VERSION}, "steps": [\n{steps}\n]}}\n'

    @classmethod
    def from_json(cls, text: str | bytes) -> Trace:
        """Reads the text that `to_json` gives."""
        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, TypeError, RecursionError) as error:
            raise Error(f"not a schedule trace: {error}") from None
        if not isinstance(data, dict) or data.get("format") != _FORMAT or not isinstance(data.get("steps"), list):
            raise Error(f'not a schedule trace: expected an object with "format": "{_FORMAT}" and a list of "steps"')
        if data.get("version") != _VERSION:
            raise Error(f"the trace has version {data.get('version')}, but this Treadle reads only version {_VERSION}")
        return cls(data["steps"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the steps to a JSON file. If that fails, what was at `path` is untouched. It replaces only a trace, or
        a file named `*.json`.
        """
        _runtime.save_text(as_path(path), self.to_json(), "a schedule trace", _OPENING, ".json")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        """Reads a file that `save` wrote."""
        try:
            with open(as_path(path), "rb") as file:
                return cls.from_json(file.read())
        except (OSError, Error) as error:
            raise Error(f"{os.fspath(path)}: {getattr(error, 'strerror', error)}") from None

    def __call__(self, schedule: Replays) -> None:
        schedule.replay(self)

    def __repr__(self) -> str:
        return self.to_json()
