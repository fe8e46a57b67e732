"""Writes the table of ONNX ops in docs/onnx.md from the importer's own list."""

from pathlib import Path

from treadle import _compiler

PAGE = Path(__file__).resolve().parent.parent / "docs" / "onnx.md"
MARK = "<!-- ops -->\n"


def page_with_table() -> str:
    domains: dict[str, list[str]] = {"": []}
    for name in sorted(_compiler.supported_ops()):
        domain, _, op = name.rpartition(".")
        domains.setdefault(domain, []).append(op)
    rows = "".join(f"| `{domain or 'ai.onnx'}` | {', '.join(ops)} |\n" for domain, ops in domains.items())
    before, _, after = PAGE.read_text().split(MARK)
    return f"{before}{MARK}| Domain | Ops |\n| --- | --- |\n{rows}\n{MARK}{after}"


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
