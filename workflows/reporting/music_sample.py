"""Has a music run's model write a sample for the report: a piano roll, and a player."""

import base64
import io
from html import escape
from typing import Any

from ...core.errors import UserError
from ...core.run.folder import StrPath
from ...datamodules.prepare.midi.reading import music_of
from ...datamodules.tokens.music_vocabulary import is_music
from ...lit_models import CausalLM
from ..music.composition import compose
from ..music.music_files import copied_runs
from ..music.piano_roll import piano_roll
from ..music.sound import Synthesizer
from ..weights.trained import load

#: A model that has hardly been trained may write thousands of notes a second, so the tokens are limited too.
_OPTIONS: dict[str, Any] = {"seconds": 20, "max_new_tokens": 4096, "seed": 0, "top_p": 0.95}


def sample_html(run: StrPath) -> str:
    """Returns "" unless the model writes music. It runs on the CPU, since a run that is training may fill the GPU."""
    model = load(run)
    if not isinstance(model, CausalLM) or not is_music(model.tokenizer):
        return ""
    [piece] = compose(model, **_OPTIONS)
    picture = io.BytesIO()
    piano_roll(music_of(piece.midi)).savefig(picture, format="png", dpi=100)
    flags = " ".join(f"--{name} {value}" for name, value in _OPTIONS.items())
    notes = [f"Written with {flags}.", *copied_runs(model, run, [piece])]
    try:
        player = f'<audio controls src="{_data_url("audio/wav", Synthesizer().wav(piece.midi, small=True))}"></audio>'
    except UserError as error:
        player = f"<p>{escape(str(error))}</p>"
    return (
        f'<img alt="A piano roll of the sample" src="{_data_url("image/png", picture.getvalue())}">'
        f"{player}<p>{escape(' '.join(notes))}</p>"
    )


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
