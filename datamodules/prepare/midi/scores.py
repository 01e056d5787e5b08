"""Converts between MIDI scores and token names: MidiTok's events, or a chorale's grid of four voices."""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Literal

import numpy as np

from ....core.errors import UserError, first_line, require
from ...tokens.music_vocabulary import CHORALE_TEMPO, END, REST, START, STEPS_PER_BEAT, VOICES
from ..sources import read_bytes
from .events import MAX_BYTES
from .reading import MAX_BEATS

if TYPE_CHECKING:
    from miditok import MusicTokenizer
    from symusic import Note, Score, TimeSignature

#: tsd tells the time between events. remi tells bars, their time signatures, and each event's place in its bar.
Tokenization = Literal["tsd", "remi"]
LONGEST_NOTE_BEATS = 16
TEMPO_RANGE = (20, 320)
#: The numerators that have a token, by denominator.
TIME_SIGNATURES = {2: [1, 2, 3, 4], 4: [1, 2, 3, 4, 5, 6, 7, 8], 8: [1, 2, 3, 4, 5, 6, 7, 8, 9, 12]}
# A chorale has the pitches of a piano.
LOWEST_PITCH = 21
HIGHEST_PITCH = 108
CHORALE_NAMES = [START, REST, *(f"Pitch_{pitch}" for pitch in range(LOWEST_PITCH, HIGHEST_PITCH + 1))]
_CHORALE_VELOCITY = 80
_TICKS_PER_SIXTEENTH = 120


@cache
def _event_tokenizer(tokenization: Tokenization) -> "MusicTokenizer":
    """Returns MidiTok's tokenizer. Prepared folders and checkpoints store its tokens, so its settings are fixed."""
    from miditok import REMI, TSD, TokenizerConfig

    config = TokenizerConfig(
        pitch_range=(0, 127),
        drums_pitch_range=(0, 127),
        beat_res={(0, 2): STEPS_PER_BEAT, (2, 8): 8, (8, LONGEST_NOTE_BEATS): 2},
        special_tokens=["PAD", START, END],
        use_programs=True,
        program_changes=True,
        use_sustain_pedals=True,
        use_time_signatures=tokenization == "remi",
        **({"time_signature_range": TIME_SIGNATURES} if tokenization == "remi" else {}),
        use_tempos=True,
        num_tempos=128,
        tempo_range=TEMPO_RANGE,
        log_tempos=True,
        delete_equal_successive_tempo_changes=True,
    )
    return REMI(config) if tokenization == "remi" else TSD(config)


def has_token(signature: "TimeSignature") -> bool:
    return signature.numerator in TIME_SIGNATURES.get(signature.denominator, ())


def event_names(tokenization: Tokenization = "tsd") -> list[str]:
    """Returns the names of all event tokens, by id."""
    return list(_event_tokenizer(tokenization).vocab)


def read_score(name: str) -> "Score":
    """Reads a MIDI file by the first rules: each track by itself. An error gives only the cause ("it is ...")."""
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


def _separate_pedals(score: "Score", steps_per_quarter: int) -> None:
    """Leaves each instrument the pedal presses of one track, with a gap between them.

    MidiTok merges the tracks of one instrument, and then the presses that touch, so that one would swallow the rest.
    """
    gap = math.ceil(score.ticks_per_quarter / steps_per_quarter) + 1
    for instrument in {(track.is_drum, track.program) for track in score.tracks}:
        tracks = [track for track in score.tracks if (track.is_drum, track.program) == instrument]
        most_pedals = max((track.pedals for track in tracks), key=len)
        pedals = sorted((pedal.copy() for pedal in most_pedals), key=lambda pedal: pedal.time)
        for pedal, following in pairwise(pedals):
            pedal.duration = max(1, min(pedal.duration, following.time - gap - pedal.time))
        for track in tracks:
            track.pedals = []
        max(tracks, key=lambda track: len(track.notes)).pedals = pedals


def encode_events(score: "Score", tokenization: Tokenization = "tsd") -> list[str]:
    """Returns the names of a score's event tokens, with no start or end token."""
    score = score.copy()
    in_halves = tokenization == "remi" and any(signature.denominator == 2 for signature in score.time_signatures)
    _separate_pedals(score, STEPS_PER_BEAT // 2 if in_halves else STEPS_PER_BEAT)
    with warnings.catch_warnings(action="ignore"):
        return _event_tokenizer(tokenization).encode(score).tokens


def decode_events(names: Sequence[str], tokenization: Tokenization = "tsd") -> "Score":
    """Returns the score of event tokens, in which every note ends before its key is pressed again."""
    from miditok import TokSequence

    score = _event_tokenizer(tokenization).decode(
        TokSequence(tokens=[name for name in names if name not in (START, END)])
    )
    for track in score.tracks:
        track.notes = without_overlaps(track.notes)
    score.tracks = [track for track in score.tracks if len(track.notes)]
    return score


def without_overlaps(notes: "Sequence[Note]") -> "list[Note]":
    """Ends each note where the next of its pitch begins. Of notes that begin together, it keeps the longest."""
    kept: list[Note] = []
    for note in sorted(notes, key=lambda note: (note.pitch, note.time, -note.duration)):
        if kept and kept[-1].pitch == note.pitch:
            if kept[-1].time == note.time:
                continue
            kept[-1].duration = min(kept[-1].duration, note.time - kept[-1].time)
        kept.append(note)
    return sorted(kept, key=lambda note: note.time)


def chorale_names(pitches: np.ndarray) -> list[str]:
    """Returns the tokens of ``pitches`` (sixteenths, 4): soprano, alto, tenor and bass in turn. A rest is -1."""
    outside = pitches[(pitches != -1) & ((pitches < LOWEST_PITCH) | (pitches > HIGHEST_PITCH))]
    if len(outside):
        raise UserError(f"it has the pitch {outside[0]}, and a chorale's run from {LOWEST_PITCH} to {HIGHEST_PITCH}")
    return [REST if pitch == -1 else f"Pitch_{pitch}" for pitch in pitches.ravel().tolist()]


def encode_chorale(score: "Score") -> list[str]:
    return chorale_names(chorale_pitches(score))


def chorale_pitches(score: "Score") -> np.ndarray:
    """Returns a score's pitches (sixteenths, 4). A rest is -1.

    Four tracks of single notes are the four voices. Otherwise each sixteenth's notes fill the voices from the top down.
    """
    # With four ticks a quarter, a tick is a sixteenth.
    tracks = [track for track in score.resample(4, min_dur=1).tracks if len(track.notes) and not track.is_drum]
    require(tracks, "it has only drums")
    sixteenths = max(note.end for track in tracks for note in track.notes)
    piano_roll = np.zeros((sixteenths, len(tracks), 128), dtype=bool)
    for index, track in enumerate(tracks):
        for note in track.notes:
            piano_roll[note.time : note.end, index, note.pitch] = True
    pitches = np.where(piano_roll, np.arange(128, dtype=np.int8), -1)
    if len(tracks) == VOICES and piano_roll.sum(axis=2).max() == 1:
        return pitches.max(axis=2)
    notes_at_once = piano_roll.any(axis=1).sum(axis=1).max()
    require(notes_at_once <= VOICES, "it has more than four notes at once, and a chorale has four voices")
    highest_first = np.sort(pitches.max(axis=1))[:, ::-1]
    return highest_first[:, :VOICES]


def decode_chorale(names: Sequence[str]) -> "Score":
    """Returns the score of a chorale's tokens, as far as they make whole sixteenths."""
    pitches = [-1 if name == REST else int(name.removeprefix("Pitch_")) for name in names if name != START]
    return chorale_score(np.array(pitches[: len(pitches) - len(pitches) % VOICES], int).reshape(-1, VOICES))


def chorale_score(pitches: np.ndarray) -> "Score":
    """Returns four tracks for pitches (sixteenths, 4). A held note and a repeated one look alike, and are held."""
    import symusic

    score = symusic.Score(4 * _TICKS_PER_SIXTEENTH)
    score.tempos.append(symusic.Tempo(0, CHORALE_TEMPO))
    for voice, label in enumerate(("Soprano", "Alto", "Tenor", "Bass")):
        track = symusic.Track(label)
        time = 0
        for pitch, repeats in groupby(pitches[:, voice].tolist()):
            duration = _TICKS_PER_SIXTEENTH * len(list(repeats))
            if pitch != -1:
                track.notes.append(symusic.Note(time, duration, pitch, _CHORALE_VELOCITY))
            time += duration
        score.tracks.append(track)
    return score
