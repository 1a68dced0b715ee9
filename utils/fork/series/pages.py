"""Drops from the manual what it says of later patches."""

import re
from collections.abc import Callable

from . import Files


_BLOCK = re.compile(r"```.*?```|\S.*?(?=\n\n|\n?\Z)", re.DOTALL)
_SENTENCE = re.compile(r"\S.*?(?:[.?](?:\*\*)?(?=\s)|\Z)\s*", re.DOTALL)
_LINK = re.compile(r"!?\[([^\]]*)\]\(([\w.]*)(?:#([\w-]+))?\)")
_REFERS_BACK = re.compile(r"(It|Its|They|Their|That|These|So)\b")
IsEarly = Callable[[str], bool]


def _prose(text: str, is_early: IsEarly) -> str:
    """A sentence that refers back goes with the one before it."""
    kept, is_dropped = [], False
    for sentence in _SENTENCE.findall(text):
        is_dropped = is_early(sentence) or (is_dropped and bool(_REFERS_BACK.match(sentence)))
        kept += [] if is_dropped else [sentence]
    return "".join(kept).strip()


def _table(block: str, is_early: IsEarly) -> str:
    """A row goes if one of its cells would be empty."""
    head, rule, *rows = block.splitlines()
    kept = []
    for cells in (row.split("|")[1:-1] for row in rows):
        shorter = [_prose(cell, is_early).removesuffix(".") if is_early(cell) else cell.strip() for cell in cells]
        if all(short or not cell.strip() for short, cell in zip(shorter, cells)):
            kept.append("|" + "".join(f" {cell} |" if cell else " |" for cell in shorter))
    return "\n".join([head, rule, *kept]) if kept and not is_early(head) else ""


def _shorten(block: str, is_early: IsEarly) -> str:
    if not is_early(block):
        return block
    if block.startswith("```"):
        lines = [line for line in block.splitlines() if not is_early(line)]
        return "\n".join(lines) if block.startswith("```bash") and len(lines) > 2 else ""
    if block.startswith("|"):
        return _table(block, is_early)
    marks_and_items = re.split(r"(?m)^(- |\d\. )", block)
    # The first sentence of a list's item names its subject.
    items = (
        mark + _prose(item, is_early)
        for mark, item in zip(["", *marks_and_items[1::2]], marks_and_items[::2])
        if item and not (mark and is_early(_SENTENCE.findall(item)[0]))
    )
    return "\n".join(filter(None, items))


def _level(block: str) -> int:
    return len(block) - len(block.lstrip("#"))


def _page(text: str, is_early: IsEarly) -> str:
    kept: list[str] = []
    skipped_level, previous = 0, ""
    for block in [*_BLOCK.findall(text), "# "]:
        if (level := _level(block)) and not 0 < skipped_level < level:
            skipped_level = level if is_early(block) else 0
            # A heading with nothing left under it.
            while kept and _level(kept[-1]) >= level:
                kept.pop()
        shorter = "" if skipped_level else _shorten(block, is_early)
        # What leads up to a block goes with it, and so does a block whose lead has gone.
        if previous.endswith(":") and kept and not skipped_level:
            if not shorter and kept[-1].endswith(":"):
                kept[-1:] = filter(None, [_prose(kept[-1], lambda sentence: sentence.endswith(":"))])
            elif not kept[-1].endswith(":"):
                shorter = ""
        kept += filter(None, [shorter])
        previous = block
    return "\n\n".join(kept[:-1]) + "\n"


def shorten_pages(pages: Files, words_for: Callable[[str], re.Pattern], absent: set[str]) -> Files:
    """`pages` without what mentions their words, or links to a file whose name is `absent`."""
    shorter = {}
    for path, text in pages.items():
        pattern = re.compile("|".join([words_for(path).pattern, *(rf"\]\({re.escape(name)}" for name in absent)]))
        shorter[path] = _page(text, lambda part: bool(pattern.search(part)))  # noqa: B023
    anchors = {
        (name, re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-"))
        for path, text in shorter.items()
        for name in (path.rpartition("/")[2], "")
        for heading in re.findall(r"(?m)^#+ (.*)$", text)
    }

    def unlink(link: re.Match) -> str:
        return link[1] if link[3] and (link[2], link[3]) not in anchors else link[0]

    return {path: _LINK.sub(unlink, text) for path, text in shorter.items()}
