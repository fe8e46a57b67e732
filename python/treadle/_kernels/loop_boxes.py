"""How loops draw themselves in a notebook: the printed text, with each block in a box that folds."""

import html
import re

# By the word that says how a loop runs. They are faint, so that they suit light and dark pages.
_COLOURS = {
    "parallel": "37,99,235",
    "blockIdx": "37,99,235",
    "vectorized": "234,88,12",
    "threadIdx": "234,88,12",
    "unrolled": "22,163,74",
}
_PLAIN = "128,128,128"
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_KIND = re.compile(rf"\)\s+(?:(?:reduction|serial)\s+)?({'|'.join(_COLOURS)})\b")


def _statements(text: str) -> list[str]:
    """Each without its indent. A line that is indented by more than its block wraps the one before."""
    statements: list[str] = []
    depth = 0
    for line in text.split("\n"):
        if line.startswith("  " * depth + " "):
            statements[-1] += "\n" + line[2 * depth :]
        elif line:
            statements.append(line.lstrip())
            depth -= statements[-1].startswith("}")
        depth += line.endswith("{")
    return statements


def _box(heading: str, *, is_open: bool) -> str:
    kind = _KIND.search(_QUOTED.sub("", heading))
    colour = _COLOURS[kind[1]] if kind else _PLAIN
    style = f"border-left:3px solid rgb({colour});background:rgba({colour},0.08);margin:2px 0;padding:1px 0 1px 1em"
    return f'<details{" open" * is_open} style="{style}"><summary>{html.escape(heading)}</summary>'


def nested_boxes(text: str, *, is_open: bool = True) -> str:
    """HTML for the readable text of a kernel. Without `is_open`, only its first line shows at first."""
    parts: list[str] = []
    for statement in _statements(text):
        if statement.startswith("}"):
            parts.append("</details>")
            statement = statement[1:].lstrip()
        if statement.endswith("{"):
            parts.append(_box(statement[:-1].rstrip(), is_open=is_open or bool(parts)))
        elif statement:
            parts.append(f"<div>{html.escape(statement)}</div>")
    return f'<div style="font-family:monospace;white-space:pre-wrap">{"".join(parts)}</div>'
