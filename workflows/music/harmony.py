"""Writes alto, tenor and bass under a melody, with a model of chorales."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...core.errors import require
from ...datamodules.prepare.midi import scores
from ...datamodules.prepare.midi.events import MidiFile
from ...datamodules.prepare.midi.reading import Music
from ...datamodules.prepare.midi.writing import added_to, rescale
from ...datamodules.tokens.music_vocabulary import START, VOICES
from ...lit_models import CausalLM
from ...lit_models.language.sampling import Decoder, seeded_generator, token_probabilities

if TYPE_CHECKING:
    from symusic import Track

MAX_BEATS = 2000
DEFAULT_TEMPERATURE = 0.6
_REST = -1
_SIXTEENTHS_PER_BEAT = 4
#: Harmonizations that are written side by side.
PARTICLES = 24
#: In nats. It is finite, so that a voice always has a pitch left to take.
_PARALLEL_COST = 30.0
#: The most tokens that each looks back.
_CONTEXT = 256
#: A melody whose median pitch is outside of these is moved by octaves for the model, and the voices are moved back.
_SOPRANO_MEDIANS = range(64, 78)
#: In semitones. So moved, a melody this wide still has tokens.
_WIDEST_MELODY = 31


def melody_of(music: Music) -> np.ndarray:
    """Returns the pitch at each sixteenth, (sixteenths,), or -1 in a rest. A gap of less than a beat is no rest."""
    per_sixteenth = music.midi.ticks_per_quarter / _SIXTEENTHS_PER_BEAT
    notes = sorted((note for track in _pitched(music) for note in track.notes), key=lambda note: note.time)
    require(notes, "it has only drums")
    require(music.last_release <= MAX_BEATS * music.midi.ticks_per_quarter, f"it is longer than {MAX_BEATS:,} beats")
    for note, following in pairwise(notes):
        # Neither a legato's overlap nor a grace note makes a chord.
        is_within = following.time - note.time < per_sixteenth / 4 or following.end <= note.end
        require(
            not is_within or min(note.end, following.end) - following.time < 0.75 * per_sixteenth,
            f"it has two notes at once at beat {following.time // music.midi.ticks_per_quarter + 1}, and a melody "
            "has one. Save the melody alone",
        )
    pitches = [note.pitch for note in notes]
    require(max(pitches) - min(pitches) <= _WIDEST_MELODY, f"it spans more than {_WIDEST_MELODY} semitones")
    spans = [(round(note.time / per_sixteenth), round(note.end / per_sixteenth), note.pitch) for note in notes]
    melody = np.full(max(max(end, start + 1) for start, end, _ in spans), _REST)
    # A note that is too short for the grid gets a sixteenth only if no other note has it.
    for start, end, pitch in sorted(spans, key=lambda span: span[1] > span[0]):
        melody[start : max(end, start + 1)] = pitch
    return legato(melody)


def legato(melody: np.ndarray) -> np.ndarray:
    """Holds each of a voice's pitches (sixteenths,) through a gap of less than a beat."""
    melody = melody.copy()
    for last, following in pairwise(np.flatnonzero(melody != _REST)):
        if following - last <= _SIXTEENTHS_PER_BEAT:
            melody[last:following] = melody[last]
    return melody


def _pitched(music: Music) -> list["Track"]:
    return [track for track in music.score.tracks if not track.is_drum]


def harmonize(
    model: CausalLM,
    melody: np.ndarray,
    seed: int,
    temperature: float = DEFAULT_TEMPERATURE,
    top_k: int | None = None,
    top_p: float | None = None,
    use_cache: bool = True,
    particles: int = PARTICLES,
    avoids_parallels: bool = True,
) -> np.ndarray:
    """Returns the pitches (sixteenths, 4) of a chorale with this soprano. Where it rests, all voices do.

    The model writes from left to right, and cannot see where the melody goes. So this is sequential Monte Carlo: many
    harmonizations grow side by side, and those that foresaw the melody's next note replace those that did not.
    """
    assert model.tokenizer is not None
    sounding = np.flatnonzero(melody != _REST)
    median = int(np.median(melody[sounding]))
    octaves = 0 if median in _SOPRANO_MEDIANS else round((median - np.mean(_SOPRANO_MEDIANS)) / 12)
    # Chorales hardly ever rest, so the model is told that the last note is held.
    first = sounding[0] - sounding[0] % _SIXTEENTHS_PER_BEAT
    held = sounding[np.maximum(np.searchsorted(sounding, np.arange(first, len(melody)), "right") - 1, 0)]
    soprano = [model.tokenizer.vocabulary[name] for name in scores.chorale_names(melody[held] - 12 * octaves)]
    lowest = model.tokenizer.vocabulary[f"Pitch_{scores.LOWEST_PITCH}"]
    sharpen = partial(token_probabilities, temperature=temperature, top_k=top_k, top_p=top_p)
    ids = _draw_voices(model, soprano, lowest, seeded_generator(seed), sharpen, use_cache, particles, avoids_parallels)
    pitches = np.full((len(melody), VOICES), _REST)
    pitches[first:] = np.maximum(ids - ids[:, :1] + melody[held, None], 0)
    pitches[melody == _REST] = _REST
    return pitches


def _draw_voices(
    model: CausalLM,
    soprano: list[int],
    lowest: int,
    generator: torch.Generator,
    sharpen: Callable[[Tensor], Tensor],
    use_cache: bool,
    particles: int,
    avoids_parallels: bool,
) -> np.ndarray:
    """Returns ids (sixteenths, 4), with the lower voices' from ``lowest`` up to the soprano's."""
    assert model.tokenizer is not None
    ids = torch.zeros(particles, len(soprano), VOICES, dtype=torch.long)
    log_weights = torch.zeros(particles, dtype=torch.float64)
    with model.generating():
        start = [model.tokenizer.vocabulary[START]]
        decoder = Decoder(model.net, start, min(model.context, _CONTEXT), use_cache, model.period)
        decoder.select([0] * particles)
        for sixteenth, top in enumerate(soprano):
            log_weights += _log_probabilities(decoder)[:, top]
            weights = log_weights.softmax(0)
            if 1 / weights.square().sum() < particles / 2:  # the effective number of particles
                # Systematic resampling: evenly spaced points, so that a particle survives about as often as it should.
                points = (torch.arange(particles) + torch.rand(1, generator=generator)) / particles
                parents = torch.searchsorted(weights.cumsum(0), points.double()).clamp_max(particles - 1)
                decoder.select(parents.tolist())
                ids, log_weights = ids[parents], torch.zeros_like(log_weights)
            ids[:, sixteenth, 0] = top
            decoder.append([top] * particles)
            for voice in range(1, VOICES):
                under = _log_probabilities(decoder)[:, lowest : top + 1]
                if avoids_parallels and sixteenth:
                    choices = torch.arange(lowest, top + 1)
                    under = under - _PARALLEL_COST * _parallels(
                        ids[:, sixteenth - 1], ids[:, sixteenth, :voice], choices
                    )
                log_weights += under.logsumexp(-1)
                probabilities = sharpen(under)
                ids[:, sixteenth, voice] = lowest + torch.multinomial(probabilities, 1, generator=generator)[:, 0]
                decoder.append(ids[:, sixteenth, voice].tolist())
    return ids[log_weights.argmax()].numpy()


def _parallels(before: Tensor, above: Tensor, choices: Tensor) -> Tensor:
    """Says which choices would move in parallel fifths or octaves with a voice above; (particles, choices).

    ``before`` is the last sixteenth (particles, 4), and ``above`` has this one's voices so far.
    """
    voice = above.size(1)
    own_before, above_before, above = before[:, voice, None, None], before[:, :voice, None], above[..., None]
    interval = (above_before - own_before).abs() % 12
    is_kept = ((interval == 0) | (interval == 7)) & ((above - choices).abs() % 12 == interval)
    return (is_kept & ((above - above_before) * (choices - own_before) > 0)).any(1)


def _log_probabilities(decoder: Decoder) -> Tensor:
    return decoder.logits.float().cpu().log_softmax(-1)


def names_of(pitches: np.ndarray) -> list[str]:
    """Returns a harmonization's tokens. Under a very low melody, the bass may lie below all of them."""
    return scores.chorale_names(
        np.where(pitches == _REST, _REST, pitches.clip(scores.LOWEST_PITCH, scores.HIGHEST_PITCH))
    )


def with_voices(music: Music, pitches: np.ndarray) -> MidiFile:
    """Returns the melody's file with a track for each lower voice, on its instrument and a little softer."""
    melody = max(_pitched(music), key=lambda track: len(track.notes))
    part = music.parts[list(music.score.tracks).index(melody)]
    velocity = max(round(0.85 * np.median(melody.notes.numpy()["velocity"])), 1)
    score = scores.chorale_score(pitches)
    rescale(score, music.midi.ticks_per_quarter)
    voices = list(score.tracks)[1:]
    for track in voices:
        track.program = melody.program
        for note in track.notes:
            note.velocity = velocity
    return added_to(music, voices, [None] * len(voices), as_loud_as=part)
