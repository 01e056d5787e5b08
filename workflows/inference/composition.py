"""Generates music, writes it as MIDI, and draws it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ...core.errors import RunError, UserError
from ...core.files import atomic_file
from ...core.messages import counted, duration, say
from ...core.run.folder import StrPath
from ...datamodules.prepare.midi import scores
from ...datamodules.tokens.music_vocabulary import END, START, MusicVocabulary, is_chorale
from ...lit_models import CausalLM
from .outputs import save_figure

if TYPE_CHECKING:
    from symusic import Score

DEFAULT_TOKENS = 1024
_MAX_LEGEND_ENTRIES = 21


def compose(
    model: CausalLM,
    out: Path,
    primer: StrPath | None = None,
    plot: StrPath | None = None,
    max_new_tokens: int = DEFAULT_TOKENS,
    **sampling: Any,
) -> None:
    """Writes the primer, if any, and what follows it, until the model ends the piece or has used its tokens."""
    tokenizer = model.tokenizer
    assert tokenizer is not None
    vocabulary = MusicVocabulary(tokenizer)
    encode = scores.encode_chorale if is_chorale(tokenizer) else scores.encode_events
    decode = scores.decode_chorale if is_chorale(tokenizer) else scores.decode_events
    may_follow = torch.from_numpy(vocabulary.may_follow())
    end = tokenizer.vocabulary.get(END)
    prompt_events = [START]
    if primer is not None:
        try:
            prompt_events += encode(scores.read_score(os.fspath(primer)))
        except UserError as error:
            raise UserError(f"Cannot use the primer {primer}: {error}.") from error
        if end is not None:
            may_follow[:, end] = False  # a primer is often a whole piece, which the model would just end

    prompt = [tokenizer.vocabulary[event] for event in prompt_events]
    ids = model.generate_ids(prompt, max_new_tokens, may_follow=may_follow, end=end, **sampling)
    score = decode(prompt_events + [vocabulary.names[token] for token in ids])
    if not score.note_num():
        raise RunError("The model wrote no note. Raise --max_new_tokens or --temperature, or train for longer.")
    with atomic_file(out) as file:
        file.write(score.dumps_midi())
    in_seconds = score.to("second")
    say(f"Wrote {out}: {counted(score.note_num(), 'note')} that play for {duration(in_seconds.end())}.")
    if plot:
        primer_end = decode(prompt_events).to("second").end() if primer else None
        draw_piano_roll(in_seconds, primer_end, Path(plot))
        say(f"Drew {plot}.")


def draw_piano_roll(score: "Score", primer_end: float | None, path: Path) -> None:
    """Draws a score whose times are in seconds, with a colour for each instrument."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    axes = figure.subplots()
    tracks = [track for track in score.tracks if len(track.notes)]
    colors = colormaps["tab10" if len(tracks) <= 10 else "tab20"]
    for number, track in enumerate(tracks):
        notes = track.notes.numpy()
        axes.barh(
            y=notes["pitch"],
            width=notes["duration"],
            height=1,
            left=notes["time"],
            color=colors(number % colors.N),
            edgecolor="white",
            linewidth=0.3,
            label=track.name,
        )
    if primer_end is not None:
        axes.axvline(primer_end, color="gray", linestyle="--", label="end of the primer")
    low, high = axes.get_ylim()
    octaves = [pitch for pitch in range(0, 128, 12) if low <= pitch <= high]
    axes.set_yticks(octaves, [f"C{pitch // 12 - 1}" for pitch in octaves])
    axes.set(xlabel="seconds", xlim=(0, None), axisbelow=True)
    axes.grid(axis="y", color="0.9")
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(
        handles[:_MAX_LEGEND_ENTRIES], labels[:_MAX_LEGEND_ENTRIES], loc="outside upper left", ncols=6, frameon=False
    )
    save_figure(figure, path)
