"""The manual's pages, and the blocks of code in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    lead: str  # the prose since the block before

    @property
    def saved_as(self):
        """The name of the file that the reader is told to put it in."""
        return (found := re.search(r"Save\sth[^.]*\sas\s`(.+?)`", self.lead)) and found[1]


def text_of(page):
    return PAGES[page].read_text("utf-8")


def blocks(page):
    text, end, found = text_of(page), 0, []
    for match in FENCE.finditer(text):
        found.append(Block(match[1], match[2], text.count("\n", 0, match.start(2)), text[end : match.start()]))
        end = match.end()
    assert 2 * len(found) == text.count("```"), f"{page} has a block that is indented or not closed"
    return found
