"""Run it, kill it, and run it again. With HF_REPO_ID set, the run is also backed up to that repository of the Hub.

python train.py
litrig fit --model project.Module --data project.Data --run_dir runs/cli --trainer.max_epochs 6
"""

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from project import Data, Module

from callbacks import Announce
from litrig import workflows

if __name__ == "__main__":
    lightning.seed_everything(0)
    options = {
        "max_epochs": 6,
        "logger": CSVLogger("logs"),
        "callbacks": [ModelCheckpoint("models", monitor="val_loss"), Announce()],
    }
    trainer = workflows.trainer("runs/digits", **options)  # changed, from lightning.Trainer(**options)
    trainer.fit(Module(), Data())
