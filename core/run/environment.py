"""What a run's rounding depends on, besides its settings."""

from typing import TYPE_CHECKING, Any

from .. import __version__
from ..lightning_internals import package_of

if TYPE_CHECKING:
    from lightning import Trainer


def environment(trainer: "Trainer") -> dict[str, Any]:
    """Returns the hardware, the precision and the libraries' versions. A resume warns of any that has changed."""
    import numpy
    import torch

    device = trainer.strategy.root_device
    hyperparameters = trainer.lightning_module.hparams
    switches = {name: hyperparameters[name] for name in ("compile", "tf32", "fused_loss") if name in hyperparameters}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "precision": str(trainer.precision),
        "torch": str(torch.__version__),
        "lightning": getattr(package_of(type(trainer)), "__version__", None),
        "numpy": numpy.__version__,
        "litrig": __version__,
        **{name: value for name, value in switches.items() if isinstance(value, bool | str)},
    }
