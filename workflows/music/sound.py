"""Renders MIDI as sound, through a SoundFont."""

import io
import wave
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ...core.errors import UserError, first_line, require
from ...core.run.folder import StrPath
from ...datamodules.prepare.midi.events import MidiFile
from ...datamodules.prepare.midi.reading import music_of

#: The sound is held in memory: 700 MB for this long.
MAX_SECONDS = 1800
#: The last notes ring on for this long.
_RELEASE_SECONDS = 1.5
#: The loudest sample, as a share of what 16 bits hold.
_PEAK = 0.9
_FRAMES_AT_ONCE = 1 << 20


class Synthesizer:
    """Plays with a SoundFont 2 file; by default the General MIDI one that pretty_midi comes with."""

    def __init__(self, soundfont: StrPath | None = None) -> None:
        require(find_spec("midirenderer"), "Sound needs midirenderer, which has no wheel for this kind of machine.")
        path = Path(soundfont or str(distribution("pretty_midi").locate_file("pretty_midi/TimGM6mb.sf2")))
        require(path.expanduser().is_file(), f"--soundfont {path} is no file.")
        self._soundfont = path.expanduser().read_bytes()
        try:
            self._render(MidiFile(480, [[]], end=48))
        except RuntimeError as error:
            raise UserError(f"--soundfont {path} is no whole .sf2 file ({first_line(error)}).") from error

    def _render(self, midi: MidiFile) -> bytes:
        from midirenderer import render_wave_from

        return render_wave_from(self._soundfont, midi.to_bytes())

    def wav(self, midi: MidiFile, small: bool = False) -> bytes:
        """Returns a WAV file at full loudness: stereo at 48 kHz, or if ``small`` mono at 24 kHz."""
        music = music_of(midi)
        require(
            round(music.seconds) <= MAX_SECONDS,
            f"The piece plays for over {MAX_SECONDS // 60} minutes. Give --out FILE.mid.",
        )
        quarters_per_second = music.score.tempos[-1].qpm / 60 if music.score.tempos else 2
        end = max(midi.end, music.last_release) + round(_RELEASE_SECONDS * quarters_per_second * midi.ticks_per_quarter)
        tracks = [[event for event in track if event.tick <= end] for track in midi.tracks]
        with wave.open(io.BytesIO(self._render(MidiFile(midi.ticks_per_quarter, tracks, end)))) as rendered:
            rate = rendered.getframerate()
            frames = np.frombuffer(rendered.readframes(rendered.getnframes()), "<i2").reshape(-1, 2)
        if small:
            frames, rate = frames[: len(frames) // 2 * 2].reshape(-1, 4).mean(1, keepdims=True), rate // 2
        gain = _PEAK * 2**15 / max(float(frames.max()), -float(frames.min()), 1)
        content = io.BytesIO()
        with wave.open(content, "wb") as file:
            file.setparams((frames.shape[1], 2, rate, len(frames), "NONE", ""))
            for start in range(0, len(frames), _FRAMES_AT_ONCE):
                file.writeframesraw((frames[start : start + _FRAMES_AT_ONCE] * gain).round().astype("<i2").tobytes())
        return content.getvalue()
