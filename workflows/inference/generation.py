"""The generate verb."""

import inspect
from pathlib import Path
from typing import Any

from ...core.errors import require
from ...core.files import write_text
from ...core.run.folder import StrPath
from ...core.tokenizer import Tokenizer
from ...datamodules.tokens.music_vocabulary import is_music
from ...lit_models import CausalLM
from ..weights.trained import load_for
from .composition import compose
from .outputs import check_new, check_plot_path


def generate(
    run: StrPath,
    prompt: str = "",
    out: StrPath | None = None,
    tokenizer: str | None = None,
    primer: StrPath | None = None,
    plot: StrPath | None = None,
    **sampling: Any,
) -> str:
    """Continues a prompt and returns the text. A model of music writes a MIDI file, and its path is returned.

    Args:
        run: A run folder, a checkpoint file or an export.
        prompt: The text to continue.
        out: Also write the text to this new file. For music: the new .mid file.
        tokenizer: A tokenizer file or Hub name, for a model trained on token files that came with none.
        primer: For music: a MIDI file to continue.
        plot: For music: also draw a piano roll in this new .png, .svg or .pdf file.
        **sampling: ``max_new_tokens``, ``temperature``, ``top_k``, ``top_p`` and ``seed``; and the model's own
            ``generation_settings``, such as a recursive model's ``cycles``.
    """
    check_new(out, plot)
    check_plot_path(plot)
    model = load_for("generate text", run, CausalLM)
    if own_settings := {name: sampling.pop(name) for name in model.generation_settings if name in sampling}:
        model.configure_generation(**own_settings)
    _require_known(sampling, model)
    if tokenizer is not None:
        require(model.tokenizer is None, f"{run} has its own tokenizer. Leave --tokenizer out.")
        model.tokenizer = Tokenizer.find(tokenizer)
    # The vocabulary decides, since any language model can be trained on music.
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


def _require_known(sampling: dict[str, Any], model: CausalLM) -> None:
    """Refuses an option that the model does not take, such as one of another model's ``generation_settings``."""
    if type(model).generate is not CausalLM.generate or type(model).generate_ids is not CausalLM.generate_ids:
        return  # a subclass's own methods may take anything
    known = inspect.signature(CausalLM.generate_ids).parameters
    for name in sampling:
        require(name in known, f"--{name} is no option of a {type(model).__name__}. Leave it out.")
