"""The generate verb."""

from pathlib import Path
from typing import Any

from ...core.errors import require
from ...core.files import write_text
from ...core.run.folder import StrPath
from ...core.tokenizer import Tokenizer
from ...datamodules.tokens.music_vocabulary import is_music
from ...lit_models import TRNTR
from ..weights.trained import load_for
from .composition import compose
from .outputs import check_new, check_plot_path

_DEPTH = ("cycles", "latent_steps", "supervision_steps")


def generate(
    run: StrPath,
    prompt: str = "",
    out: StrPath | None = None,
    tokenizer: str | None = None,
    primer: StrPath | None = None,
    plot: StrPath | None = None,
    **sampling: Any,
) -> str:
    """Continue a prompt with a language model, and return the text; or write a piece of music, and return its path.

    Args:
        run: A run folder, a checkpoint file or an export.
        prompt: The text to continue.
        out: Also write the text to this new file. For music: the new .mid file.
        tokenizer: A tokenizer file or Hub name, for a model trained on token files that came with none.
        primer: For music: a MIDI file to continue.
        plot: For music: also draw a piano roll in this new .png, .svg or .pdf file.
        **sampling: ``max_new_tokens``, ``temperature``, ``top_k``, ``top_p`` and ``seed``; for TRNTR also ``cycles``,
            ``latent_steps`` and ``supervision_steps``.
    """
    check_new(out, plot)
    check_plot_path(plot)
    model = load_for("generate", run)
    if depth := {name: sampling.pop(name) for name in _DEPTH if name in sampling}:
        require(isinstance(model, TRNTR), f"--{next(iter(depth))} is only for TRNTR. Leave it out.")
        model.set_depth(**depth)
    if tokenizer is not None:
        require(model.tokenizer is None, f"{run} has its own tokenizer. Leave --tokenizer out.")
        model.tokenizer = Tokenizer.find(tokenizer)
    if is_music(model.tokenizer):
        require(not prompt, f"{run} writes music. Give --primer with a MIDI file, not --prompt.")
        require(str(out).lower().endswith((".mid", ".midi")), f"{run} writes music. Give --out FILE.mid.")
        compose(model, Path(str(out)), primer, plot, **sampling)
        return str(out)
    require(not (primer or plot), f"{run} writes text, and --primer and --plot are for music.")
    text = model.generate(prompt, **sampling)
    if out is not None:
        write_text(Path(out), text)
    return text
