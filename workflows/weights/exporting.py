"""The export verb."""

from pathlib import Path

from ...core.errors import require
from ...core.files import atomic_folder, write_text
from ...core.messages import say
from ...core.run.folder import RunFolder, StrPath, shown
from ...datamodules.prepare.sources import new_folder
from .export_folder import write_export
from .gpt2_layout import has_gpt2_form
from .hub_models import open_for_export, upload_export
from .measurements import measured
from .model_card import model_card
from .trained import open_trained


def export(run: StrPath, out: StrPath, bf16: bool = False, push: str | None = None, public: bool = False) -> Path:
    """Write a trained model as a folder that serves wherever a run does; returns the folder.

    Args:
        run: A run folder, a checkpoint file or an export.
        out: The folder to make. It appears whole or not at all.
        bf16: Round the weights to bf16, which halves them.
        push: Also upload the folder to this model repository of the Hub, OWNER/REPO.
        public: Make that repository public, if it is new.
    """
    folder = new_folder(out)
    require(push or not public, "--public applies only with --push OWNER/REPO.")
    trained = open_trained(run)
    checkpoint = trained.checkpoint
    require("model_class" in checkpoint.get("litrig", {}), f"{trained.name} was not saved by litrig.")
    say(f"Using {trained}.")
    hub = open_for_export(push, public, checkpoint["litrig"]["model_class"]) if push else None
    metrics = measured(RunFolder(run), checkpoint)
    with atomic_folder(folder) as partial:
        written = write_export(checkpoint, partial, bf16, metrics)
        sizes = {weight.data_ptr(): weight.numel() for weight in checkpoint["state_dict"].values()}
        is_gpt2 = has_gpt2_form(written["model_class"], written["settings"])
        write_text(partial / "README.md", model_card(written, sum(sizes.values()), is_gpt2))
    say(f"Wrote {shown(folder)}: {', '.join(sorted(path.name for path in folder.iterdir()))}.")
    if not metrics.keys() - {"fit"}:
        say("For metrics of a whole split in the card, run `litrig validate` or `litrig test` before the export.")
    if hub:
        upload_export(hub, folder)
        say(f"Pushed it to hf://{push}.")
    return folder
