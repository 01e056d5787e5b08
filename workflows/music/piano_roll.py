"""Draws music as a piano roll."""

from typing import TYPE_CHECKING

import numpy as np

from ...datamodules.prepare.midi import events
from ...datamodules.prepare.midi.reading import DRUMS, Music, Part

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.figure import Figure

_MAX_LEGEND_ENTRIES = 21


def _label(music: Music, part: Part) -> str:
    """Returns the name of the part's track, else that of its instrument."""
    from miditok.constants import MIDI_INSTRUMENTS

    names = (event.data for event in music.midi.tracks[part.track] if event.kind == events.TRACK_NAME)
    name = next(names, b"").decode("ascii", "ignore").strip()
    if name and name.isprintable() and [other.track for other in music.parts].count(part.track) == 1:
        return name[:30]
    return "Drums" if part.instrument == DRUMS else str(MIDI_INSTRUMENTS[part.instrument]["name"])


def piano_roll(music: Music, primer_seconds: float | None = None) -> "Figure":
    """Returns a figure with a colour for each part."""
    from matplotlib import colormaps
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    axes = figure.subplots()
    colors = colormaps["tab10" if len(music.parts) <= 10 else "tab20"]
    handles: list[Artist] = []
    labels = [_label(music, part) for part in music.parts]
    for number, track in enumerate(music.score.to("second").tracks):
        notes = track.notes.numpy()
        times = notes["time"][:, None] + notes["duration"][:, None] * np.array([0, 1, 1, 0])
        pitches = notes["pitch"][:, None] + np.array([-0.5, -0.5, 0.5, 0.5])
        corners = list(np.stack([times, pitches], axis=-1))
        bars = PolyCollection(corners, facecolor=colors(number % colors.N), edgecolor="white", linewidth=0.3)
        handles.append(axes.add_collection(bars))
    axes.autoscale_view()
    handles, labels = handles[:_MAX_LEGEND_ENTRIES], labels[:_MAX_LEGEND_ENTRIES]
    if primer_seconds is not None:
        handles.append(axes.axvline(primer_seconds, color="gray", linestyle="--"))
        labels.append("end of the primer")
    low, high = axes.get_ylim()
    octaves = [pitch for pitch in range(0, 128, 12) if low <= pitch <= high]
    axes.set_yticks(octaves, [f"C{pitch // 12 - 1}" for pitch in octaves])
    axes.set(xlabel="seconds", xlim=(0, None), axisbelow=True)
    axes.grid(axis="y", color="0.9")
    for text in figure.legend(handles, labels, loc="outside upper left", ncols=6, frameon=False).get_texts():
        text.set_parse_math(False)  # a track's name may have dollar signs
    return figure
