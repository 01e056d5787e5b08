"""Tokenizes passages for extraction, and converts between their characters and their roots."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..chain_graph import ROOTS
from ..errors import UserError
from ..tokenizer import Tokenizer
from . import LETTER, Span

#: The roots that are left for text, between the opening and the closing token.
TEXT_ROOTS = ROOTS - 2
_MARKER_NAMES = (("<s>", "</s>", "<mask>"), ("[CLS]", "[SEP]", "[MASK]"))
_INSIDE_WORD = re.compile(rf"(?<={LETTER}){LETTER}")


class MarkerIds(NamedTuple):
    """The ids of the special tokens that open a text, close it, and mask a token."""

    opening: int
    closing: int
    mask: int


def marker_ids(tokenizer: Tokenizer) -> MarkerIds:
    for names in _MARKER_NAMES:
        if all(name in tokenizer.vocabulary for name in names):
            return MarkerIds(*(tokenizer.vocabulary[name] for name in names))
    raise UserError(
        "GraphMERT needs a tokenizer with <s>, </s> and <mask>, as RoBERTa's has, or with BERT's [CLS], [SEP] and "
        "[MASK]. Give another, or bpe."
    )


def covering(offsets: np.ndarray, start: int, end: int) -> range:
    """Returns the tokens that overlap ``text[start:end]``, given the tokens' character offsets (2, tokens)."""
    token_starts, token_ends = offsets
    return range(int(np.searchsorted(token_ends, start, "right")), int(np.searchsorted(token_starts, end)))


class EncodedPassage:
    """The roots of a text. Tokens past the 126th are left out."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        ids, offsets = tokenizer.encode_with_offsets(text)
        opening, closing, _ = marker_ids(tokenizer)
        self.text = text
        self.is_whole = len(ids) <= TEXT_ROOTS
        self.roots = [opening, *ids[:TEXT_ROOTS], closing]
        self._offsets = offsets

    def edges(self) -> np.ndarray:
        """Returns whether a mention can start at each root, and whether one can end there, (roots, 2).

        It can do neither inside a word or a character, nor on a blank.
        """
        edges = np.zeros((len(self.roots), 2), dtype=bool)
        starts, ends = self._offsets[:, :TEXT_ROOTS].tolist()
        for token, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if self.text[start:end].strip():
                shares_start = token > 0 and ends[token - 1] > start
                shares_end = token + 1 < len(starts) and starts[token + 1] < end
                edges[token + 1] = (
                    not shares_start and not _INSIDE_WORD.match(self.text, start),
                    not shares_end and not _INSIDE_WORD.match(self.text, end),
                )
        return edges

    def roots_of(self, mention: Span) -> tuple[int, int] | None:
        """Returns a mention's first and last root, or None if it lies past them."""
        tokens = covering(self._offsets, *mention)
        return (tokens.start + 1, tokens.stop) if tokens and tokens.stop <= TEXT_ROOTS else None

    def characters_of(self, first: int, last: int) -> Span:
        """Returns the mention that these roots cover, without a blank or a comma that shares a token with it."""
        start, end = int(self._offsets[0, first - 1]), int(self._offsets[1, last - 1])
        covered = self.text[start:end]
        start += len(covered) - len(covered.lstrip())
        return start, start + max(1, len(covered.strip().rstrip(",;")))


def collate_passages(passages: Sequence[EncodedPassage]) -> dict[str, np.ndarray]:
    """Returns ``passage_tokens`` (passages, roots), padded with -1, and ``passage_edges`` (passages, roots, 2)."""
    shape = len(passages), max(len(passage.roots) for passage in passages)
    tokens = np.full(shape, -1)
    edges = np.zeros((*shape, 2), dtype=bool)
    for row, passage in enumerate(passages):
        tokens[row, : len(passage.roots)] = passage.roots
        edges[row, : len(passage.roots)] = passage.edges()
    return {"passage_tokens": tokens, "passage_edges": edges}
