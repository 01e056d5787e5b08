"""A MIDI file that a model continues. The model reads its tokens, and what it writes is added to the file itself."""

import math
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np

from ...core.errors import UserError
from ...core.messages import warn
from ...datamodules.prepare.midi import events, scores
from ...datamodules.prepare.midi.events import Event, MidiFile
from ...datamodules.prepare.midi.reading import Music, Part, music_of
from ...datamodules.prepare.midi.writing import added_to, instrument_of, rescale
from ...datamodules.tokens.music_vocabulary import VOICES
from ...lit_models import CausalLM
from . import harmony
from .takes import TICKS_PER_QUARTER, Grammar, Length

if TYPE_CHECKING:
    from symusic import Score

_SIXTEENTH = TICKS_PER_QUARTER // 4
_DEFAULT_MICROSECONDS_PER_QUARTER = 500_000


def tokenization_of(grammar: Grammar) -> scores.Tokenization:
    return "remi" if grammar.has_bars else "tsd"


def _until_last_note(music: Music) -> Music:
    """Leaves out the controllers, tempos and metres after the last note, which would act on the continuation."""
    last_release = music.last_release

    def is_kept(event: Event) -> bool:
        acts = event.channel is not None or event.kind in (events.TEMPO, events.TIME_SIGNATURE)
        return event.tick <= last_release or not acts

    tracks = [list(filter(is_kept, track)) for track in music.midi.tracks]
    return music_of(MidiFile(music.midi.ticks_per_quarter, tracks))


class Primer:
    """Its times are in the ticks of a :class:`~.takes.Take`, unless they are called the file's."""

    def __init__(self, music: Music, model: CausalLM) -> None:
        assert model.tokenizer is not None
        grammar = Grammar(model.tokenizer)
        self.music = music = _until_last_note(music)
        self._is_chorale = grammar.is_chorale
        self._file_ticks_per_tick = Fraction(music.midi.ticks_per_quarter, TICKS_PER_QUARTER)
        self._bar = Fraction(4 * TICKS_PER_QUARTER)
        last_barline = 0
        if music.score.time_signatures:
            metre = music.score.time_signatures[-1]
            self._bar *= Fraction(metre.numerator, metre.denominator)
            last_barline = metre.time
        #: The file's ticks of silence that a model with bars reads first, so that its barlines are the file's also
        #: after a pickup or a change of metre.
        self._lead = round(-last_barline % (self._bar * self._file_ticks_per_tick)) if grammar.has_bars else 0
        self._barline = self._ticks(last_barline)
        self._last_onset = self._ticks(max(note.time for track in music.score.tracks for note in track.notes))
        #: The names of its tokens; and where the continuation may begin, which a last note that is held a little too
        #: long does not put off.
        if grammar.is_chorale:
            pitches = self._in_four_voices(model)
            self.names, self.end = harmony.names_of(pitches), _SIXTEENTH * len(pitches)
        else:
            self.names = scores.encode_events(self._in_last_metre(grammar), tokenization_of(grammar))
            self.end = _SIXTEENTH * round(self._ticks(music.last_release) / _SIXTEENTH)

    def _ticks(self, file_ticks: int) -> Fraction:
        return (file_ticks + self._lead) / self._file_ticks_per_tick

    def _full_units(self, end: Fraction | int, unit: Fraction | int, since: Fraction | int = 0) -> int:
        """Returns how many beats or bars the primer reaches into. A last note may hang over by a sixteenth."""
        struck = (self._last_onset + _SIXTEENTH // 2 - since) // unit + 1
        return min(max(math.ceil((end - _SIXTEENTH - since) / unit), struck), math.ceil((end - since) / unit))

    def _in_last_metre(self, grammar: Grammar) -> "Score":
        score = self.music.score.shift_time(self._lead)
        score.time_signatures = [metre.copy() for metre in list(score.time_signatures)[-1:]]
        for tempo in score.tempos:
            tempo.time = 0 if tempo.time == self._lead else tempo.time
        for metre in score.time_signatures:
            metre.time = 0
            if grammar.has_bars and not scores.has_token(metre):
                warn(f"The model has no token for {metre.numerator}/{metre.denominator}, and counts the primer in 4/4.")
        return score

    def _in_four_voices(self, model: CausalLM) -> np.ndarray:
        """Returns pitches (sixteenths, 4) like a chorale's, whose voices hardly rest, to the end of a beat.

        A bare melody gets voices under it, which only the model reads.
        """
        try:
            melody = harmony.melody_of(self.music)
        except UserError:
            pitches = scores.chorale_pitches(self.music.score)
            pitches = np.column_stack([harmony.legato(voice) for voice in pitches.T])
            scores.chorale_names(pitches)  # refuses a pitch that has no token
        else:
            pitches = np.full((len(melody), VOICES), -1)
            unread = max(len(melody) - model.context // VOICES, 0) // 4 * 4
            pitches[unread:] = harmony.harmonize(model, melody[unread:], seed=0)
        sixteenths = 4 * self._full_units(_SIXTEENTH * len(pitches), TICKS_PER_QUARTER)
        return np.pad(pitches, ((0, 3), (0, 0)), mode="edge")[:sixteenths]

    def length(self, bars: int | None, seconds: float | None) -> Length:
        """Returns where a continuation ends: so many seconds later, or so many bars after the primer's last is full."""
        if seconds is not None:
            tempos = self.music.score.tempos
            microseconds = tempos[-1].mspq if tempos else _DEFAULT_MICROSECONDS_PER_QUARTER
            return Length(ticks=self.end + math.ceil(seconds * 1e6 / microseconds * TICKS_PER_QUARTER))
        if bars is None:
            return Length()
        own_bars = self._full_units(self.end, self._bar, self._barline)
        return Length(ticks=round(self._barline + self._bar * (own_bars + bars)))

    def followed_by(self, new: "Score", end: int | None) -> MidiFile:
        """Returns the file with a continuation, whose notes all begin at the primer's ``end`` or later."""
        music = self.music
        rescale(new, music.midi.ticks_per_quarter, earliest=music.last_release + self._lead)
        new = new.shift_time(-self._lead)
        last_tick = round(end * self._file_ticks_per_tick) - self._lead if end else 0
        if not self._is_chorale:
            return added_to(music, new.tracks, [self._part_of(instrument_of(one)) for one in new.tracks], last_tick)
        # Four parts go on as they are. Otherwise each voice is a new part, which sounds like the primer's first.
        pitched = [pair for pair in zip(music.parts, music.score.tracks, strict=True) if not pair[1].is_drum]
        is_in_voices = len(pitched) == VOICES
        for track, (_, like) in zip(new.tracks, pitched if is_in_voices else pitched[:1] * VOICES, strict=True):
            track.program = like.program
            for note in track.notes:
                note.velocity = like.notes[-1].velocity
        parts = [part if is_in_voices else None for part, _ in (pitched * VOICES)[:VOICES]]
        return added_to(music, new.tracks, parts, last_tick, as_loud_as=pitched[0][0])

    def _part_of(self, instrument: int) -> Part | None:
        """Returns the largest part that an instrument plays, on a channel that still has it at the end."""
        music = self.music
        sizes = {part: len(track.notes) for part, track in zip(music.parts, music.score.tracks, strict=True)}
        own = [part for part in sizes if part.instrument == instrument == music.last_instruments[part.channel]]
        return max(own, key=sizes.__getitem__, default=None)
