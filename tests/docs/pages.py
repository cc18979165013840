"""The README and the docs, parsed as GitHub parses them."""

import functools
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@functools.cache
def parsed(page):
    return SyntaxTreeNode(MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8")))


def nodes(parent, *kinds):
    return [node for node in parent.walk() if node.type in kinds]


def text_of(parent):
    return "".join(node.content for node in nodes(parent, "text", "code_inline"))
