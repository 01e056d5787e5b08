"""Reads the meaning of music tokens from their names, such as Pitch_60 or Duration_1.4.8.

MIDI files become MidiTok's events. A chorale has one token for each voice at each sixteenth.
"""

import re
from fractions import Fraction

import numpy as np

from ...core.tokenizer import Tokenizer

START = "BOS_None"
END = "EOS_None"
REST = "Rest_None"
BAR = "Bar_None"
#: The finest time grid of the events.
STEPS_PER_BEAT = 24
#: The tempo at which a chorale is played.
CHORALE_TEMPO = 80
VOICES = 4
#: A chorale's tokens in a beat: four sixteenths of four voices.
CHORALE_PERIOD = 4 * VOICES
#: MidiTok writes one and 4/8 beats as 1.4.8.
_LENGTH = re.compile(r"(\d+)\.(\d+)\.(\d+)")


def is_music(tokenizer: Tokenizer | None) -> bool:
    return tokenizer is not None and START in tokenizer.vocabulary


def is_chorale(tokenizer: Tokenizer) -> bool:
    return REST in tokenizer.vocabulary


def has_bars(tokenizer: Tokenizer) -> bool:
    return BAR in tokenizer.vocabulary


def length_in_beats(name: str) -> Fraction:
    """Returns the length of a duration or a time shift, and 0 for any other token."""
    match = _LENGTH.fullmatch(name.partition("_")[2])
    return int(match[1]) + Fraction(int(match[2]), int(match[3])) if match else Fraction(0)


class MusicVocabulary:
    """Transposes and stretches sequences of ids, and knows which token may follow which."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        #: The tokens' names, by id.
        self.names = sorted(tokenizer.vocabulary, key=tokenizer.vocabulary.__getitem__)
        #: The number of tokens in a beat, where that is fixed; otherwise 1.
        self.period = CHORALE_PERIOD if is_chorale(tokenizer) else 1
        #: The part of each name before the underscore, (vocab_size,).
        self.kinds = np.array([name.partition("_")[0] for name in self.names])
        self._is_pitch = self.kinds == "Pitch"
        self._is_time_shift = self.kinds == "TimeShift"
        self._is_duration = self.kinds == "Duration"
        lengths = [length_in_beats(name) for name in self.names]
        tick = min((length for length in lengths if length), default=1)
        self._ticks = np.array([int(length / tick) for length in lengths])

    def transposed(self, ids: np.ndarray, semitones: int) -> np.ndarray:
        """Moves all pitches in ``ids`` (tokens,), except drums, by as many of the semitones as keep them in range."""
        is_pitch = self._is_pitch[ids]
        if not is_pitch.any():
            return ids
        # Pitch tokens have consecutive ids, so adding to an id transposes it.
        pitch_ids = np.flatnonzero(self._is_pitch)
        furthest_down = pitch_ids[0] - ids[is_pitch].min()
        furthest_up = pitch_ids[-1] - ids[is_pitch].max()
        return ids + is_pitch * np.clip(semitones, furthest_down, furthest_up)

    def stretched(self, ids: np.ndarray, factor: float) -> np.ndarray:
        """Multiplies the time shifts and durations in ``ids`` (tokens,) by ``factor``."""
        ids = ids.copy()
        is_shift = self._is_time_shift[ids]
        is_duration = self._is_duration[ids]
        # Onsets are rounded, not the gaps between them, or else a short gap would never change.
        onsets = np.rint(np.cumsum(self._ticks[ids[is_shift]]) * factor)
        ids[is_shift] = self._nearest_ids(self._is_time_shift, np.diff(onsets, prepend=0))
        ids[is_duration] = self._nearest_ids(self._is_duration, self._ticks[ids[is_duration]] * factor)
        return ids

    def _nearest_ids(self, is_candidate: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Returns, for each length in ``ticks``, the id of the candidate token that is nearest in length."""
        ids = np.flatnonzero(is_candidate)
        midpoints = (self._ticks[ids[:-1]] + self._ticks[ids[1:]]) / 2
        return ids[np.searchsorted(midpoints, ticks)]

    def may_follow(self) -> np.ndarray:
        """Returns the grammar as a mask (vocab_size, vocab_size), in which [a, b] says whether b may come after a."""
        opens_event = ~np.isin(self.kinds, ("BOS", "PAD", "Velocity", "Duration"))
        allowed = np.tile(opens_event, (len(self.names), 1))
        if self.period == 1:
            # A MIDI note is a pitch, a velocity and a duration, and a piece may end only after a note or a pedal.
            allowed[np.isin(self.kinds, ("Pitch", "PitchDrum"))] = self.kinds == "Velocity"
            allowed[self.kinds == "Velocity"] = self._is_duration
            allowed[~np.isin(self.kinds, ("Duration", "PedalOff")), self.names.index(END)] = False
        if BAR in self.names:
            # A bar opens with its time signature, and a position is followed by what happens there.
            is_time = np.isin(self.kinds, ("Bar", "Position"))
            allowed[:, self.kinds == "TimeSig"] = False
            allowed[self.kinds == "BOS"] = self.kinds == "Bar"
            allowed[self.kinds == "Bar"] = self.kinds == "TimeSig"
            allowed[self.kinds == "TimeSig"] = is_time
            allowed[self.kinds == "Position"] &= ~is_time
        return allowed
