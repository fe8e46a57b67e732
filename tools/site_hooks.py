"""MkDocs hooks that make a site of pages which are written to be read in the repository.

The README becomes the home page, and its table of pages the navigation. A file or folder outside docs/ that a page
links to becomes a page of the site too, so that no link leaves it.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
DOCS, README = ROOT / "docs", ROOT / "README.md"
# Code is matched too, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|]\((?!\w+:)(?P<path>[^)#]+)(?P<anchor>[^)]*)\)", re.DOTALL)
LANGUAGES = {".py": "python", ".c": "c", ".h": "c", ".cpp": "cpp", ".hpp": "cpp", ".cu": "cuda", ".sh": "sh"}


def place_in_site(path: Path) -> str:
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return f"source/{path.relative_to(ROOT)}".removesuffix(".md") + ".md"


def markdown_of(path: Path) -> tuple[str, Path]:
    """The page that shows a file or a folder, and the folder from which its links start."""
    if path.suffix == ".md":
        return path.read_text(), path.parent
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if not each.name.startswith((".", "_")))
        return title + "".join(f"- [`{name}`]({name})\n" for name in names), path
    return f"{title}````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````\n", path.parent


def for_site(path: Path) -> tuple[str, list[Path]]:
    """The page with its links rewritten, and the files outside docs/ to which they lead."""
    text, folder = markdown_of(path)
    outside: list[Path] = []

    def rewrite(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = (folder / match["path"]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            return match[0]  # MkDocs reports it.
        if not target.is_relative_to(DOCS):
            outside.append(target)
        return f"]({os.path.relpath(place_in_site(target), Path(place_in_site(path)).parent)}{match['anchor']})"

    is_source_code = path.is_file() and path.suffix != ".md"
    return text if is_source_code else CODE_OR_LINK.sub(rewrite, text), outside


def on_config(config: MkDocsConfig) -> None:
    listed = re.findall(r"^\| \[([^]]+)]\(docs/([^)#]+)\)", README.read_text(), re.MULTILINE)
    others = sorted({path.name for path in DOCS.glob("*.md")} - {name for _, name in listed})
    config.nav = [{"Home": "index.md"}, *({title: name} for title, name in listed), *others]
    config.watch.append(str(README))


def on_files(files: Files, config: MkDocsConfig) -> None:
    waiting = [README, *(target for path in DOCS.glob("*.md") for target in for_site(path)[1])]
    while waiting:
        if files.get_file_from_path(place_in_site(path := waiting.pop())) is None:
            text, outside = for_site(path)
            files.append(File.generated(config, place_in_site(path), content=text))
            waiting += outside


def on_page_read_source(page: Page, config: MkDocsConfig) -> str | None:
    return None if page.file.generated_by else for_site(DOCS / page.file.src_uri)[0]
