"""Finds the paragraphs of a stream of plain text or Markdown, and the sentences of a paragraph."""

import re
from collections.abc import Iterable, Iterator

MAX_PARAGRAPH_CHARACTERS = 1 << 14
_CLOSERS = "\"')]*_\u2019\u201d\u00bb\u300d"
#: Chinese and Japanese put no blank after these.
_WIDE_STOPS = "\u3002\uff01\uff1f"
_STOPS = (*".!?\u2026", *_WIDE_STOPS)
#: A title or an initial, which a name follows.
_BEFORE_NAME = re.compile(r"(?<![\w.])(?:[A-Z]|Mr|Mrs|Ms|Dr|Prof|St|Mt)\.\Z")
_FENCE = re.compile(r"\s*(?:```|~~~)")
#: A link or an image, with its text as the first group; or a mark of emphasis or code.
_MARKUP = re.compile(r"!?\[([^\[\]]*)\]\([^()\s]*(?:\([^()\s]*\))?\)|`+|(?<!\s)\*+|\*+(?![\s*])|(?<!\w)_+|_+(?!\w)")
_HEADING = re.compile(r"\s*#{1,6}\s")
# A longer number is more often a year that ends a wrapped sentence.
_LIST_ITEM = re.compile(r"\s*(?:[-*+\u2022]|\d{1,2}[.)])\s")
_SENTENCE_END = re.compile(rf"[.!?\u2026][{re.escape(_CLOSERS)}]*\s+|[{_WIDE_STOPS}][{re.escape(_CLOSERS)}]*\s*")
#: An initial or an abbreviation, when it is searched for just before a full stop.
_ABBREVIATION = re.compile(r"\b(?:[^\W\d]|Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|No|vs)\Z")
_MAX_ABBREVIATION_CHARACTERS = 4


def paragraphs(pieces: Iterable[str], is_markdown: bool = False) -> Iterator[tuple[int, str]]:
    """Yields each paragraph's first line number and its text, without indentation or a heading's or item's mark.

    A paragraph also ends with a line that ends a sentence, so that a file of one sentence a line is read by lines.
    """
    number = 1
    for block in _blocks(_without_markup(_lines(pieces)) if is_markdown else _lines(pieces)):
        mark = _HEADING.match(block) or _LIST_ITEM.match(block)
        lines = block.split("\n")
        lines[0] = lines[0][mark.end() if mark else 0 :]
        if block.strip():
            yield number, "\n".join(line.strip() for line in lines).rstrip()
        number += len(lines) - 1


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    """Yields each line with its line end. A very long line comes in several parts."""
    rest = ""
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        yield from (line + "\n" for line in lines)
        if len(rest) > MAX_PARAGRAPH_CHARACTERS:
            yield rest
            rest = ""
    yield rest


def _without_markup(lines: Iterable[str]) -> Iterator[str]:
    """Keeps the text of links and of emphasis, and makes the lines of fenced code blank."""
    is_code = False
    for line in lines:
        is_fence = bool(_FENCE.match(line))
        is_code ^= is_fence
        if is_code or is_fence:
            yield "\n" * line.count("\n")
        else:
            mark = _LIST_ITEM.match(line)
            start = mark.end() if mark else 0
            yield line[:start] + _plain(line[start:])


def _plain(markdown: str) -> str:
    return _MARKUP.sub(lambda found: _plain(found[1]) if found[1] else "", markdown)


def _blocks(lines: Iterable[str]) -> Iterator[str]:
    """Joins lines into paragraphs. Blank ones are yielded too, so that the line ends can be counted."""
    block = ""
    for line in lines:
        if _HEADING.match(line) or _LIST_ITEM.match(line):
            yield block
            block = ""
        block += line
        if line.endswith("\n") and _ends_paragraph(line):
            yield block
            block = ""
        elif len(block) > MAX_PARAGRAPH_CHARACTERS:
            # The unfinished sentence is kept for the next block, unless it is itself very long.
            starts = _sentence_starts(block)
            cut = max((start for start in starts if len(block) - start < MAX_PARAGRAPH_CHARACTERS // 2), default=None)
            yield block[:cut]
            block = block[cut:] if cut else ""
    yield block


def _ends_paragraph(line: str) -> bool:
    words = line.rstrip().rstrip(_CLOSERS)
    return not words or bool(_HEADING.match(line)) or (words.endswith(_STOPS) and not _BEFORE_NAME.search(words[-6:]))


def _sentence_starts(text: str) -> Iterator[int]:
    """Yields where each sentence but the first begins."""
    for match in _SENTENCE_END.finditer(text):
        stop, start = match.span()
        is_abbreviated = text[stop] == "." and _ABBREVIATION.search(text, stop - _MAX_ABBREVIATION_CHARACTERS, stop)
        if not (is_abbreviated or text[start : start + 1].islower()):
            yield start


def sentences_around(text: str, start: int, end: int) -> tuple[int, int]:
    """Widens a range of characters to whole sentences."""
    starts = list(_sentence_starts(text))
    first = max((position for position in starts if position <= start), default=0)
    following = min((position for position in starts if position >= end), default=len(text))
    return len(text) - len(text[first:].lstrip()), len(text[:following].rstrip())
