"""What music tokens mean, read from their names. MIDI's are MidiTok's; a chorale has one for each voice and step."""

import re
from fractions import Fraction

import numpy as np

from ...core.tokenizer import Tokenizer

START, END = "BOS_None", "EOS_None"
REST = "Rest_None"
VOICES = 4
#: A chorale's tokens in a beat: four sixteenths of four voices.
CHORALE_PERIOD = 4 * VOICES
_LENGTH = re.compile(r"(\d+)\.(\d+)\.(\d+)")


def is_music(tokenizer: Tokenizer | None) -> bool:
    return tokenizer is not None and START in tokenizer.vocabulary


def is_chorale(tokenizer: Tokenizer) -> bool:
    return REST in tokenizer.vocabulary


class MusicVocabulary:
    """Transposes and stretches pieces as ids, and knows which token may follow which."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.names = sorted(tokenizer.vocabulary, key=tokenizer.vocabulary.__getitem__)
        self.period = CHORALE_PERIOD if is_chorale(tokenizer) else 1
        self.kinds = np.array([name.partition("_")[0] for name in self.names])
        values = [name.partition("_")[2] for name in self.names]
        self._is_pitch, self._is_shift, self._is_duration = (
            self.kinds == k for k in ("Pitch", "TimeShift", "Duration")
        )
        lengths = [_LENGTH.fullmatch(value) for value in values]
        beats = [int(m[1]) + Fraction(int(m[2]), int(m[3])) if m else Fraction(0) for m in lengths]
        finest = min(filter(None, beats), default=1)
        self._steps = np.array([int(length / finest) for length in beats])

    def transposed(self, ids: np.ndarray, semitones: int) -> np.ndarray:
        """Drums stay. A move that would push a note off the keyboard is cut short, since pitches are in order."""
        pitched, keyboard = self._is_pitch[ids], np.flatnonzero(self._is_pitch)
        if not pitched.any():
            return ids
        return ids + pitched * np.clip(semitones, keyboard[0] - ids[pitched].min(), keyboard[-1] - ids[pitched].max())

    def stretched(self, ids: np.ndarray, factor: float) -> np.ndarray:
        """Onsets are rounded, not the gaps between them, or a short gap would never change."""
        ids, shifts, durations = ids.copy(), self._is_shift[ids], self._is_duration[ids]
        onsets = np.rint(np.cumsum(self._steps[ids[shifts]]) * factor)
        ids[shifts] = self._nearest(self._is_shift, np.diff(onsets, prepend=0))
        ids[durations] = self._nearest(self._is_duration, self._steps[ids[durations]] * factor)
        return ids

    def _nearest(self, kind: np.ndarray, steps: np.ndarray) -> np.ndarray:
        ids = np.flatnonzero(kind)
        return ids[np.searchsorted((self._steps[ids[:-1]] + self._steps[ids[1:]]) / 2, steps)]

    def may_follow(self) -> np.ndarray:
        """[a, b] says whether b may come after a. A note is a pitch, a velocity and a duration."""
        opens_event = ~np.isin(self.kinds, ("BOS", "PAD", "Velocity", "Duration"))
        allowed = np.tile(opens_event, (len(self.names), 1))
        if self.period == 1:
            allowed[np.isin(self.kinds, ("Pitch", "PitchDrum"))] = self.kinds == "Velocity"
            allowed[self.kinds == "Velocity"] = self._is_duration
            # A piece may end only after a note or a pedal.
            allowed[~np.isin(self.kinds, ("Duration", "PedalOff")), self.names.index(END)] = False
        return allowed
