"""The export verb."""

import contextlib
from pathlib import Path

from lightning import LightningModule

from ...core.errors import UserError, require
from ...core.files import atomic_folder
from ...core.messages import say
from ...core.protocols.trained import ExportsPretrained
from ...core.run.checkpoint import class_name, class_path, model_info
from ...core.run.classes import find_model_class
from ...core.run.folder import RunFolder, StrPath, shown
from ...datamodules.prepare.sources import new_folder
from .export_folder import write_export
from .hub_models import open_for_export, upload_export
from .measurements import measurements_of
from .trained import open_trained


def export(
    run: StrPath,
    out: StrPath,
    bf16: bool = False,
    push: str | None = None,
    public: bool = False,
    model_class: type[LightningModule] | None = None,
    adapter: bool = False,
    pretrained: str | None = None,
) -> Path:
    """Writes a trained model as a folder that serves wherever a run does, and returns the folder.

    Args:
        run: A run folder, a checkpoint file or an export.
        out: The folder to make. It appears whole or not at all.
        bf16: Round the weights to bf16, which halves them.
        push: Also upload the folder to this model repository of the Hub, OWNER/REPO.
        public: Make that repository public, if it is new.
        model_class: The module's class, for what it adds to an export. By default the class that the checkpoint
            names, if that is litrig's or has been imported.
        adapter: For a fine-tuned model: write its LoRA adapter alone, for peft. By default it is merged into the base.
        pretrained: For a fine-tuned model: where its base is now.
    """
    folder = new_folder(out)
    require(push or not public, "--public applies only with --push OWNER/REPO.")
    trained = open_trained(run, model_class, pretrained)
    checkpoint = trained.checkpoint
    if model_class:
        checkpoint.setdefault("litrig", {})["model_class"] = class_path(model_class)
    require("model_class" in model_info(checkpoint), f"{trained.name} was not saved by litrig.")
    say(f"Using {trained}.")
    named_class = model_info(checkpoint)["model_class"]
    with contextlib.suppress(UserError):  # the weights can be exported even when the class is gone
        model_class = model_class or find_model_class(named_class, run)
    if model_class is None:
        say(
            f"{named_class} has not been imported, so any files that it adds to an export are left out. "
            "For those, pass the class in Python: litrig.workflows.export(run, out, model_class=...)."
        )
    require(
        not adapter or isinstance(model_class, ExportsPretrained),
        f"{trained.name} is a {class_name(named_class)}, which has no adapter. Leave --adapter out.",
    )
    hub = open_for_export(push, public, named_class, adapter) if push else None
    metrics = measurements_of(RunFolder(run), checkpoint)
    with atomic_folder(folder) as partial:
        contents = write_export(checkpoint, model_class, partial, bf16, metrics, adapter)
    say(f"Wrote {shown(folder)}: {', '.join(sorted(path.name for path in folder.iterdir()))}.")
    if contents.remark:
        say(contents.remark)
    if "validate" not in metrics and "test" not in metrics:
        say("For metrics of a whole split in the card, run `litrig validate` or `litrig test` before the export.")
    if hub:
        upload_export(hub, folder)
        say(f"Pushed it to hf://{push}.")
    return folder
