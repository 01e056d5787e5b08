"""Opens what ``init_from`` names. GPT-2 weights that litrig did not write become a checkpoint of its GPT."""

import pickle
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ...core.errors import UserError, require
from ...core.pretrained import load_pretrained
from ...core.run.checkpoint import ModelInfo, class_path
from ...core.run.reading import CAN_MAP, UNREADABLE, is_intact, load_safely
from ...core.tokenizer import Tokenizer
from ...lit_models import GPT
from . import gpt2_layout
from .trained import Trained, open_trained

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+|(distil)?gpt2(-\w+)?")
_CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth")
#: What torch.compile and DDP put before the names in a state dict.
_WRAPPER_PREFIXES = re.compile(r"^(_orig_mod\.|module\.)+")
_CAUSAL_MASK = re.compile(r"\.attn\.(bias|masked_bias)$")
_GPT2_WEIGHTS = ("wte.weight", "wpe.weight", "h.0.attn.c_attn.weight", "h.0.mlp.c_fc.weight")
_OTHER_NETWORK = (
    "Of checkpoints that it did not write, litrig takes only GPT-2's layout: a bare state dict, nanoGPT's ckpt.pt, or "
    "a transformers model. Those of a Conformer, TRNTR, GraphMERT or Music Transformer script belong to networks that "
    "litrig does not have: its own have other layers, so the weights would not fit. Train anew."
)


def open_source(source: str) -> Trained:
    """Opens a model of litrig's, a transformers GPT-2 by Hub name or folder, or a file of GPT-2's weights."""
    path = Path(source).expanduser()
    if path.is_file():
        return _from_file(path) or open_trained(source)
    config = path / "config.json"
    is_transformers_folder = config.is_file() and b'"litrig"' not in config.read_bytes()
    return _from_transformers(source) if is_transformers_folder or _is_hub_name(source) else open_trained(source)


def _is_hub_name(source: str) -> bool:
    """Tells OWNER/REPO from a relative path, whose first folder exists or which ends like a checkpoint."""
    if not _HUB_NAME.fullmatch(source):
        return False
    path = Path(source)
    return not Path(path.parts[0]).exists() and path.suffix not in _CHECKPOINT_SUFFIXES


def _as_gpt(
    source: object,
    state_dict: dict[str, Tensor],
    settings: dict[str, Any],
    tokenizer: Tokenizer | None = None,
    notes: Sequence[str] = (),
) -> Trained:
    info = ModelInfo(model_class=class_path(GPT), tokenizer=tokenizer.definition if tokenizer else None)
    checkpoint = {
        "state_dict": state_dict,
        "hyper_parameters": gpt2_layout.settings_from_weights(state_dict) | settings,
        "litrig": info,
    }
    return Trained(str(source), checkpoint, notes)


def _from_transformers(name: str) -> Trained:
    model, missing = load_pretrained(name, "AutoModelForCausalLM", ("gpt2",))
    require(not missing, f"{name} lacks the weights {', '.join(missing[:3])}.")
    state_dict = gpt2_layout.from_gpt2(model.state_dict(), name)
    settings = gpt2_layout.settings_from_config(model.config, name)
    folder = Path(name).expanduser()
    has_tokenizer = not folder.is_dir() or any((folder / file).exists() for file in ("tokenizer.json", "vocab.json"))
    return _as_gpt(name, state_dict, settings, Tokenizer.find(name) if has_tokenizer else None)


def _from_file(path: Path) -> Trained | None:
    """Opens nanoGPT's checkpoint or a bare state dict. Returns None for a Lightning checkpoint or a damaged file."""
    try:
        content = load_safely(path, mmap=CAN_MAP and zipfile.is_zipfile(path))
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
    saved = content["model"] if is_nanogpt else content
    weights = {_WRAPPER_PREFIXES.sub("", str(name)): weight for name, weight in saved.items()}
    is_gpt2 = all(f"transformer.{name}" in weights for name in _GPT2_WEIGHTS)
    require(
        is_gpt2 and all(isinstance(weight, Tensor) for weight in weights.values()),
        f"{path} has the keys {', '.join(list(weights)[:4])}. {_OTHER_NETWORK}",
    )
    masks = [name for name in weights if _CAUSAL_MASK.search(name)]
    notes = [f"Left out {len(masks)} causal masks, such as {masks[0]}: they are no weights."] if masks else []
    state_dict = gpt2_layout.from_gpt2({name: weight for name, weight in weights.items() if name not in masks}, path)
    if is_nanogpt:
        return _as_gpt(path, state_dict, {"heads": content["model_args"]["n_head"], "gelu": "exact"}, notes=notes)
    notes.append("The file records neither --model.heads nor --model.gelu. Check that this run's are its own.")
    return _as_gpt(path, state_dict, {}, notes=notes)
