"""Adds to the plain Markdown pages what only the site has: navigation and generated entries."""

import re
from typing import Any

from pygments.lexers.special import TextLexer  # type: ignore[import-untyped]
from sphinx.application import Sphinx

from docs.site.commands import command_entries
from docs.site.reference import reference_entries
from onav import Runtime


def navigation(front_page: str) -> str:
    """Return the sidebar. Each section of the front page is a group of the pages that it lists."""
    lines = []
    for section in front_page.split("\n## ")[1:]:
        caption = section.splitlines()[0]
        lines += ["```{toctree}", ":hidden:", f":caption: {caption}"]
        for title, page in re.findall(r"^- \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE):
            lines.append(f"{title} <{page}>")
        lines.append("```")
    return "\n".join(lines)


def complete_page(app: Sphinx, page: str, source: list[str]) -> None:
    if page == "docs/index":
        source[0] += "\n" + navigation(source[0])
    elif page == "docs/reference":
        source[0] += "\n" + reference_entries()
    elif page == "docs/commands":
        source[0] += "\n" + command_entries()
    elif not page.startswith("docs/"):
        # Only the pages under docs/ must be listed on the front page.
        app.env.metadata[page]["orphan"] = True


def quote_keyword_arguments(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]
) -> None:
    """Show a docstring's **options as code. reStructuredText would begin bold text there."""
    lines[:] = [re.sub(r" (\*\*options)\b", r" `\1`", line) for line in lines]


def shorten_runtime(
    app: Sphinx, kind: str, name: str, value: Any, options: Any, signature: str | None, returns: str
) -> tuple[str, str] | None:
    """Write a default Runtime without its fields, which its own entry lists."""
    if signature is None:
        return None
    return signature.replace(repr(Runtime()), "Runtime()"), returns


def setup(app: Sphinx) -> None:
    app.connect("source-read", complete_page)
    app.connect("autodoc-process-docstring", quote_keyword_arguments)
    app.connect("autodoc-process-signature", shorten_runtime)
    app.add_lexer("csv", TextLexer)  # GitHub knows this language, and Pygments does not.
