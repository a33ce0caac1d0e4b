"""MkDocs hooks that adapt the repository's Markdown and docstrings to the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

CHANGELOG_PATH = Path(__file__).parents[1] / "CHANGELOG.md"


def on_files(files, config):
    """Add CHANGELOG.md, which lies outside the docs directory, as the page changelog.md."""
    content = CHANGELOG_PATH.read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=content))
    return files


def on_page_markdown(markdown, **kwargs):
    """Redirect links to CHANGELOG.md to the generated page."""
    return markdown.replace("../CHANGELOG.md", "changelog.md")


def on_page_content(html, **kwargs):
    """Remove Sphinx roles such as ``:class:``, which mkdocstrings renders as plain text."""
    return re.sub(r":(?:attr|class|data|func|meth|mod):(?=<code>)", "", html)
