"""An export: a trained model as safetensors and JSON, with nothing of its training state."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch
from safetensors.torch import load_file, save_file

from ...core.errors import UserError, first_line, require
from ...core.files import read_json, write_json, write_text
from ...core.run.checkpoint import own_settings
from ...core.run.folder import FORMAT, RunFolder, check_format, shown
from ...core.secrets import without_secrets
from ...core.tokenizer import Tokenizer
from ...datamodules.market.features import FEATURES
from . import gpt2_layout

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
#: These would name files of the machine that trained.
_PATHS = ("path", "triples", "cache_dir")
_FEATURE_SETTINGS = ("lookback", "horizons", "bar_seconds", "max_move", "scale_targets")


def is_export(folder: Path) -> bool:
    """A run folder is none, even with an export's files in it."""
    if not folder.is_dir() or RunFolder(folder).identity.exists():
        return False
    return (folder / WEIGHTS).exists() or "litrig" in read_json(folder / CONFIG)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _without_folders(name: Any) -> Any:
    """A Hub name stays whole."""
    is_path = isinstance(name, str) and (name.count("/") > 1 or name.startswith(("/", "~", ".")) or "\\" in name)
    return Path(name).name if is_path else name


def write_export(checkpoint: Mapping[str, Any], folder: Path, bf16: bool, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the ``litrig`` part of its config.json."""
    ours, state = dict(checkpoint["litrig"]), checkpoint["state_dict"]
    settings = own_settings(checkpoint.get("hyper_parameters", {}))
    bf16 = bf16 or any(weight.dtype == torch.bfloat16 for weight in state.values())
    if "pretrained" in settings:
        settings["pretrained"] = _without_folders(settings["pretrained"])
    definition, config = ours.pop("tokenizer", None), {}
    tokenizer = Tokenizer(definition) if definition else None
    separator = tokenizer.separator if tokenizer else None
    if is_gpt2 := gpt2_layout.has_gpt2_form(ours["model_class"], settings):
        state, config = gpt2_layout.to_transformers(state), gpt2_layout.transformers_config(settings, separator)
        config["dtype"] = "bfloat16" if bf16 else "float32"
    # Copies, because safetensors refuses tensors that share memory.
    weights = {
        name: w.to(torch.bfloat16 if bf16 and w.is_floating_point() else w.dtype, copy=True).contiguous()
        for name, w in state.items()
    }
    save_file(weights, folder / WEIGHTS, {"format": "pt"})
    if definition:
        write_text(folder / TOKENIZER, definition)
    if tokenizer and is_gpt2:
        end = {} if separator is None else {"eos_token": tokenizer.decode([separator])}
        loading = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": settings["context"]}
        write_json(folder / "tokenizer_config.json", loading | end)
    if "bar_seconds" in settings:
        write_json(folder / "features.json", {"features": FEATURES} | {n: settings[n] for n in _FEATURE_SETTINGS})

    trained_with = {name: ours.get("config", {}).get(name) for name in ("seed_everything", "model", "data")}
    for part in ("model", "data"):
        if section := trained_with[part]:
            arguments = {n: v for n, v in section.get("init_args", {}).items() if n not in _PATHS}
            arguments |= {n: _without_folders(arguments[n]) for n in ("pretrained", "tokenizer") if n in arguments}
            trained_with[part] = {**section, "init_args": arguments}
    ours |= {"format": FORMAT, "step": checkpoint["global_step"], "settings": settings, "config": trained_with}
    ours |= {"bf16": bf16, "metrics": metrics}
    ours = json.loads(json.dumps(without_secrets(ours), default=str))
    ours["files"] = {name: _sha256(folder / name) for name in (WEIGHTS, TOKENIZER) if (folder / name).exists()}
    write_json(folder / CONFIG, config | {"litrig": ours})
    return ours


def read_export(folder: Path) -> dict[str, Any]:
    """As a Lightning checkpoint of weights alone."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {shown(folder / CONFIG)} ({first_line(error)}). Copy or export it again."
        ) from error
    require(
        "litrig" in config,
        f"{shown(folder)} is no export of litrig's. To train on from a transformers GPT-2, give it to --init_from.",
    )
    ours = config["litrig"]
    check_format(ours["format"], shown(folder))
    for name, sha256 in ours["files"].items():
        is_intact = (folder / name).exists() and _sha256(folder / name) == sha256
        require(is_intact, f"{shown(folder / name)} is missing or damaged. Copy or export it again.")
    state = load_file(folder / WEIGHTS)
    if config.get("model_type") == "gpt2":
        has_biases = ours["settings"]["bias"] is not False
        state = gpt2_layout.from_gpt2({n: w for n, w in state.items() if has_biases or ".bias" not in n}, folder)
    if TOKENIZER in ours["files"]:
        ours["tokenizer"] = (folder / TOKENIZER).read_text(encoding="utf-8")
    return {
        "state_dict": state,
        "hyper_parameters": ours["settings"],
        "global_step": ours["step"],
        "pytorch-lightning_version": lightning.__version__,
        "litrig": ours,
    }
