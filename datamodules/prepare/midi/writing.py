"""Writes a score as MIDI events, by itself or added to a file whose own events stay as they are."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from statistics import median_high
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
_DEFAULT_LEVELS = {events.VOLUME: 100, events.EXPRESSION: 127}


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
    tracks = _own_tracks(score.tracks, Counter(), {})
    return MidiFile(score.ticks_per_quarter, [_by_time(conductor), *tracks], end)


def added_to(
    music: Music, tracks: Sequence["Track"], parts: Sequence[Part | None], end: int = 0, as_loud_as: Part | None = None
) -> MidiFile:
    """Returns the music's file with more notes.

    Args:
        music: Its own events stay as they are.
        tracks: The notes to add.
        parts: For each track the part that it continues after the music's last note, or None if it is a new one.
        end: The tick until which the file plays.
        as_loud_as: The new parts get this one's volume and expression.
    """
    written = [list(track) for track in music.midi.tracks]
    notes_by_channel: Counter[Channel] = Counter()
    for part, track in zip(music.parts, music.score.tracks, strict=True):
        notes_by_channel[part.channel] += len(track.notes)
    for channel in dict.fromkeys(part.channel for part in parts if part):
        for number, event in _resets(music, channel):
            written[number].append(event)
    for track, continued in zip(tracks, parts, strict=True):
        if continued:
            written[continued.track] += _played(track, continued.channel[1])
    others = [track for track, part in zip(tracks, parts, strict=True) if part is None]
    # A file may have set the levels of a channel on which it plays nothing.
    levels = _usual_levels(_events_of(music, as_loud_as.channel)) if as_loud_as else _DEFAULT_LEVELS
    own_tracks = _own_tracks(others, notes_by_channel, levels)
    return MidiFile(music.midi.ticks_per_quarter, [*map(_by_time, written), *own_tracks], end)


def _by_time(track: list[Event]) -> list[Event]:
    return sorted(track, key=lambda event: event.tick)


def _events_of(music: Music, channel: Channel) -> list[tuple[int, Event]]:
    """Returns a channel's events in the order of time, each after the number of its track."""
    return [(track, event) for track, port, event in in_playing_order(music.midi) if (port, event.channel) == channel]


def _usual_levels(channel_events: list[tuple[int, Event]]) -> dict[int, int]:
    """Returns the volume and the expression with which a channel's notes are struck, as the median over the notes."""
    levels, at_strikes = dict(_DEFAULT_LEVELS), []
    for _, event in channel_events:
        if event.kind == events.CONTROLLER and event.data[0] in levels:
            levels = levels | {event.data[0]: event.data[1]}
        elif event.kind == events.NOTE_ON and event.data[1]:
            at_strikes.append(levels)
    return {controller: median_high(one[controller] for one in at_strikes) for controller in levels}


def _resets(music: Music, channel: Channel) -> Iterator[tuple[int, Event]]:
    """Yields a track and an event to undo a channel's held pedal, bent pitch or fade-out after the last note."""
    own = _events_of(music, channel)
    usual = _usual_levels(own)
    settings = (pair for pair in own if pair[1].kind in (events.PITCH_BEND, events.CONTROLLER))
    last_settings = {
        event.data[0] if event.kind == events.CONTROLLER else None: (track, event) for track, event in settings
    }
    for controller, (track, event) in last_settings.items():
        if controller is None and event.data != _UNBENT:
            data = _UNBENT
        elif controller == events.SUSTAIN and event.data[1] >= 64:
            data = bytes([controller, 0])
        elif controller in usual and event.data[1] < usual[controller] / 2:
            data = bytes([controller, usual[controller]])
        else:
            continue
        yield track, Event(music.last_release, event.kind, data, event.channel)


def _played(track: "Track", channel: int, restates_program: bool = False) -> list[Event]:
    """Returns the events of a track's notes and pedal. Within a tick, what ends comes before what begins."""
    ends = [Event(note.end, events.NOTE_OFF, bytes([note.pitch, _RELEASE_VELOCITY]), channel) for note in track.notes]
    ends += [Event(pedal.end, events.CONTROLLER, bytes([events.SUSTAIN, 0]), channel) for pedal in track.pedals]
    onsets = {note.time for note in track.notes} if restates_program else set()
    begins = [Event(tick, events.PROGRAM, bytes([track.program]), channel) for tick in onsets]
    begins += [Event(pedal.time, events.CONTROLLER, bytes([events.SUSTAIN, 127]), channel) for pedal in track.pedals]
    begins += [Event(note.time, events.NOTE_ON, bytes([note.pitch, note.velocity]), channel) for note in track.notes]
    return _by_time(ends + begins)


def _own_tracks(
    tracks: Sequence["Track"], notes_by_channel: Counter[Channel], levels: dict[int, int]
) -> list[list[Event]]:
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
        if not is_shared:
            opening += [Event(0, events.CONTROLLER, bytes(level), number) for level in levels.items()]
        written.append(opening + _played(track, number, restates_program=is_shared))
    return written


def _free_channel(notes_by_channel: Counter[Channel]) -> Channel:
    """Returns, on the first port that has any, the free channel whose number has the fewest notes on other ports."""
    ports = ([(port, number) for number in _MELODIC_CHANNELS] for port in itertools.count())
    free = next(filter(None, ([one for one in port if one not in notes_by_channel] for port in ports)))
    return min(free, key=lambda one: sum(count for (_, number), count in notes_by_channel.items() if number == one[1]))
