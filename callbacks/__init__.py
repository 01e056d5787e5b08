"""The rig's callbacks. Each serves any LightningModule; ``litrig.workflows.trainer`` attaches them all, in order."""

from .backup_sync import BackupSync
from .checkpoint_io import AtomicCheckpointIO
from .checkpointing import Checkpointing
from .early_stop import EarlyStop
from .ema import EMA
from .heartbeat import Heartbeat
from .hub_sync import HubSync
from .progress import Progress
from .reseed import Reseed
from .samples import Samples
from .signals import Signals
from .step_validation import StepValidation
from .telemetry import Telemetry
from .wandb_run import WandbRun

__all__ = [
    "EMA",
    "AtomicCheckpointIO",
    "BackupSync",
    "Checkpointing",
    "EarlyStop",
    "Heartbeat",
    "HubSync",
    "Progress",
    "Reseed",
    "Samples",
    "Signals",
    "StepValidation",
    "Telemetry",
    "WandbRun",
]
