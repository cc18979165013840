"""The pages lead to one another, and their commands can be pasted."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, nodes, parsed, text_of

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def local_links(page):
    """The file and the anchor of each link or image that stays in the repository."""
    for node in nodes(parsed(page), "link", "image"):
        url = urlsplit(node.attrs.get("href") or node.attrs["src"])
        if not url.scheme:
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment


def anchors(page):
    headings = map(text_of, nodes(parsed(page), "heading"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in local_links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(PAGES) - {file for file, _ in local_links(index)} - {index} == set()


def test_the_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("runner/**/*.py"), *ROOT.glob("conf/**/*.yaml"), *ROOT.glob("recipes/*.yaml")]
    named = {name for file in sources for name in re.findall(r"docs/[\w-]+\.md", file.read_text("utf-8"))}
    assert "docs/settings.md" in named
    assert {name for name in named if not (ROOT / name).exists()} == set()


@every_page
def test_no_command_has_a_comment(page):
    """An interactive zsh, the Mac's shell, passes `#` and what follows to the command as arguments."""
    blocks = [block for block in nodes(parsed(page), "fence") if block.info in ("", "sh", "console")]
    lines = [line for block in blocks for line in block.content.splitlines()]
    assert [line for line in lines if re.match(r"(\$ )?(python|make|pip|source|torchrun)\b.* #", line)] == []
