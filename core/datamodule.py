"""What modules and callbacks may ask of a DataModule, which they do not import and which may be absent."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning import Trainer


def from_datamodule(trainer: "Trainer", name: str, default: Any = None) -> Any:
    return getattr(getattr(trainer, "datamodule", None), name, default)
