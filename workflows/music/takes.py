"""Draws several takes of a piece as one batch, and keeps musical time in each."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...core.tokenizer import Tokenizer
from ...datamodules.tokens.music_vocabulary import (
    CHORALE_PERIOD,
    CHORALE_TEMPO,
    END,
    STEPS_PER_BEAT,
    MusicVocabulary,
    length_in_beats,
)
from ...lit_models import CausalLM
from ...lit_models.language.sampling import Decoder, seeded_generator, token_probabilities

#: Every step of the tokens is a whole number of ticks, also where a beat is an eighth.
TICKS_PER_QUARTER = 2 * STEPS_PER_BEAT
_DEFAULT_TEMPO = 120.0
#: After this many tokens at one instant, time has to move on. A weak model might otherwise never reach its length.
_MOST_TOKENS_AT_ONCE = 256
#: Sets the takes' seeds far apart, so that two nearby seeds share no take.
_SEED_STRIDE = 0x9E3779B9


@dataclass(frozen=True)
class Length:
    """When a take is over: at the first of these that is given. Ticks count from the start of the primer."""

    ticks: int | None = None
    bars: int | None = None
    seconds: float | None = None


class Grammar:
    """What each token does to time, and which tokens may follow which."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = MusicVocabulary(tokenizer)
        self.names = vocabulary.names
        self.kinds = vocabulary.kinds
        self.may_follow = vocabulary.may_follow()
        self.is_chorale = vocabulary.period > 1
        self.end = tokenizer.vocabulary.get(END)
        self.is_shift, self.is_position, self.is_bar, self.is_metre, self.is_tempo = (
            self.kinds == kind for kind in ("TimeShift", "Position", "Bar", "TimeSig", "Tempo")
        )
        self.is_note = np.isin(self.kinds, ("Pitch", "PitchDrum"))
        self.has_bars = bool(self.is_bar.any())
        #: By how many ticks each token moves time on; and each position's steps from the start of its bar.
        self.shifts = self.is_shift * np.array([int(length_in_beats(name) * TICKS_PER_QUARTER) for name in self.names])
        if self.is_chorale:
            self.shifts = (self.kinds != "BOS") * (TICKS_PER_QUARTER // CHORALE_PERIOD)
        self.positions = np.zeros(len(self.names), int)
        self.positions[self.is_position] = np.arange(self.is_position.sum())
        #: For each time signature, the ticks of a step and of a bar.
        self.step_ticks = np.zeros(len(self.names), int)
        self.bar_ticks = np.zeros(len(self.names), int)
        for token in np.flatnonzero(self.is_metre):
            beats, unit = map(int, self.names[token].removeprefix("TimeSig_").split("/"))
            self.step_ticks[token] = 4 * TICKS_PER_QUARTER // unit // STEPS_PER_BEAT
            self.bar_ticks[token] = beats * 4 * TICKS_PER_QUARTER // unit

    def ticks(self, ids: np.ndarray) -> np.ndarray:
        """Returns the time at each of a piece's ids, (tokens,), as a :class:`Take` would count it."""
        if not self.has_bars:
            return self.shifts[ids].cumsum()

        def latest(is_kind: np.ndarray) -> np.ndarray:
            return ids[np.maximum.accumulate(np.where(is_kind[ids], np.arange(len(ids)), 0))]

        metres = latest(self.is_metre)
        bar_starts = (self.is_bar[ids] * self.bar_ticks[metres]).cumsum()
        return bar_starts + self.positions[latest(self.is_position | self.is_bar)] * self.step_ticks[metres]


class Take:
    """One continuation of a prompt, as it is being drawn.

    Args:
        grammar: That of the model's tokens.
        prompt: The start token, and the primer's tokens if there is one.
        length: When it is over. With none the model may end it.
        start: For a primer, the tick before which no note may begin. The primer's tempo and metre are then kept.
    """

    def __init__(self, grammar: Grammar, prompt: Sequence[int], length: Length, start: int | None = None) -> None:
        self.grammar = grammar
        self.now = 0
        self._seconds = 0.0
        self._tempo = CHORALE_TEMPO if grammar.is_chorale else _DEFAULT_TEMPO
        self._bars_begun = 0
        self._bar_start = 0
        self._bar_length = 4 * TICKS_PER_QUARTER
        self._ticks_per_step = TICKS_PER_QUARTER // STEPS_PER_BEAT
        self._metre: int | None = None
        self._tokens_at_once = 0
        self._has_note = False
        for token in prompt:
            self._play(token)
        self._last = prompt[-1]
        self._length = length
        self._start = start or 0
        #: The tokens that it may have at all.
        self.is_free = np.ones(len(grammar.names), bool)
        if start is not None:
            self.is_free = ~(grammar.is_tempo | grammar.is_metre)
            if self._metre is not None:
                self.is_free[self._metre] = True
        # A primer is often a whole piece, which the model would just end.
        if grammar.end is not None and (start is not None or length != Length()):
            self.is_free[grammar.end] = False
        #: The ids that were drawn.
        self.ids: list[int] = []
        #: The tick at which it has its length, once it has.
        self.end: int | None = None
        self.is_over = False

    def another(self) -> "Take":
        """Returns a take of the same prompt, before any token is drawn."""
        take = copy.copy(self)
        take.ids = []
        return take

    def allowed(self) -> np.ndarray:
        """Returns which tokens may come next, (vocab_size,)."""
        grammar = self.grammar
        allowed = grammar.may_follow[self._last] & self.is_free
        if grammar.is_chorale:
            return allowed
        if grammar.has_bars:
            ticks = self._bar_start + grammar.positions * self._ticks_per_step
            earliest = max(self.now + (not grammar.is_metre[self._last]), self._start)
            moves_on = grammar.is_bar | grammar.is_position & (ticks >= earliest) & (ticks < self._bar_end)
            allowed &= moves_on | ~grammar.is_position
        else:
            moves_on = grammar.is_shift & (grammar.shifts >= min(self._start - self.now, grammar.shifts.max()))
        if not self._has_note:
            # Many files open with empty bars. A take begins to sound in its first.
            allowed &= (self.now + grammar.shifts < self._bar_length) & ~(grammar.is_bar & bool(self._bars_begun))
        must_move = self.now < self._start or self._tokens_at_once > _MOST_TOKENS_AT_ONCE
        return allowed & moves_on if must_move and (allowed & moves_on).any() else allowed

    def add(self, token: int) -> None:
        if token == self.grammar.end:
            self.is_over = True
            return
        self.ids.append(token)
        self._last = token
        self._play(token)
        length = self._length
        if length.ticks is not None and self.now >= length.ticks:
            self.end = length.ticks
        elif length.bars is not None and self._bars_begun > length.bars:
            self.end = self.now
        elif length.seconds is not None and self._seconds >= length.seconds:
            too_many = (self._seconds - length.seconds) * self._tempo / 60 * TICKS_PER_QUARTER
            self.end = self.now - math.floor(too_many)
        self.is_over = self.end is not None

    @property
    def _bar_end(self) -> int:
        return self._bar_start + self._bar_length

    def _play(self, token: int) -> None:
        grammar, before = self.grammar, self.now
        self._has_note |= bool(grammar.is_note[token])
        if grammar.is_bar[token]:
            self.now = self._bar_start = self._bar_end if self._bars_begun else 0
            self._bars_begun += 1
        elif grammar.is_metre[token]:
            self._metre = token
            self._bar_length, self._ticks_per_step = int(grammar.bar_ticks[token]), int(grammar.step_ticks[token])
        elif grammar.is_position[token]:
            self.now = self._bar_start + int(grammar.positions[token]) * self._ticks_per_step
        elif grammar.is_tempo[token]:
            self._tempo = float(grammar.names[token].removeprefix("Tempo_"))
        else:
            self.now += int(grammar.shifts[token])
        self._seconds += (self.now - before) / TICKS_PER_QUARTER * 60 / self._tempo
        self._tokens_at_once = self._tokens_at_once + 1 if self.now == before else 0


def take_seeds(seed: int, count: int) -> list[int]:
    return [seed + number * _SEED_STRIDE for number in range(count)]


def draw_takes(
    model: CausalLM,
    prompt: Sequence[int],
    takes: Sequence[Take],
    seed: int,
    max_new_tokens: int | None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    use_cache: bool = True,
    on_token: Callable[[int], None] | None = None,
) -> None:
    """Fills the takes, until each is over or has ``max_new_tokens``. ``on_token`` is given the first one's ids."""
    going = list(zip(takes, map(seeded_generator, take_seeds(seed, len(takes))), strict=True))
    with model.generating():
        decoder = Decoder(model.net, prompt, model.context, use_cache, model.period)
        decoder.select([0] * len(takes))
        while going and len(going[0][0].ids) != max_new_tokens:
            allowed = torch.from_numpy(np.stack([take.allowed() for take, _ in going]))
            logits = decoder.logits[:, : allowed.size(1)].float().cpu().masked_fill(~allowed, -torch.inf)
            rows = token_probabilities(logits, temperature, top_k, top_p)
            for (take, generator), probabilities in zip(going, rows, strict=True):
                token = int(torch.multinomial(probabilities, 1, generator=generator))
                take.add(token)
                if on_token and take is takes[0] and token != take.grammar.end:
                    on_token(token)
            kept = [row for row, (take, _) in enumerate(going) if not take.is_over]
            if 0 < len(kept) < len(going):
                decoder.select(kept)
            going = [going[row] for row in kept]
            if going:
                decoder.append([take.ids[-1] for take, _ in going])
