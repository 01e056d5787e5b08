"""Weights that litrig did not write, as a checkpoint of our GPT."""

import pickle
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ...core.errors import UserError, require
from ...core.pretrained import load_pretrained
from ...core.run.reading import UNREADABLE, is_intact, load_safely
from ...core.tokenizer import Tokenizer
from . import gpt2_layout
from .trained import Trained, open_trained

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+|(distil)?gpt2(-\w+)?")
_SUFFIXES = (".ckpt", ".pt", ".pth")
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")
_CAUSAL_MASK = re.compile(r"\.attn\.(bias|masked_bias)$")
_NEEDED = ("wte.weight", "wpe.weight", "h.0.attn.c_attn.weight", "h.0.mlp.c_fc.weight")
_OTHER_NETWORK = (
    "Of checkpoints that it did not write, litrig takes only GPT-2's layout: a bare state dict, nanoGPT's ckpt.pt, or "
    "a transformers model. Those of a Conformer, TRNTR, GraphMERT or Music Transformer script belong to networks that "
    "litrig does not have: its own have other layers, so the weights would not fit. Train anew."
)


def open_source(source: str) -> Trained:
    """Whatever ``--init_from`` may name."""
    path = Path(source).expanduser()
    if path.is_file():
        return _from_file(path) or open_trained(source)
    is_model_folder = (path / "config.json").is_file() and b'"litrig"' not in (path / "config.json").read_bytes()
    is_hub_name = _HUB_NAME.fullmatch(source) and not Path(path.parts[0]).exists() and path.suffix not in _SUFFIXES
    return _from_transformers(source) if is_model_folder or is_hub_name else open_trained(source)


def _as_trained(
    source: object,
    state: dict[str, Tensor],
    settings: dict[str, Any],
    tokenizer: Tokenizer | None = None,
    notes: Sequence[str] = (),
) -> Trained:
    ours = {"model_class": "litrig.lit_models.gpt.GPT", "tokenizer": tokenizer and tokenizer.definition}
    checkpoint = {"state_dict": state, "hyper_parameters": gpt2_layout.shape_of(state) | settings, "litrig": ours}
    return Trained(str(source), checkpoint, notes)


def _from_transformers(name: str) -> Trained:
    model, missing = load_pretrained(name, "AutoModelForCausalLM", ("gpt2",))
    require(not missing, f"{name} lacks the weights {', '.join(missing[:3])}.")
    state, settings = (
        gpt2_layout.from_gpt2(model.state_dict(), name),
        gpt2_layout.shapeless_settings(model.config, name),
    )
    folder = Path(name).expanduser()
    has_none = folder.is_dir() and not any((folder / file).exists() for file in ("tokenizer.json", "vocab.json"))
    return _as_trained(name, state, settings, tokenizer=None if has_none else Tokenizer.find(name))


def _from_file(path: Path) -> Trained | None:
    """None for a Lightning checkpoint, and for a file that is no checkpoint at all."""
    try:
        content = load_safely(path, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if not zipfile.is_zipfile(path):
            return None
        raise UserError(f"{path} holds objects, and litrig runs no code from a file. {_OTHER_NETWORK}") from error
    except UNREADABLE:
        return None
    require(isinstance(content, dict), f"{path} holds no weights by name. {_OTHER_NETWORK}")
    if "pytorch-lightning_version" in content:
        return None
    require(not zipfile.is_zipfile(path) or is_intact(path), f"{path} is damaged.")
    is_nanogpt = isinstance(content.get("model"), dict) and "n_head" in content.get("model_args", {})
    weights = {_WRAPPERS.sub("", str(name)): w for name, w in (content["model"] if is_nanogpt else content).items()}
    is_gpt2 = all(f"transformer.{name}" in weights for name in _NEEDED)
    require(
        is_gpt2 and all(isinstance(weight, Tensor) for weight in weights.values()),
        f"{path} has the keys {', '.join(list(weights)[:4])}. {_OTHER_NETWORK}",
    )
    masks = [name for name in weights if _CAUSAL_MASK.search(name)]
    notes = [f"Left out {len(masks)} causal masks, such as {masks[0]}: they are no weights."] if masks else []
    state = gpt2_layout.from_gpt2({name: w for name, w in weights.items() if name not in masks}, path)
    if is_nanogpt:
        return _as_trained(path, state, {"heads": content["model_args"]["n_head"], "gelu": "exact"}, notes=notes)
    notes.append("The file records neither --model.heads nor --model.gelu. Check that this run's are its own.")
    return _as_trained(path, state, {}, notes=notes)
