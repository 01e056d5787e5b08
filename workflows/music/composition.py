"""Has a model write pieces: new ones, or continuations of a primer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ...core.errors import RunError, require
from ...datamodules.prepare.midi import scores
from ...datamodules.prepare.midi.events import MidiFile
from ...datamodules.prepare.midi.writing import new_midi
from ...datamodules.tokens.music_vocabulary import START
from ...lit_models import CausalLM
from .primers import Primer, tokenization_of
from .takes import TICKS_PER_QUARTER, Grammar, Length, Take, draw_takes, take_seeds

if TYPE_CHECKING:
    from symusic import Score

DEFAULT_TOKENS = 1024
_FILE_TICKS_PER_QUARTER = 10 * TICKS_PER_QUARTER
#: The kinds of token that make a sound. The others only say when, how fast, and with which instrument.
_SOUNDING = ("Pitch", "PitchDrum", "Velocity", "Duration", "Pedal", "PedalOff")


@dataclass
class Piece:
    midi: MidiFile
    #: The tokens that the model wrote for it, after the primer's time signature if they have bars.
    ids: list[int]
    #: Whether it ran out of tokens before it had its length.
    is_short: bool = False


def compose(
    model: CausalLM,
    seed: int,
    samples: int = 1,
    primer: Primer | None = None,
    bars: int | None = None,
    seconds: float | None = None,
    max_new_tokens: int | None = None,
    **sampling: Any,
) -> list[Piece]:
    """Returns pieces of so many bars or seconds; else each until the model ends it or has used its tokens."""
    assert model.tokenizer is not None
    grammar = Grammar(model.tokenizer)
    prompt = [model.tokenizer.vocabulary[name] for name in (START, *(primer.names if primer else ()))]
    if primer:
        length = primer.length(bars, seconds)
    elif bars is not None and not grammar.has_bars:
        length = Length(ticks=bars * 4 * TICKS_PER_QUARTER)
    else:
        length = Length(bars=bars, seconds=seconds)
    if max_new_tokens is None and length == Length():
        max_new_tokens = DEFAULT_TOKENS
    require((max_new_tokens or 0) >= 0, f"--max_new_tokens must not be negative, not {max_new_tokens}.")
    first = Take(grammar, prompt, length, primer.end if primer else None)
    takes = [first.another() for _ in range(samples)]
    if type(model).generate_ids is CausalLM.generate_ids:
        draw_takes(model, prompt, takes, seed, max_new_tokens, **sampling)
    else:
        for take, own_seed in zip(takes, take_seeds(seed, samples), strict=True):
            _draw_by_own_method(model, prompt, take, max_new_tokens or DEFAULT_TOKENS, seed=own_seed, **sampling)
    metre = [token for token in prompt if grammar.is_metre[token]][-1:]
    return [
        Piece(_midi_of(take, prompt, primer), metre + take.ids, length != Length() and take.end is None)
        for take in takes
    ]


def _draw_by_own_method(model: CausalLM, prompt: list[int], take: Take, max_new_tokens: int, **sampling: Any) -> None:
    """A subclass's own ``generate_ids`` writes one take at a time, and knows nothing of musical time."""
    may_follow = torch.from_numpy(take.grammar.may_follow & take.is_free)
    for token in model.generate_ids(prompt, max_new_tokens, may_follow=may_follow, end=take.grammar.end, **sampling):
        if not take.is_over:
            take.add(token)


def _midi_of(take: Take, prompt: list[int], primer: Primer | None) -> MidiFile:
    grammar = take.grammar
    names = [grammar.names[token] for token in take.ids]
    start = primer.end if primer else 0
    if grammar.is_chorale:
        score = scores.decode_chorale(names).resample(TICKS_PER_QUARTER)
        for track in score.tracks:
            track.shift_time(start, inplace=True)
    else:
        silent_prompt = [grammar.names[token] for token in prompt if grammar.kinds[token] not in _SOUNDING]
        score = scores.decode_events(silent_prompt + names, tokenization_of(grammar)).resample(TICKS_PER_QUARTER)
    _crop(score, start, take.end)
    if not score.note_num() and not primer:
        raise RunError("The model wrote no note. Ask for a longer piece, raise --temperature, or train for longer.")
    if primer:
        return primer.followed_by(score, take.end)
    end = (take.end or 0) * _FILE_TICKS_PER_QUARTER // TICKS_PER_QUARTER
    return new_midi(score.resample(_FILE_TICKS_PER_QUARTER), end)


def _crop(score: "Score", start: int, end: int | None) -> None:
    """Keeps the notes and pedal presses that begin within the ticks, and ends them in time."""
    end = score.end() if end is None else end
    for track in score.tracks:
        track.notes = [note for note in track.notes if start <= note.time < end]
        track.pedals = [pedal for pedal in track.pedals if start <= pedal.time < end and pedal.duration]
        for held in (*track.notes, *track.pedals):
            held.duration = min(held.duration, end - held.time)
