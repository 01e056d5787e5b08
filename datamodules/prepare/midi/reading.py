"""Turns a MIDI file's events into notes and pedal presses. An event acts on its channel, whichever track holds it."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ....core.errors import require
from . import events
from .events import Event, MidiFile

if TYPE_CHECKING:
    from symusic import Score

MAX_BEATS = 200_000
DRUMS = -1
#: symusic counts ticks in 32 bits.
_MAX_TICKS = 2**31 - 1
#: A port, and one of its sixteen channels.
Channel = tuple[int, int]


class Part(NamedTuple):
    """The notes that one track plays on one channel with one instrument."""

    track: int
    channel: Channel
    #: A General MIDI program from 0, or ``DRUMS``.
    instrument: int


@dataclass
class Music:
    midi: MidiFile
    #: It has a track for each of the ``parts``.
    score: "Score"
    parts: list[Part]
    #: Each channel's instrument when the file ends.
    last_instruments: dict[Channel, int]
    #: What was mended or left out, by the names of :mod:`.changes`.
    changes: Counter[str]

    @property
    def last_release(self) -> int:
        return max(note.end for track in self.score.tracks for note in track.notes)

    @property
    def seconds(self) -> float:
        """The time until the last note ends."""
        return max(note.end for track in self.score.to("second").tracks for note in track.notes)


class _KeyMove(NamedTuple):
    tick: int
    #: 0 for a release.
    velocity: int
    part: Part


#: A strike, and the tick at which its note ends.
_Note = tuple[_KeyMove, int]


def in_playing_order(midi: MidiFile) -> Iterator[tuple[int, int, Event]]:
    """Yields the track, the port and the event, for all tracks' events in the order of time.

    Within a tick, what any track does before its first note comes before all notes, as a program change is meant to.
    """
    placed = []
    for number, track in enumerate(midi.tracks):
        # Some files name a track's port only after its program change.
        port = next((event.data[0] for event in track if event.kind == events.PORT and event.data), 0)
        last_strike = -1
        for event in track:
            if event.kind == events.NOTE_ON and event.data[1]:
                last_strike = event.tick
            placed.append((2 * event.tick + (last_strike == event.tick), number, port, event))
    placed.sort(key=lambda entry: entry[0])
    return (entry[1:] for entry in placed)


def read_music(name: str) -> Music:
    """Reads a MIDI file that has notes. An error gives only the cause ("it is ..."), for the list of skipped files."""
    return music_of(events.read_midi(name))


def music_of(midi: MidiFile) -> Music:
    changes: Counter[str] = Counter()
    instruments: dict[Channel, int] = {}
    keys: dict[tuple[Channel, int], list[_KeyMove]] = defaultdict(list)
    pedal_moves: dict[Channel, list[_KeyMove]] = defaultdict(list)
    meta_events = []
    for track, port, event in in_playing_order(midi):
        if event.channel is None:
            meta_events.append(event)
            continue
        channel = (port, event.channel)
        part = Part(track, channel, instruments.setdefault(channel, DRUMS if channel[1] == events.DRUM_CHANNEL else 0))
        if event.kind in (events.NOTE_ON, events.NOTE_OFF):
            velocity = event.data[1] if event.kind == events.NOTE_ON else 0
            keys[channel, event.data[0]].append(_KeyMove(event.tick, velocity, part))
        elif event.kind == events.PROGRAM:
            instruments[channel] = DRUMS if part.instrument == DRUMS else event.data[0]
        elif event.kind == events.CONTROLLER and event.data[0] == events.SUSTAIN:
            pedal_moves[channel].append(_KeyMove(event.tick, event.data[1] >= 64, part))
        else:
            changes["pitch_bends" if event.kind == events.PITCH_BEND else "controllers"] += 1

    last_move = max((moves[-1].tick for moves in keys.values()), default=0)
    notes: dict[Part, list[tuple[int, int, int, int]]] = defaultdict(list)
    for (_, pitch), moves in keys.items():
        for strike, end in _notes_of_key(moves, last_move, midi.ticks_per_quarter, changes):
            notes[strike.part].append((strike.tick, end - strike.tick, pitch, strike.velocity))
    require(notes, "it has no notes")
    last_release = max(onset + length for part in notes.values() for onset, length, _, _ in part)
    last_tick = max([last_release, *(moves[-1].tick for moves in pedal_moves.values())])
    require(last_tick <= min(MAX_BEATS * midi.ticks_per_quarter, _MAX_TICKS), f"it is longer than {MAX_BEATS:,} beats")

    import symusic

    score = _score_of_meta_events([event for event in meta_events if event.tick <= last_release], midi, changes)
    parts = sorted(notes)
    pedals: dict[Part, list[tuple[int, int]]] = defaultdict(list)
    largest = {(part.channel, part.instrument): part for part in sorted(parts, key=lambda part: len(notes[part]))}
    for channel, moves in pedal_moves.items():
        for press, end in _presses(moves, last_tick):
            if holder := largest.get((channel, press.part.instrument)):
                pedals[holder].append((press.tick, end - press.tick))
            else:
                changes["pedals"] += 1
    for part in parts:
        score_track = symusic.Track("", max(part.instrument, 0), part.instrument == DRUMS)
        score_track.notes = [symusic.Note(*note) for note in sorted(notes[part])]
        score_track.pedals = [symusic.Pedal(*pedal) for pedal in pedals[part]]
        score.tracks.append(score_track)
    return Music(midi, score, parts, instruments, changes)


def _notes_of_key(moves: list[_KeyMove], last_move: int, beat: int, changes: Counter[str]) -> list[_Note]:
    """Pairs the strikes and releases of one key: within each track, and then what is left across tracks."""
    by_track = defaultdict(list)
    for number, move in enumerate(moves):
        by_track[move.part.track].append(number)
    ends: dict[int, int] = {}
    left = sorted(number for numbers in by_track.values() for number in _pair(moves, numbers, ends))
    unpaired = set(_pair(moves, left, ends))
    next_strike = None
    for number in reversed(range(len(moves))):
        move = moves[number]
        if number in unpaired:
            changes["missing_note_offs" if move.velocity else "stray_note_offs"] += 1
            if move.velocity:
                ends[number] = max(last_move, move.tick + beat) if next_strike is None else next_strike
        if move.velocity:
            next_strike = move.tick
    return [(moves[number], end) for number, end in ends.items()]


def _pair(moves: list[_KeyMove], numbers: list[int], ends: dict[int, int]) -> list[int]:
    """Enters in ``ends`` when each strike among these moves is released. Returns the moves that have no partner.

    Of notes that overlap, the first to begin is the first to end. One missing release would then shift all later ones,
    so the strikes without one are set aside first: those that stay open when the moves are matched like brackets.
    """
    open_strikes, stray = [], []
    for number in numbers:
        if moves[number].velocity:
            open_strikes.append(number)
        elif open_strikes:
            open_strikes.pop()
        else:
            stray.append(number)
    sounding: deque[int] = deque()
    for number in sorted(set(numbers).difference(open_strikes, stray)):
        if moves[number].velocity:
            sounding.append(number)
        else:
            ends[sounding.popleft()] = moves[number].tick
    return open_strikes + stray


def _presses(moves: list[_KeyMove], last_tick: int) -> Iterator[_Note]:
    press = None
    for move in moves:
        if move.velocity:
            press = press or move
        elif press:
            yield press, move.tick
            press = None
    if press:
        yield press, last_tick


def _score_of_meta_events(meta_events: list[Event], midi: MidiFile, changes: Counter[str]) -> "Score":
    """Returns a score with the tempos and time signatures, and no track."""
    import symusic

    score = symusic.Score(midi.ticks_per_quarter)
    for tick, kind, data, _ in meta_events:
        if kind == events.TEMPO and int.from_bytes(data[:3]):
            score.tempos.append(symusic.Tempo(tick, mspq=int.from_bytes(data[:3])))
        elif kind == events.TIME_SIGNATURE and len(data) >= 2 and data[0] and data[1] < 8:
            score.time_signatures.append(symusic.TimeSignature(tick, data[0], 2 ** data[1]))
        elif kind == events.KEY_SIGNATURE:
            changes["key_signatures"] += 1
    if {(signature.numerator, signature.denominator) for signature in score.time_signatures} == {(1, 4)}:
        # Nobody counts a whole piece in 1/4. Programs write it when they know the beats and not the bars.
        changes["placeholder_time_signatures"] += len(score.time_signatures)
        score.time_signatures = []
    return score
