"""Opens a trained model from a run folder, a checkpoint file, an export or a backup."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from lightning import LightningModule

from ...core.errors import UserError, require
from ...core.messages import say, warn
from ...core.protocols.trained import NamesInferenceVerb
from ...core.run.checkpoint import AVERAGED, Checkpoint, model_info, own_arguments, use_averaged
from ...core.run.classes import find_model_class, why_not_imported
from ...core.run.folder import RunFolder, StrPath, shown
from ...core.run.plain import unreadable_in
from ...core.run.reading import is_intact, newest_intact, read_checkpoint
from ...core.secrets import HIDDEN
from ...core.stores.addresses import is_hub_export, is_remote
from ...core.stores.cache import fetch_checkpoint
from ...core.tokenizer import Tokenizer
from .export_folder import is_export, read_export
from .hub_models import download_export

Model = TypeVar("Model", bound=LightningModule)


def find_checkpoint(run: StrPath) -> Path:
    """Returns a run folder's best checkpoint, else its last. A checkpoint file is returned as it is."""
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
        raise UserError(f"{run} has no checkpoint yet. {_advice_without_checkpoint(folder)}")
    return newest


def _advice_without_checkpoint(folder: RunFolder) -> str:
    if folder.lock.exists() or folder.identity.exists():
        return f"Train first, with: litrig fit --run_dir {folder} ..."
    neighbours = [RunFolder(path) for path in (folder.root.parent, *sorted(folder.root.iterdir()))]
    runs = [str(run) for run in neighbours if run.root.is_dir() and run.all_checkpoints()]
    if runs:
        return f"It is no run folder. Did you mean {' or '.join(runs[:3])}?"
    return "It is no run folder. Give the --run_dir of a fit."


@dataclass
class Trained:
    """A trained model from any source, as a checkpoint whose ``state_dict`` has the weights to use."""

    name: str
    checkpoint: Checkpoint
    #: Remarks to show when a run starts from these weights.
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        step = f", of step {self.checkpoint['global_step']}" if "global_step" in self.checkpoint else ""
        return self.name + step + (", averaged" if AVERAGED in self.checkpoint else "")


def open_trained(run: StrPath, model_class: type | None = None, pretrained: str | None = None) -> Trained:
    """Reads the weights and settings without building the model. :func:`load` explains the arguments."""
    is_fetched = is_remote(run)
    if is_fetched:
        path = download_export(str(run)) if is_hub_export(str(run)) else fetch_checkpoint(run)
    else:
        path = Path(run).expanduser().absolute()
    if is_export(path):
        checkpoint = read_export(path, model_class)
    else:
        path = find_checkpoint(path if is_fetched else run)
        checkpoint = read_checkpoint(path)
        use_averaged(checkpoint)
    if pretrained:
        settings = checkpoint.get("hyper_parameters", {})
        require(settings.get("fingerprint"), f"{run} needs no base model. Leave --pretrained out.")
        settings.update(pretrained=str(pretrained), revision=None)
    return Trained(str(run) if is_fetched else shown(path), checkpoint)


def saved_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    info = model_info(checkpoint)
    definition = info.get("tokenizer")
    return Tokenizer.stored(definition, info) if definition else None


@overload
def load(run: StrPath, model_class: type[Model], pretrained: str | None = None) -> Model: ...
@overload
def load(run: StrPath, model_class: None = None, pretrained: str | None = None) -> LightningModule: ...
def load(
    run: StrPath, model_class: type[LightningModule] | None = None, pretrained: str | None = None
) -> LightningModule:
    """Returns a trained module, on the CPU and in eval mode, with its averaged weights if the run kept any.

    Args:
        run: A run folder, meaning its best checkpoint, else its last; a checkpoint file; an export, here or at
            hf://OWNER/REPO; or a backup, such as hf://OWNER/REPO/RUN or s3://BUCKET/RUN.
        model_class: The module's class. Needed only when it is not litrig's, has not been imported, and is not in
            the config.yaml of a local run folder. It also tells an editor the type of the result.
        pretrained: For a fine-tuned model whose base has moved: its Hub name or folder now.
    """
    trained = open_trained(run, model_class, pretrained)
    say(f"Using {trained}.")
    checkpoint = trained.checkpoint
    model_class = model_class or _named_class(trained, run)
    arguments = own_arguments(model_class, checkpoint.get("hyper_parameters", {}))
    objects = [name for name, value in arguments.items() if unreadable_in(value)]
    require(
        not objects,
        f"{model_class.__name__} was given objects as {', '.join(objects)}, which only code can make. Build the module "
        "yourself, and pass it to a Trainer with this checkpoint as ckpt_path.",
    )
    module = model_class(**_without_hidden_keys(model_class, arguments))
    module.configure_model()
    if not checkpoint["state_dict"].keys() <= module.state_dict().keys():
        module.setup("fit")  # where some modules build their layers
    module.on_load_checkpoint(checkpoint)
    module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
    return module.eval()


def _without_hidden_keys(model_class: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Warns of the arguments whose credentials were not stored, and leaves a key out where the class has a default."""
    hidden = [name for name, value in arguments.items() if HIDDEN in str(value)]
    if hidden:
        warn(
            f"The credentials in {', '.join(hidden)} are not stored with the run. If {model_class.__name__} needs "
            "them, give them to its load_from_checkpoint."
        )
    parameters = inspect.signature(model_class).parameters.values()
    optional = {parameter.name for parameter in parameters if parameter.default is not parameter.empty}
    left_out = {name for name in hidden if name in optional and arguments[name] == HIDDEN}
    return {name: value for name, value in arguments.items() if name not in left_out}


def load_for(task: str, run: StrPath, base_class: type[Model], pretrained: str | None = None) -> Model:
    """Loads the model for an inference verb, on the GPU if there is one.

    A model that is no ``base_class`` is refused with "does not ``task``", and the verb that its class names.
    """
    model = load(run, pretrained=pretrained)
    if not isinstance(model, base_class):
        advice = f" Use: litrig {model.inference_verb}" if isinstance(model, NamesInferenceVerb) else ""
        raise UserError(f"{run} is a {type(model).__name__}, which does not {task}.{advice}")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def _named_class(trained: Trained, run: StrPath) -> type[LightningModule]:
    class_path = model_info(trained.checkpoint).get("model_class", "")
    found = find_model_class(class_path, run)
    if found is None:
        raise UserError(
            f"{trained.name} was made by {class_path or 'a module that it does not name'}, which is not one of "
            f"litrig's models. {why_not_imported(class_path)} On the command line, give `--model MODULE.CLASS`. "
            "In Python, import it first, or pass the class: litrig.workflows.load(run, model_class)."
        )
    return found
