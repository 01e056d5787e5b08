"""The generate verb."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import UserError, require
from ...core.files import write_text
from ...core.language.chat import Message
from ...core.run.folder import StrPath
from ...core.tokenizer import Tokenizer
from ...datamodules.tokens.music_vocabulary import is_music
from ...lit_models import CausalLM, PretrainedLM
from ..music.music_files import MusicOptions, write_music
from ..outputs import check_new, check_plot_path
from ..weights.trained import load_for


def generate(
    run: StrPath,
    prompt: str = "",
    out: StrPath | None = None,
    tokenizer: str | None = None,
    primer: StrPath | None = None,
    plot: StrPath | None = None,
    chat: str | Sequence[Message] | None = None,
    system: str | None = None,
    on_text: Callable[[str], None] | None = None,
    pretrained: str | None = None,
    seconds: float | None = None,
    bars: int | None = None,
    samples: int | None = None,
    harmonize: StrPath | None = None,
    soundfont: StrPath | None = None,
    **sampling: Any,
) -> str:
    """Continues a prompt, or answers a chat, and returns the text. For music it returns each file's path on a line.

    Args:
        run: A run folder, a checkpoint file or an export.
        prompt: The text to continue.
        out: Also write the text to this new file. For music: the new .mid file, or .wav for sound.
        tokenizer: A tokenizer file or Hub name, for a model trained on token files that came with none.
        primer: For music: a MIDI file to continue.
        plot: For music: also draw a piano roll in this new .png, .svg or .pdf file.
        chat: For a fine-tuned model: what the user says, or the chat so far as dicts of ``role`` and ``content``.
        system: The system message before that.
        on_text: Is given the text piece by piece, as it is written.
        pretrained: For a fine-tuned model: where its base is now.
        seconds: For music: how long the new part plays.
        bars: For music: its length in bars instead.
        samples: For music: how many takes to write, as piece-1.mid, piece-2.mid and so on.
        harmonize: For a model of chorales: a MIDI file with a melody, under which three voices are written.
        soundfont: For a .wav file: the .sf2 file to play it with.
        **sampling: ``max_new_tokens``, ``temperature``, ``top_k``, ``top_p``, ``seed`` and ``markers``; and the model's
            own ``generation_settings``, such as a recursive model's ``cycles``.
    """
    music = MusicOptions(primer or None, plot or None, seconds, bars, samples, harmonize, soundfont)
    check_new(*music.paths(out), *music.paths(plot))
    check_plot_path(plot)
    require(chat is None or not prompt, "Give --prompt or --chat, not both.")
    require(system is None or chat is not None, "--system applies only with --chat.")
    model = load_for("generate text", run, CausalLM, pretrained)
    if chat is not None and not isinstance(model, PretrainedLM):
        raise UserError(f"{run} is a {type(model).__name__}, which has no chat template. Give --prompt.")
    if own_settings := {name: sampling.pop(name) for name in model.generation_settings if name in sampling}:
        model.configure_generation(**own_settings)
    _require_known(sampling, model)
    if tokenizer is not None:
        require(model.tokenizer is None, f"{run} has its own tokenizer. Leave --tokenizer out.")
        model.tokenizer = Tokenizer.find(tokenizer)
    # The vocabulary decides, since any language model can be trained on music.
    if is_music(model.tokenizer):
        require(not prompt, f"{run} writes music. Give --primer with a MIDI file, not --prompt.")
        require("markers" not in sampling, f"{run} writes music, and --markers is for text.")
        paths = write_music(model, run, out, music, **sampling)
        return str(out) if len(paths) == 1 else "\n".join(map(str, paths))
    if music.given:
        raise UserError(f"{run} writes text, and --{music.given[0]} is for music.")
    if chat is not None and isinstance(model, PretrainedLM):
        opening = [] if system is None else [Message(role="system", content=system)]
        turns = [Message(role="user", content=chat)] if isinstance(chat, str) else chat
        text = model.chat([*opening, *turns], on_text=on_text, **sampling)
    elif _has_own_methods(model):
        text = model.generate(prompt, **sampling)
        if on_text:
            on_text(text)
    else:
        text = model.generate(prompt, on_text=on_text, **sampling)
    if out is not None:
        write_text(Path(out), text)
    return text


def _has_own_methods(model: CausalLM) -> bool:
    """A subclass's own methods may take any options, and need not take ours."""
    return type(model).generate is not CausalLM.generate or type(model).generate_ids is not CausalLM.generate_ids


def _require_known(sampling: dict[str, Any], model: CausalLM) -> None:
    """Refuses an option that the model does not take, such as one of another model's ``generation_settings``."""
    if _has_own_methods(model):
        return
    known = {"markers", *inspect.signature(CausalLM.generate_ids).parameters}
    for name in sampling:
        require(name in known, f"--{name} is no option of a {type(model).__name__}. Leave it out.")
