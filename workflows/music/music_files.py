"""The generate verb for a model of music: checks its options, and writes the files."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import UserError, require
from ...core.files import atomic_file
from ...core.messages import counted, duration, say, warn
from ...core.run.folder import StrPath
from ...datamodules.prepare.midi.reading import music_of, read_music
from ...datamodules.tokens.music_vocabulary import is_chorale
from ...lit_models import CausalLM
from ..outputs import save_figure
from . import harmony
from .composition import Piece, compose
from .copying import describe_copy, longest_copies, training_shards
from .piano_roll import piano_roll
from .primers import Primer
from .sound import MAX_SECONDS, Synthesizer
from .takes import Grammar, take_seeds

_MAX_BARS = 1000
_MAX_SAMPLES = 64


@dataclass
class MusicOptions:
    """The options of ``generate`` that are only for music. It explains them."""

    primer: StrPath | None = None
    plot: StrPath | None = None
    seconds: float | None = None
    bars: int | None = None
    samples: int | None = None
    harmonize: StrPath | None = None
    soundfont: StrPath | None = None

    def __post_init__(self) -> None:
        require(self.seconds is None or self.bars is None, "Give --seconds or --bars, not both.")
        for name, most in (("seconds", MAX_SECONDS), ("bars", _MAX_BARS), ("samples", _MAX_SAMPLES)):
            value = getattr(self, name)
            require(value is None or 0 < value <= most, f"--{name} must be above 0 and at most {most:,}, not {value}.")
            require(name == "seconds" or not (value or 0) % 1, f"--{name} must be a whole number, not {value}.")

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def paths(self, path: StrPath | None) -> list[Path]:
        """Returns a path for each sample: piece.mid for one, and piece-1.mid and so on for several."""
        if not path:
            return []
        path, count = Path(path), self.samples or 1
        return [path] if count == 1 else [path.with_stem(f"{path.stem}-{number + 1}") for number in range(count)]


def write_music(
    model: CausalLM, run: StrPath, out: StrPath | None, options: MusicOptions, seed: int | None = None, **sampling: Any
) -> list[Path]:
    """Writes each sample as MIDI or sound, says how much of it is copied, and returns the paths."""
    assert model.tokenizer is not None
    suffix = Path(out or "").suffix.lower()
    require(suffix in (".mid", ".midi", ".wav"), f"{run} writes music. Give --out FILE.mid, or FILE.wav for sound.")
    require(suffix == ".wav" or not options.soundfont, "--soundfont is for sound. Give --out FILE.wav.")
    paths, plots = options.paths(out), options.paths(options.plot)
    synthesizer = Synthesizer(options.soundfont) if suffix == ".wav" else None
    if seed is None:
        seed = secrets.randbelow(10**6)
        say(f"The seed is {seed}.")
    primer = None
    if options.harmonize:
        require(is_chorale(model.tokenizer), f"--harmonize needs a model that was trained on chorales. {run} was not.")
        pieces = _harmonized(model, options, seed, **sampling)
    else:
        if options.primer:
            with _reading("primer", options.primer):
                primer = Primer(read_music(os.fspath(options.primer)), model)
        pieces = compose(model, seed, len(paths), primer, options.bars, options.seconds, **sampling)

    copies = copied_runs(model, run, pieces)
    for number, (piece, path) in enumerate(zip(pieces, paths, strict=True)):
        content = synthesizer.wav(piece.midi) if synthesizer else piece.midi.to_bytes()
        with atomic_file(path) as file:
            file.write(content)
        music = music_of(piece.midi)
        size = f"{counted(music.score.note_num(), 'note')} that play for {duration(music.seconds)}"
        say(" ".join([f"Wrote {path}: {size}.", *copies[number : number + 1]]))
        if primer and music.score.note_num() == primer.music.score.note_num():
            warn(f"{path} has no new note. Ask for a longer piece, or train for longer.")
        elif piece.is_short:
            warn(f"--max_new_tokens ended {path} before its length.")
        if plots:
            save_figure(piano_roll(music, primer.music.seconds if primer else None), plots[number])
            say(f"Drew {plots[number]}.")
    if not copies:
        say("The training data is not at hand, so copying from it is not measured.")
    return paths


def copied_runs(model: CausalLM, run: StrPath, pieces: list[Piece]) -> list[str]:
    """Returns a sentence for each piece, or none if the training data is not at hand."""
    assert model.tokenizer is not None
    shards = training_shards(run, model.tokenizer)
    grammar = Grammar(model.tokenizer)
    lengths = longest_copies(grammar, shards, [piece.ids for piece in pieces]) if shards else []
    return [describe_copy(grammar, length) for length in lengths]


@contextlib.contextmanager
def _reading(role: str, path: StrPath) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Cannot use the {role} {path}: {error}.") from error


def _harmonized(model: CausalLM, options: MusicOptions, seed: int, **sampling: Any) -> list[Piece]:
    assert model.tokenizer is not None and options.harmonize
    for name in ("primer", "seconds", "bars", "max_new_tokens", "on_token"):
        require(
            name not in (*options.given, *sampling),
            f"--harmonize writes as much as the melody has. Leave --{name} out.",
        )
    with _reading("melody", options.harmonize):
        music = read_music(os.fspath(options.harmonize))
        melody = harmony.melody_of(music)
    pieces = []
    for own_seed in take_seeds(seed, options.samples or 1):
        pitches = harmony.harmonize(model, melody, own_seed, **sampling)
        ids = [model.tokenizer.vocabulary[name] for name in harmony.names_of(pitches)]
        pieces.append(Piece(harmony.with_voices(music, pitches), ids))
    return pieces
