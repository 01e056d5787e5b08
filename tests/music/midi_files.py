"""Writes and reads MIDI files with mido, which shares no code with litrig's reader and writer."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import mido


def note(tick, length, pitch=60, channel=0, velocity=80):
    return [on(tick, pitch, channel, velocity), off(tick + length, pitch, channel)]


def on(tick, pitch=60, channel=0, velocity=80):
    return mido.Message("note_on", time=tick, note=pitch, channel=channel, velocity=velocity)


def off(tick, pitch=60, channel=0):
    return mido.Message("note_off", time=tick, note=pitch, channel=channel)


def program(tick, number, channel=0):
    return mido.Message("program_change", time=tick, program=number, channel=channel)


def control(tick, number, value, channel=0):
    return mido.Message("control_change", time=tick, control=number, value=value, channel=channel)


def meta(kind, tick=0, **values):
    return mido.MetaMessage(kind, time=tick, **values)


def save(path, *tracks, ticks_per_beat=480):
    """Each message's time is its tick from the start."""
    file = mido.MidiFile(ticks_per_beat=ticks_per_beat)
    for messages in tracks:
        messages = sorted(messages, key=lambda message: message.time)
        before = [0, *(message.time for message in messages)]
        file.tracks.append([one.copy(time=one.time - tick) for one, tick in zip(messages, before, strict=False)])
    file.save(path)
    return str(path)


def messages(path):
    """Returns each track's messages, with ticks from the start as their times, and without its end."""
    tracks = []
    for track in mido.MidiFile(path).tracks:
        tick = 0
        timed = [message.copy(time=(tick := tick + message.time)) for message in track]
        tracks.append([message for message in timed if message.type != "end_of_track"])
    return tracks


class Heard(NamedTuple):
    start: int
    end: int
    pitch: int
    program: int
    channel: object


def heard(path, knows_ports=True):
    """Returns the notes as a player would sound them. It fails on a key that is struck twice, or never released."""
    events = []
    for track in messages(path):
        port = next((one.port for one in track if one.type == "midi_port" and knows_ports), 0)
        events += [(one, (port, one.channel)) for one in track if hasattr(one, "channel")]
    programs, down, notes = defaultdict(int), {}, []
    for message, channel in sorted(events, key=lambda event: event[0].time):
        if message.type == "program_change":
            programs[channel] = message.program
        elif message.type == "note_on" and message.velocity:
            assert (channel, message.note) not in down
            down[channel, message.note] = message.time, programs[channel]
        elif message.type in ("note_on", "note_off"):
            start, instrument = down.pop((channel, message.note))
            notes.append(Heard(start, message.time, message.note, instrument, channel))
    assert not down
    return sorted(notes)


def waltz(path="waltz.mid", ticks_per_beat=480, more=()):
    """Four bars of 3/4 in D, at a tempo and with velocities and onsets that lie between the tokens' levels."""
    opening = [
        meta("time_signature", numerator=3, denominator=4),
        meta("set_tempo", tempo=612_345),
        meta("key_signature", key="D"),
        program(0, 0, channel=3),
        *more,
    ]
    pitches = [62, 66, 69, 74, 73, 71, 69, 67, 66, 64, 61, 62]
    notes = [note(ticks_per_beat * n + 3, ticks_per_beat - 4, pitch, 3, 50 + n) for n, pitch in enumerate(pitches)]
    return save(Path(path), opening + [message for pair in notes for message in pair], ticks_per_beat=ticks_per_beat)
