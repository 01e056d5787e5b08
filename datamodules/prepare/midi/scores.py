"""MIDI files to token names and back."""

import warnings
from collections.abc import Sequence
from functools import cache
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from ....core.errors import UserError, first_line, require
from ...tokens.music_vocabulary import END, REST, START, VOICES
from ..sources import read_bytes

MAX_BYTES = 20_000_000
MAX_BEATS = 200_000
CHORALE_NAMES = [START, REST, *(f"Pitch_{pitch}" for pitch in range(21, 109))]
_CHORALE_TEMPO = 80


@cache
def _events() -> Any:
    """Prepared folders and checkpoints hold these tokens' names, so the settings are part of the format."""
    from miditok import TSD, TokenizerConfig

    config = TokenizerConfig(
        pitch_range=(0, 127),
        drums_pitch_range=(0, 127),
        beat_res={(0, 2): 24, (2, 8): 8, (8, 16): 2},
        special_tokens=["PAD", START, END],
        use_programs=True,
        program_changes=True,
        use_sustain_pedals=True,
        use_time_signatures=False,
        use_tempos=True,
        num_tempos=128,
        tempo_range=(20, 320),
        log_tempos=True,
        delete_equal_successive_tempo_changes=True,
    )
    return TSD(config)


def event_names() -> list[str]:
    return list(_events().vocab)


def read_score(name: str) -> Any:
    """A ``symusic.Score`` with at least one note. The error's text is the cause alone."""
    import symusic

    content = read_bytes(name, MAX_BYTES)
    require(content, "it is empty")
    try:
        score = symusic.Score.from_midi(content)
    except (RuntimeError, ValueError, IndexError, MemoryError) as error:
        raise UserError(f"it is no whole MIDI file ({first_line(error)[:80]})") from error
    require(score.note_num(), "it has no notes")
    require(
        score.ticks_per_quarter > 0 and score.start() >= 0 and score.end() <= MAX_BEATS * score.ticks_per_quarter,
        f"it is longer than {MAX_BEATS:,} beats",
    )
    return score


def _settle_pedals(score: Any) -> None:
    """Tracks of one instrument are merged, and so are pedals that touch: one long press would swallow all the rest."""
    gap = -(-score.ticks_per_quarter // 24) + 1
    for instrument in {(track.is_drum, track.program) for track in score.tracks}:
        tracks = [track for track in score.tracks if (track.is_drum, track.program) == instrument]
        pedals = sorted((pedal.copy() for pedal in max((t.pedals for t in tracks), key=len)), key=lambda p: p.time)
        for pedal, following in pairwise(pedals):
            pedal.duration = max(1, min(pedal.duration, following.time - gap - pedal.time))
        for number, track in enumerate(sorted(tracks, key=lambda track: -len(track.notes))):
            track.pedals = [] if number else pedals


def encode_events(score: Any) -> list[str]:
    score = score.copy()
    _settle_pedals(score)
    with warnings.catch_warnings(action="ignore"):
        return _events().encode(score).tokens


def decode_events(names: Sequence[str]) -> Any:
    """A score in which every note and pedal ends before its key is pressed again."""
    from miditok import TokSequence

    score = _events().decode(TokSequence(tokens=[name for name in names if name not in (START, END)]))
    for track in score.tracks:
        kept: list[Any] = []
        for note in sorted(track.notes, key=lambda note: (note.pitch, note.time, -note.duration)):
            if kept and kept[-1].pitch == note.pitch:
                if kept[-1].time == note.time:
                    continue
                kept[-1].duration = min(kept[-1].duration, note.time - kept[-1].time)
            kept.append(note)
        track.notes = sorted(kept, key=lambda note: note.time)
    score.tracks = [track for track in score.tracks if len(track.notes)]
    return score


def chorale_names(steps: np.ndarray) -> list[str]:
    """Pitches (sixteenths, 4), with -1 for a rest, as soprano, alto, tenor and bass in turn."""
    outside = steps[(steps != -1) & ((steps < 21) | (steps > 108))]
    require(not len(outside), f"it has the pitch {outside[:1].sum()}, and a chorale's run from 21 to 108")
    return [REST if pitch == -1 else f"Pitch_{pitch}" for pitch in steps.ravel().tolist()]


def encode_chorale(score: Any) -> list[str]:
    """Four tracks are the four voices. Otherwise the notes that sound at each sixteenth are, from the top down."""
    tracks = [track for track in score.resample(4, min_dur=1).tracks if len(track.notes) and not track.is_drum]
    require(tracks, "it has only drums")
    sounding = np.zeros((max(note.end for track in tracks for note in track.notes), len(tracks), 128), dtype=bool)
    for number, track in enumerate(tracks):
        for note in track.notes:
            sounding[note.time : note.end, number, note.pitch] = True
    pitches = np.where(sounding, np.arange(128, dtype=np.int8), -1)
    if len(tracks) == VOICES and sounding.sum(2).max() == 1:
        return chorale_names(pitches.max(2))
    require(
        sounding.any(1).sum(1).max() <= VOICES, "it has more than four notes at once, and a chorale has four voices"
    )
    return chorale_names(np.sort(pitches.max(1))[:, : -VOICES - 1 : -1])


def decode_chorale(names: Sequence[str]) -> Any:
    """The tokens do not tell a held note from a repeated one, so repeats are joined."""
    import symusic

    score, names = symusic.Score(480), [name for name in names if name != START]
    score.tempos.append(symusic.Tempo(0, _CHORALE_TEMPO))
    for voice, label in enumerate(("Soprano", "Alto", "Tenor", "Bass")):
        track, time = symusic.Track(label), 0
        for name, held in groupby(names[voice : len(names) - len(names) % VOICES : VOICES]):
            length = 120 * len(list(held))
            if name != REST:
                track.notes.append(symusic.Note(time, length, int(name.removeprefix("Pitch_")), 80))
            time += length
        score.tracks.append(track)
    return score
