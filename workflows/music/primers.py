"""A MIDI file that a model continues. The model reads its tokens, and what it writes is added to the file itself."""

import math
from fractions import Fraction
from typing import TYPE_CHECKING

from ...datamodules.prepare.midi import scores
from ...datamodules.prepare.midi.events import MidiFile
from ...datamodules.prepare.midi.reading import Music, Part
from ...datamodules.prepare.midi.writing import added_to, instrument_of, rescale
from ...datamodules.tokens.music_vocabulary import VOICES
from .takes import TICKS_PER_QUARTER, Grammar, Length

if TYPE_CHECKING:
    from symusic import Score

_SIXTEENTH = TICKS_PER_QUARTER // 4
_DEFAULT_MICROSECONDS_PER_QUARTER = 500_000


def tokenization_of(grammar: Grammar) -> scores.Tokenization:
    return "remi" if grammar.has_bars else "tsd"


class Primer:
    """Its times are in the ticks of a :class:`~.takes.Take`, unless they are called the file's."""

    def __init__(self, music: Music, grammar: Grammar) -> None:
        self.music = music
        self._is_chorale = grammar.is_chorale
        self._file_ticks_per_tick = Fraction(music.midi.ticks_per_quarter, TICKS_PER_QUARTER)
        self._last_release = music.last_release
        score = music.score.copy()
        for track in score.tracks:
            # A pedal that is held past the last note would lead the model's time past it too.
            track.pedals = [pedal for pedal in track.pedals if pedal.time < self._last_release]
            for pedal in track.pedals:
                pedal.duration = min(pedal.duration, self._last_release - pedal.time)
        #: The names of its tokens.
        self.names = (
            scores.encode_chorale(score)
            if grammar.is_chorale
            else scores.encode_events(score, tokenization_of(grammar))
        )
        #: Where the continuation may begin. A last note that is held a little too long does not cost it the beat.
        self.end = _SIXTEENTH * (
            len(self.names) // VOICES
            if grammar.is_chorale
            else round(self._last_release / self._file_ticks_per_tick / _SIXTEENTH)
        )

    def length(self, bars: int | None, seconds: float | None) -> Length:
        """Returns where a continuation ends: so many seconds later, or so many bars after the primer's last is full."""
        score = self.music.score
        if seconds is not None:
            microseconds = score.tempos[-1].mspq if score.tempos else _DEFAULT_MICROSECONDS_PER_QUARTER
            return Length(ticks=self.end + math.ceil(seconds * 1e6 / microseconds * TICKS_PER_QUARTER))
        if bars is None:
            return Length()
        since, bar = Fraction(0), Fraction(4 * TICKS_PER_QUARTER)
        if score.time_signatures:
            metre = score.time_signatures[-1]
            since, bar = metre.time / self._file_ticks_per_tick, bar * metre.numerator / metre.denominator
        return Length(ticks=round(since + bar * (math.ceil((self.end - since) / bar) + bars)))

    def followed_by(self, new: "Score", end: int | None) -> MidiFile:
        """Returns the file with a continuation, whose notes all begin at the primer's ``end`` or later."""
        rescale(new, self.music.midi.ticks_per_quarter, earliest=self._last_release)
        parts = self._voices(new) if self._is_chorale else [self._part_of(instrument_of(one)) for one in new.tracks]
        return added_to(self.music, new.tracks, parts, round((end or 0) * self._file_ticks_per_tick))

    def _part_of(self, instrument: int) -> Part | None:
        """Returns the largest part that an instrument plays, on a channel that still has it at the end."""
        music = self.music
        sizes = {part: len(track.notes) for part, track in zip(music.parts, music.score.tracks, strict=True)}
        own = [part for part in sizes if part.instrument == instrument == music.last_instruments[part.channel]]
        return max(own, key=sizes.__getitem__, default=None)

    def _voices(self, new: "Score") -> list[Part | None]:
        """Four parts go on as they are. Otherwise each voice is a new part, which sounds like the primer's first."""
        pitched = [pair for pair in zip(self.music.parts, self.music.score.tracks, strict=True) if not pair[1].is_drum]
        is_in_voices = len(pitched) == VOICES
        for track, (_, model) in zip(new.tracks, pitched if is_in_voices else pitched[:1] * VOICES, strict=True):
            track.program = model.program
            for note in track.notes:
                note.velocity = model.notes[-1].velocity
        return [part for part, _ in pitched] if is_in_voices else [None] * VOICES
