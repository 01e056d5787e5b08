"""Lets a network of chorales read and predict intervals, and see where the piece repeats itself.

A chorale's tokens are its four voices in turn, and pitches have consecutive ids. So a difference of two ids is an
interval, and what is learned about intervals holds in every key.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_VOICES = 4
#: A repeat is sought by the last beat, the last three and the last nine; in tokens.
_SPANS = (16, 48, 144)
#: How closely a repeat matches is told in this many levels.
_LEVELS = 8
#: Wider intervals, in semitones, share the embedding of this one.
_WIDEST = 31
_INTERVALS = 2 * _WIDEST + 1


class Cues(NamedTuple):
    """What :class:`VoiceLeading` finds for each position."""

    #: The ids of the last two sixteenths, the position's own first; (batch, time, 8).
    recent: Tensor
    #: For each span, the id that came next after the most similar earlier passage; (batch, time, spans).
    sequels: Tensor
    #: How much that passage differs, from level 0 for not at all; (batch, time, spans).
    differences: Tensor


def find_cues(history: Tensor, start: int, period: int) -> Cues:
    """Returns the cues of ids (batch, time) from position ``start`` on. None depends on a later token."""
    time = history.size(1)
    recent = F.pad(history, (2 * _VOICES - 1, 0))[:, start:].unfold(1, 2 * _VOICES, 1).flip(-1)
    first = max(start - max(_SPANS), 0)
    longest_lag = period * max(time // period, 1)
    # Row k is the piece moved later by k + 1 beats, with one more token at its end.
    moved = F.pad(history, (longest_lag, 0), value=-1)[:, first:].unfold(1, time - first + 1, period)
    moved = moved[:, : longest_lag // period].flip(1)
    agreed = F.pad((moved[..., :-1] == history[:, None, first:]).cumsum(-1, dtype=torch.int32), (max(_SPANS), 0))
    now = max(_SPANS) + start - first
    sequels, differences = [], []
    for span in _SPANS:
        # Of lags that agree equally the shortest wins, so lags that reach past the start of the piece change nothing.
        count, lag = (agreed[..., now:] - agreed[..., now - span : -span]).max(1, keepdim=True)
        sequels.append(moved[..., start - first + 1 :].gather(1, lag).clamp_min(0))
        differences.append((((span - count) / span).sqrt() * (_LEVELS - 1)).ceil().long())
    return Cues(recent, torch.cat(sequels, 1).mT, torch.cat(differences, 1).mT)


def _interval_rows(semitones: Tensor) -> Tensor:
    return semitones.clamp(-_WIDEST, _WIDEST) + _WIDEST


class VoiceLeading(nn.Module):
    """Embeds the cues, and scores each next pitch by its intervals to the four voices and to the repeats' sequels."""

    def __init__(self, width: int, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self._tables = 2 * _VOICES - 1 + 2 * len(_SPANS)
        self.embedding = nn.Embedding(self._tables * _INTERVALS, width)
        self.head = nn.Linear(width, (_VOICES + len(_SPANS)) * _INTERVALS, bias=False)
        nn.init.normal_(self.embedding.weight, std=self._tables**-0.5)
        nn.init.zeros_(self.head.weight)

    def embed(self, cues: Cues) -> Tensor:
        """Returns what is added to the blocks' input, (batch, time, width)."""
        own, next_voice = cues.recent[..., :1], cues.recent[..., _VOICES - 1 : _VOICES]
        intervals = torch.cat([cues.recent[..., 1:] - own, cues.sequels - next_voice], -1)
        rows = torch.cat([_interval_rows(intervals), cues.differences], -1)
        rows = rows + _INTERVALS * torch.arange(self._tables, device=rows.device)
        return F.embedding_bag(rows.flatten(0, 1), self.embedding.weight, mode="sum").unflatten(0, rows.shape[:2])

    def logits(self, states: Tensor, cues: Cues) -> Tensor:
        """Returns what is added to the logits (batch, time, vocab_size), given the head's input."""
        references = torch.cat([cues.recent[..., :_VOICES], cues.sequels], -1)
        ids = torch.arange(self.vocab_size, device=states.device)
        rows = F.embedding(references, _interval_rows(ids - ids[:, None]))
        return self.head(states).unflatten(-1, (-1, _INTERVALS)).gather(-1, rows).sum(-2)
