"""MkDocs hooks that add the pages at the repository's root to the site, which then checks their links too."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
# MkDocs would take a README.md for a second index.md.
RENAMED = {"README.md": "overview.md"}


def on_files(files, config):
    for path in *ROOT.glob("*.md"), ROOT / "LICENSE":
        files.append(File.generated(config, RENAMED.get(path.name, path.name), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    """Return the page with links that fit the site, where all pages are in one folder."""
    folder = "docs/" if page.file.generated_by else r"\.\./"
    markdown = re.sub(rf"\]\({folder}", "](", markdown)
    for name, new_name in RENAMED.items():
        markdown = markdown.replace(f"]({name}", f"]({new_name}")
    return markdown
