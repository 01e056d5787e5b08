"""Writes and reads an export: a trained model as safetensors and JSON, with nothing of its training state."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...core.errors import UserError, first_line, require
from ...core.files import atomic_file, read_json, write_json, write_text
from ...core.protocols.trained import AddsExportFiles, ConvertsToTransformers, ExplainsMissingLayout, ExportsPretrained
from ...core.run.checkpoint import Checkpoint, ModelInfo, model_info, own_settings
from ...core.run.classes import find_model_class
from ...core.run.folder import FORMAT, RunFolder, check_format, shown
from ...core.secrets import without_secrets
from ...core.tokenizer import Tokenizer
from .model_card import Contents, model_card

CONFIG = "config.json"
#: Stands for config.json in the export of an adapter, which transformers would otherwise take for a whole model.
ADAPTER_INFO = "litrig.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
CARD = "README.md"
# An export names no folder of the machine that trained.
#: The arguments that are always paths, and are left out.
_PATH_ARGUMENTS = ("path", "triples", "cache_dir")
#: The arguments that are a Hub name or a path. Of a path, only the last part is kept.
_SOURCE_ARGUMENTS = ("pretrained", "tokenizer")


def is_export(folder: Path) -> bool:
    """Says whether the folder is an export. A run folder never is, even with an export's files in it."""
    if not folder.is_dir() or RunFolder(folder).identity.exists():
        return False
    return (folder / WEIGHTS).exists() or "litrig" in read_json(_config_file(folder))


def _config_file(folder: Path) -> Path:
    return folder / (ADAPTER_INFO if (folder / ADAPTER_INFO).exists() else CONFIG)


def write_export(
    checkpoint: Checkpoint,
    model_class: type | None,
    folder: Path,
    bf16: bool,
    metrics: dict[str, Any],
    adapter: bool = False,
) -> Contents:
    """Fills an empty folder. Without the ``model_class``, it writes the state dict as it is and adds no files."""
    state_dict = checkpoint["state_dict"]
    settings = own_settings(checkpoint.get("hyper_parameters", {}))
    bf16 = bf16 or any(weight.dtype == torch.bfloat16 for weight in state_dict.values())
    if isinstance(model_class, ExportsPretrained):
        count = model_class.write_pretrained(state_dict, settings, folder, adapter, bf16)
        contents = Contents(count, "peft" if adapter else "transformers")
        config = read_json(folder / CONFIG)
        hashed = [path.name for path in sorted(folder.iterdir()) if path.is_file() and path.name != CONFIG]
        settings["pretrained"] = _without_folders(settings["pretrained"])
    else:
        if "pretrained" in settings:
            settings["pretrained"] = _without_folders(settings["pretrained"])
        contents, config = _write_model(checkpoint, settings, model_class, folder, bf16)
        hashed = [name for name in (WEIGHTS, TOKENIZER) if (folder / name).exists()]
    info = _exported_info(checkpoint, settings, bf16, metrics)
    info["files"] = {name: _sha256(folder / name) for name in hashed}
    write_json(folder / (ADAPTER_INFO if adapter else CONFIG), config | {"litrig": info})
    write_text(folder / CARD, model_card(info, model_class, contents))
    # safetensors makes its files readable by the owner alone, whatever the umask.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CARD, path)
    return contents


def _write_model(
    checkpoint: Checkpoint, settings: dict[str, Any], model_class: type | None, folder: Path, bf16: bool
) -> tuple[Contents, dict[str, Any]]:
    """Writes the weights, the tokenizer and what the class adds. Also returns transformers' part of config.json."""
    weights = checkpoint["state_dict"]
    contents = Contents(_count_weights(weights))
    info = model_info(checkpoint)
    definition = info.get("tokenizer")
    config: dict[str, Any] = {}
    added_files: dict[str, str | bytes] = {}
    if isinstance(model_class, ConvertsToTransformers):
        tokenizer = Tokenizer.stored(definition, info) if definition else None
        if converted := model_class.to_transformers(weights, settings, tokenizer):
            weights = converted.weights
            config = converted.config | {"dtype": "bfloat16" if bf16 else "float32"}
            added_files.update(converted.files)
            contents.library = "transformers"
    if not config and isinstance(model_class, ExplainsMissingLayout):
        contents.obstacle = model_class.why_not_transformers(settings)
    if isinstance(model_class, AddsExportFiles):
        added_files.update(model_class.export_files(settings))
    _write_added_files(added_files, folder)
    _write_weights(weights, folder / WEIGHTS, bf16)
    if definition:
        write_text(folder / TOKENIZER, definition)
    return contents, config


def _write_added_files(files: Mapping[str, str | bytes], folder: Path) -> None:
    reserved = (CONFIG, ADAPTER_INFO, WEIGHTS, TOKENIZER, CARD)
    for name, content in files.items():
        require(
            Path(name).name == name and name not in ("", "..", *reserved),
            f"The model cannot add {name!r} to its export. Give a file name with no folder, other than "
            f"{', '.join(reserved)}.",
        )
        with atomic_file(folder / name) as file:
            file.write(content.encode() if isinstance(content, str) else content)


def _write_weights(weights: Mapping[str, Tensor], path: Path, bf16: bool) -> None:
    copies = {}
    for name, weight in weights.items():
        dtype = torch.bfloat16 if bf16 and weight.is_floating_point() else weight.dtype
        # safetensors refuses tensors that share memory, as tied weights do.
        copies[name] = weight.to(dtype, copy=True).contiguous()
    save_file(copies, path, {"format": "pt"})


def _count_weights(state_dict: Mapping[str, Tensor]) -> int:
    """Counts tied weights once."""
    return sum({weight.data_ptr(): weight.numel() for weight in state_dict.values()}.values())


def _exported_info(checkpoint: Checkpoint, settings: dict[str, Any], bf16: bool, metrics: dict[str, Any]) -> ModelInfo:
    """Returns the ``litrig`` part of config.json, in JSON's types and with no secrets."""
    info = model_info(checkpoint).copy()
    info.pop("tokenizer", None)
    run_config = info.get("config", {})
    info["format"] = FORMAT
    info["step"] = checkpoint["global_step"]
    info["settings"] = settings
    info["config"] = {
        "seed_everything": run_config.get("seed_everything"),
        "model": _without_paths(run_config.get("model")),
        "data": _without_paths(run_config.get("data")),
    }
    info["bf16"] = bf16
    info["metrics"] = metrics
    return json.loads(json.dumps(without_secrets(info), default=str))


def _without_paths(section: dict[str, Any] | None) -> dict[str, Any] | None:
    """Returns the ``model`` or ``data`` section of a run's config with no folder in its arguments."""
    if not section:
        return section
    arguments = {
        name: _without_folders(value) if name in _SOURCE_ARGUMENTS else value
        for name, value in section.get("init_args", {}).items()
        if name not in _PATH_ARGUMENTS
    }
    return {**section, "init_args": arguments}


def _without_folders(source: object) -> object:
    """Returns the last part of a path, and a Hub name such as OWNER/REPO as it is."""
    if isinstance(source, str) and (source.count("/") > 1 or source.startswith(("/", "~", ".")) or "\\" in source):
        return Path(source).name
    return source


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_export(folder: Path, model_class: type | None = None) -> Checkpoint:
    """Returns an export as a Lightning checkpoint with no training state.

    ``model_class`` stands in for the class that the export names, if that one has not been imported.
    """
    try:
        config = json.loads(_config_file(folder).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {shown(_config_file(folder))} ({first_line(error)}). Copy or export it again."
        ) from error
    require(
        "litrig" in config,
        f"{shown(folder)} is no export of litrig's. To train on from a transformers model, give it to "
        "--model.pretrained under --config lm-lora, or a GPT-2 to --init_from.",
    )
    info = model_info(config)
    check_format(info["format"], shown(folder))
    for name, sha256 in info["files"].items():
        # People edit the settings that transformers and peft keep beside the weights.
        may_differ = name != TOKENIZER and not name.endswith(".safetensors")
        is_intact = (folder / name).exists() and (may_differ or _sha256(folder / name) == sha256)
        require(is_intact, f"{shown(folder / name)} is missing or damaged. Copy or export it again.")
    if "model_type" not in config and WEIGHTS in info["files"]:
        state_dict = load_file(folder / WEIGHTS)
    else:
        converter = find_model_class(info["model_class"]) or model_class
        if isinstance(converter, ExportsPretrained):
            state_dict, changes = converter.read_pretrained(folder, info["settings"])
            info["settings"] |= changes
            arguments = (info["config"]["model"] or {}).get("init_args", {})
            arguments.update({name: value for name, value in changes.items() if name in arguments})
        elif isinstance(converter, ConvertsToTransformers):
            state_dict = converter.from_transformers(load_file(folder / WEIGHTS), info["settings"])
        else:
            raise UserError(
                f"{shown(folder)} has its weights in transformers' layout, and only {info['model_class']} can convert "
                "them back. On the command line, give `--model MODULE.CLASS`. In Python, import that class first."
            )
    if TOKENIZER in info["files"]:
        info["tokenizer"] = (folder / TOKENIZER).read_text(encoding="utf-8")
    return {
        "state_dict": state_dict,
        "hyper_parameters": info["settings"],
        "global_step": info["step"],
        "pytorch-lightning_version": lightning.__version__,
        "litrig": info,
    }
