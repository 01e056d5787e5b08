"""Reads and writes the events of a Standard MIDI File, each with the bytes that it has there.

symusic does not tell an event's channel. mido refuses a whole file for one odd key signature, and loses the time that
passes before a meta event that it does not know.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ....core.errors import UserError, require
from ..sources import read_bytes

MAX_BYTES = 20_000_000
DRUM_CHANNEL = 9
# The kinds of a channel's events: a status byte without the channel.
NOTE_OFF, NOTE_ON, KEY_PRESSURE, CONTROLLER, PROGRAM, CHANNEL_PRESSURE, PITCH_BEND = range(0x80, 0xF0, 0x10)
# The kinds of meta events: their first two bytes.
TRACK_NAME, PORT, END_OF_TRACK, TEMPO, TIME_SIGNATURE, KEY_SIGNATURE = 0xFF03, 0xFF21, 0xFF2F, 0xFF51, 0xFF58, 0xFF59
# Controllers.
VOLUME, EXPRESSION, SUSTAIN = 7, 11, 64
_META = 0xFF
_SYSTEM_EXCLUSIVE = (0xF0, 0xF7)


class Event(NamedTuple):
    tick: int
    kind: int
    #: What follows the status, without the length of a meta event.
    data: bytes
    #: None for meta and system-exclusive events.
    channel: int | None = None


@dataclass
class MidiFile:
    ticks_per_quarter: int
    #: Each in the order of time, and without its end-of-track event.
    tracks: list[list[Event]]
    #: The tick until which the file plays, if that is after its last event.
    end: int = 0

    @property
    def last_tick(self) -> int:
        return max([self.end, *(track[-1].tick for track in self.tracks if track)])

    def to_bytes(self) -> bytes:
        chunks = [b"MThd" + struct.pack(">IHHH", 6, 1, len(self.tracks), self.ticks_per_quarter)]
        for track in self.tracks:
            body, now = bytearray(), 0
            for event in [*track, Event(max(self.end, track[-1].tick if track else 0), END_OF_TRACK, b"")]:
                body += _number_bytes(event.tick - now) + _status_bytes(event) + event.data
                now = event.tick
            chunks.append(b"MTrk" + struct.pack(">I", len(body)) + body)
        return b"".join(chunks)


def _status_bytes(event: Event) -> bytes:
    if event.channel is not None:
        return bytes([event.kind | event.channel])
    return event.kind.to_bytes(1 if event.kind in _SYSTEM_EXCLUSIVE else 2) + _number_bytes(len(event.data))


def _number_bytes(number: int) -> bytes:
    """MIDI writes a number seven bits to a byte, and sets the top bit of all bytes but the last."""
    groups = [number & 0x7F]
    while number := number >> 7:
        groups.append(number & 0x7F | 0x80)
    return bytes(reversed(groups))


def _read_number(body: bytes, at: int) -> tuple[int, int]:
    """Returns the number that begins at a byte, and where what follows it begins."""
    number = 0
    for position in range(at, at + 4):
        number = number << 7 | body[position] & 0x7F
        if body[position] < 0x80:
            return number, position + 1
    raise ValueError("a number has more than four bytes")


def read_midi(name: str) -> MidiFile:
    """Reads a file or URL. An error gives only the cause ("it is ..."), for the list of skipped files."""
    content = read_bytes(name, MAX_BYTES)
    require(content, "it is empty")
    return parse_midi(content)


def parse_midi(content: bytes) -> MidiFile:
    require(content.startswith(b"MThd"), "it is no MIDI file")
    try:
        header_size, kind, track_count, division = struct.unpack_from(">IHHh", content, 4)
        require(division > 0, "it counts time in film frames, not in beats")
        require(kind != 2 or track_count == 1, "it holds several separate sequences (MIDI type 2)")
        tracks: list[list[Event]] = []
        at = 8 + header_size
        while len(tracks) < track_count:
            label, size = struct.unpack_from(">4sI", content, at)
            at += 8 + size
            require(at <= len(content), "it is no whole MIDI file (it is cut short)")
            if label == b"MTrk":
                tracks.append(list(_track_events(content[at - size : at])))
    except UserError:
        raise
    except (IndexError, struct.error) as error:
        raise UserError("it is no whole MIDI file (it is cut short)") from error
    except ValueError as error:
        raise UserError(f"it is no whole MIDI file ({error})") from error
    return MidiFile(division, tracks)


def _track_events(body: bytes) -> Iterator[Event]:
    at = tick = status = 0
    while at < len(body):
        gap, at = _read_number(body, at)
        tick += gap
        if body[at] == _META or body[at] in _SYSTEM_EXCLUSIVE:
            status_size = 2 if body[at] == _META else 1
            kind, channel = int.from_bytes(body[at : at + status_size]), None
            if kind == END_OF_TRACK:
                return
            size, at = _read_number(body, at + status_size)
        else:
            # An event with no status byte of its own has that of the one before.
            if body[at] >= 0x80:
                status, at = body[at], at + 1
            kind, channel = status & 0xF0, status & 0x0F
            size = 1 if kind in (PROGRAM, CHANNEL_PRESSURE) else 2
        data = body[at : at + size]
        if len(data) < size or (channel is not None and not (NOTE_OFF <= kind <= PITCH_BEND and data.isascii())):
            raise ValueError(f"the event at tick {tick:,} is broken")
        yield Event(tick, kind, data, channel)
        at += size
