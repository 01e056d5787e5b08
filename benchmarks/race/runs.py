"""One timed run of a preset, and a cache of finished runs, so that a benchmark that is stopped goes on."""

import hashlib
import json
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from lightning import Callback

from benchmarks.setting import timed_fit
from litrig import workflows

CONTEXT = 128
BATCH = 16


@dataclass
class Run:
    parameters: int = 0
    #: Processor seconds of training, without validation.
    seconds: float = 0.0
    #: The step, the seconds and the loss of the whole validation split, at each validation.
    curve: list = field(default_factory=list)
    test_bits_per_byte: float | None = None

    @property
    def loss(self):
        return self.curve[-1][2]


class Recorder(Callback):
    """Counts all of the process's time from the first step to the last, the rig's threads and logging included."""

    run = Run()

    def on_train_start(self, trainer, module):
        Recorder.run = Run(parameters=sum(weight.numel() for weight in module.parameters()))
        self._began = time.process_time()

    def on_validation_start(self, trainer, module):
        Recorder.run.seconds += time.process_time() - self._began

    def on_validation_end(self, trainer, module):
        Recorder.run.curve.append((trainer.global_step, self.run.seconds, float(trainer.callback_metrics["val/loss"])))
        self._began = time.process_time()


def train_preset(data, steps, seed, preset="gpt-books", model=None, batches=None, curve_every=None, tests=False):
    trainer = {"max_steps": steps, "max_epochs": -1, "val_check_interval": curve_every or steps}
    trainer |= {"num_sanity_val_steps": 0, "callbacks": [{"class_path": f"{__name__}.Recorder"}]}
    files = {"path": data, "context": CONTEXT, "batch_size": BATCH, "fit_val_tokens": 2**40} | (batches or {})
    with tempfile.TemporaryDirectory() as run_dir:
        timed_fit(preset, run_dir, trainer, data=files, model=model or {}, seed_everything=seed)
        run = Recorder.run
        if tests:
            run.test_bits_per_byte = workflows.test(run_dir, ckpt_path="last")["test/bits_per_byte"]
    return run


def cached(folder, train, data, **options):
    """Calls ``train(data, **options)``, unless the folder has the result."""
    described = json.dumps([train.__module__, Path(data).name, options], sort_keys=True)
    file = Path(folder, hashlib.sha256(described.encode()).hexdigest()[:16] + ".json")
    if not file.exists():
        file.write_text(json.dumps({"of": described, "run": asdict(train(data, **options))}))
    return Run(**json.loads(file.read_text())["run"])


def row(name, runs):
    """A line of a table: the medians of the loss and the seconds, and each seed's loss."""
    by_seed = ", ".join(f"{run.loss:.3f}" for run in runs)
    loss, seconds = median(run.loss for run in runs), median(run.seconds for run in runs)
    return f"| {name} | {loss:.3f} | {seconds:.0f} | {by_seed} |"
