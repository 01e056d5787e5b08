"""What RUN means to the verbs that use a trained model."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule

from ...core.errors import UserError, require
from ...core.messages import say, warn
from ...core.run.checkpoint import AVERAGED, is_our_model, own_settings, use_averaged
from ...core.run.folder import RunFolder, StrPath, shown
from ...core.run.reading import is_intact, newest_intact, read_checkpoint
from ...core.tokenizer import Tokenizer
from ...lit_models import CausalLM, Conformer, GraphMERT
from .export_folder import is_export, read_export
from .hub_models import download

_VERBS = {
    "generate": (CausalLM, "generate text"),
    "forecast": (Conformer, "forecast"),
    "complete": (GraphMERT, "complete triples"),
}


def find_checkpoint(run: StrPath) -> Path:
    """A checkpoint file itself, or a run folder's best checkpoint, else its last."""
    folder = RunFolder(run)
    require(folder.root.exists(), f"{run} does not exist. Give a run folder or a checkpoint file.")
    if folder.root.is_file():
        require(is_intact(folder.root), f"{run} is damaged, or is no checkpoint.")
        return folder.root
    if folder.best.exists():
        if is_intact(folder.best):
            return folder.best
        warn(f"{shown(folder.best)} is damaged.")
    newest = newest_intact(folder)
    if newest is None:
        raise UserError(f"{run} has no checkpoint yet. {_what_was_meant(folder)}")
    return newest


def _what_was_meant(folder: RunFolder) -> str:
    if folder.lock.exists() or folder.identity.exists():
        return f"Train first, with: litrig fit --run_dir {folder} ..."
    near = [RunFolder(path) for path in (folder.root.parent, *sorted(folder.root.iterdir()))]
    runs = [str(run) for run in near if run.root.is_dir() and run.all_checkpoints()]
    return "It is no run folder. " + (
        f"Did you mean {' or '.join(runs[:3])}?" if runs else "Give the --run_dir of a fit."
    )


@dataclass
class Trained:
    """A trained model as a checkpoint whose ``state_dict`` has the weights to use, wherever it came from."""

    name: str
    checkpoint: dict[str, Any]
    #: What whoever trains on from it should know.
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        step = f", of step {self.checkpoint['global_step']}" if "global_step" in self.checkpoint else ""
        return self.name + step + (", averaged" if AVERAGED in self.checkpoint else "")


def open_trained(run: StrPath) -> Trained:
    """A run folder, a checkpoint file, an export, or a backup or export on the Hub."""
    is_remote = str(run).startswith("hf://")
    path = download(str(run)) if is_remote else Path(run).expanduser().absolute()
    if is_export(path):
        checkpoint = read_export(path)
    else:
        path = find_checkpoint(path if is_remote else run)
        checkpoint = read_checkpoint(path)
        use_averaged(checkpoint)
    return Trained(str(run) if is_remote else shown(path), checkpoint)


def announce(path: Path, checkpoint: dict[str, Any]) -> None:
    say(f"Using {Trained(shown(path), checkpoint)}.")


def saved_tokenizer(checkpoint: dict[str, Any]) -> Tokenizer | None:
    definition = checkpoint.get("litrig", {}).get("tokenizer")
    return Tokenizer(definition) if definition else None


def load(run: StrPath, model_class: type[LightningModule] | None = None) -> Any:
    """A trained module, on the CPU and in eval mode, with its averaged weights if the run kept any.

    Args:
        run: A run folder, meaning its best checkpoint, else its last; a checkpoint file; an export; or
            hf://OWNER/REPO for an export on the Hub, and hf://OWNER/REPO/RUN for a backup.
        model_class: The module's class. Needed only when it is not litrig's and has not been imported.
    """
    trained = open_trained(run)
    say(f"Using {trained}.")
    checkpoint = trained.checkpoint
    model_class = model_class or _named_class(checkpoint.get("litrig", {}).get("model_class", ""), trained.name)
    module = model_class(**own_settings(checkpoint.get("hyper_parameters", {})))
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
    return module.eval()


def load_for(verb: str, run: StrPath) -> Any:
    """The model of generate, forecast or complete, on the GPU if there is one."""
    model = load(run)
    kind, task = _VERBS[verb]
    advice = "".join(f" Use: litrig {name}" for name, (its, _) in _VERBS.items() if isinstance(model, its))
    require(isinstance(model, kind), f"{run} is a {type(model).__name__}, which does not {task}.{advice}")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def _named_class(class_path: str, source: str) -> type[LightningModule]:
    home, _, name = class_path.rpartition(".")
    # Importing runs code, so a file may ask only for our own models.
    module = import_module(home) if is_our_model(class_path) else sys.modules.get(home)
    found = getattr(module, name, None)
    if isinstance(found, type) and issubclass(found, LightningModule):
        return found
    raise UserError(
        f"{source} was made by {class_path or 'a module that it does not name'}, which is not one of litrig's "
        "models. In Python, pass the class: litrig.workflows.load(run, model_class)."
    )
