"""Writes a score as MIDI events, by itself or added to a file whose own events stay as they are."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from . import events
from .events import Event, MidiFile
from .reading import DRUMS, Channel, Music, Part, in_playing_order
from .scores import without_overlaps

if TYPE_CHECKING:
    from symusic import Score, Track

_MELODIC_CHANNELS = [number for number in range(16) if number != events.DRUM_CHANNEL]
_UNBENT = bytes([0, 64])
_RELEASE_VELOCITY = 64


def instrument_of(track: "Track") -> int:
    return DRUMS if track.is_drum else track.program


def rescale(score: "Score", ticks_per_quarter: int, earliest: int = 0) -> None:
    """Gives the notes and pedal presses another file's ticks, and has none of them begin before ``earliest``.

    symusic would round lengths apart from onsets, so that a note could run into the next.
    """
    factor = Fraction(ticks_per_quarter, score.ticks_per_quarter)
    for track in score.tracks:
        for held in (*track.notes, *track.pedals):
            start = max(round(held.time * factor), earliest)
            held.time, held.duration = start, max(round(held.end * factor) - start, 1)
        track.notes = without_overlaps(track.notes)
    score.ticks_per_quarter = ticks_per_quarter


def new_midi(score: "Score", end: int = 0) -> MidiFile:
    """Returns a file with a track for the score's tempos and time signatures, and one for each of its tracks."""
    conductor = [Event(tempo.time, events.TEMPO, tempo.mspq.to_bytes(3)) for tempo in score.tempos]
    for signature in score.time_signatures:
        data = bytes([signature.numerator, signature.denominator.bit_length() - 1, 24, 8])
        conductor.append(Event(signature.time, events.TIME_SIGNATURE, data))
    tracks = _own_tracks(score.tracks, Counter())
    return MidiFile(score.ticks_per_quarter, [_by_time(conductor), *tracks], end)


def added_to(music: Music, tracks: Sequence["Track"], parts: Sequence[Part | None], end: int = 0) -> MidiFile:
    """Returns the music's file with more notes. Each track continues one of the music's parts, or begins its own."""
    last_release = music.last_release
    # What is added was timed by the tempo and metre in which the music ends.
    written = [
        [
            event
            for event in track
            if event.tick <= last_release or event.kind not in (events.TEMPO, events.TIME_SIGNATURE)
        ]
        for track in music.midi.tracks
    ]
    notes_by_channel: Counter[Channel] = Counter(dict.fromkeys(music.last_instruments, 0))
    for part, track in zip(music.parts, music.score.tracks, strict=True):
        notes_by_channel[part.channel] += len(track.notes)
    for track, continued in zip(tracks, parts, strict=True):
        if continued:
            added = [*_resets(music, continued.channel, last_release), *_played(track, continued.channel[1])]
            written[continued.track] = _by_time(written[continued.track] + added)
    others = [track for track, part in zip(tracks, parts, strict=True) if part is None]
    return MidiFile(music.midi.ticks_per_quarter, written + _own_tracks(others, notes_by_channel), end)


def _by_time(track: list[Event]) -> list[Event]:
    return sorted(track, key=lambda event: event.tick)


def _resets(music: Music, channel: Channel, tick: int) -> Iterator[Event]:
    """Yields what undoes a channel's held pedal, bent pitch or fade-out, which would spoil all that follows."""
    own = [event for _, port, event in in_playing_order(music.midi) if (port, event.channel) == channel]
    bends = [event for event in own if event.kind == events.PITCH_BEND]
    if bends and bends[-1].data != _UNBENT:
        yield Event(max(tick, bends[-1].tick), events.PITCH_BEND, _UNBENT, channel[1])
    for controller in (events.SUSTAIN, events.VOLUME, events.EXPRESSION):
        moves = [event for event in own if event.kind == events.CONTROLLER and event.data[0] == controller]
        if moves:
            last, highest = moves[-1].data[1], max(move.data[1] for move in moves)
            if last >= 64 if controller == events.SUSTAIN else last < highest / 2:
                data = bytes([controller, 0 if controller == events.SUSTAIN else highest])
                yield Event(max(tick, moves[-1].tick), events.CONTROLLER, data, channel[1])


def _played(track: "Track", channel: int, restates_program: bool = False) -> list[Event]:
    """Returns the events of a track's notes and pedal. Within a tick, what ends comes before what begins."""
    ends = [Event(note.end, events.NOTE_OFF, bytes([note.pitch, _RELEASE_VELOCITY]), channel) for note in track.notes]
    ends += [Event(pedal.end, events.CONTROLLER, bytes([events.SUSTAIN, 0]), channel) for pedal in track.pedals]
    onsets = {note.time for note in track.notes} if restates_program else set()
    begins = [Event(tick, events.PROGRAM, bytes([track.program]), channel) for tick in onsets]
    begins += [Event(pedal.time, events.CONTROLLER, bytes([events.SUSTAIN, 127]), channel) for pedal in track.pedals]
    begins += [Event(note.time, events.NOTE_ON, bytes([note.pitch, note.velocity]), channel) for note in track.notes]
    return _by_time(ends + begins)


def _own_tracks(tracks: Sequence["Track"], notes_by_channel: Counter[Channel]) -> list[list[Event]]:
    """Gives each track a channel that is not yet in use, on a further port once the first port's fifteen are.

    Many players ignore ports. A program change leaves sounding notes alone, so for those players the tracks whose
    channels have the same number restate their program before each note.
    """
    channels: dict[int, Channel] = {}
    for index in sorted(range(len(tracks)), key=lambda index: -len(tracks[index].notes)):
        if not tracks[index].is_drum:
            channels[index] = _free_channel(notes_by_channel)
            notes_by_channel[channels[index]] += len(tracks[index].notes)
    if all(port == 0 for port, _ in notes_by_channel):
        # With no need to share, the tracks take the channels in their own order.
        channels = dict(zip(sorted(channels), sorted(channels.values()), strict=True))
    users = Counter(number for _, number in notes_by_channel)
    written = []
    for index, track in enumerate(tracks):
        port, number = channels.get(index, (0, events.DRUM_CHANNEL))
        is_shared = users[number] > 1 and not track.is_drum
        opening = [Event(0, events.TRACK_NAME, track.name.encode())]
        opening += [Event(0, events.PORT, bytes([port]))] if port else []
        opening += [] if is_shared or track.is_drum else [Event(0, events.PROGRAM, bytes([track.program]), number)]
        written.append(opening + _played(track, number, restates_program=is_shared))
    return written


def _free_channel(notes_by_channel: Counter[Channel]) -> Channel:
    """Returns, on the first port that has any, the free channel whose number has the fewest notes on other ports."""
    ports = ([(port, number) for number in _MELODIC_CHANNELS] for port in itertools.count())
    free = next(filter(None, ([one for one in port if one not in notes_by_channel] for port in ports)))
    return min(free, key=lambda one: sum(count for (_, number), count in notes_by_channel.items() if number == one[1]))
