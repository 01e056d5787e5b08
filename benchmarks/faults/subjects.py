"""What is trained: litrig's five models, and projects written for a stock Trainer. All are tiny."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.faults.plan import STEPS
from litrig import cli, workflows
from tests.processes import ROOT
from tests.projects import NoisyPoints, TheirModule

PREPARED = ROOT / "tests" / "released" / "f8d3f9f" / "prepared"
SAVE_EVERY = 3
_SABOTEUR = "benchmarks.faults.saboteur.Saboteur"


@dataclass(frozen=True)
class Fit:
    """A `litrig fit` command."""

    flags: str
    #: The folder under PREPARED of which each run gets a copy.
    data: str | None
    has: frozenset[str]
    #: Faults that are part of the training itself, so that the unbroken run has them too, and what the log must say.
    built_in: dict[str, str] = field(default_factory=dict)

    def fit(self, trainer, extra):
        trainer = trainer | {"max_steps": STEPS, "accumulate_grad_batches": 2, "log_every_n_steps": 1}
        trainer |= {"accelerator": "cpu", "val_check_interval": 4, "check_val_every_n_epoch": "null"}
        args = [*self.flags.split(), *(f"--trainer.{name}={value}" for name, value in trainer.items())]
        args += ["--run_dir=run", f"--checkpoint.every_n_steps={SAVE_EVERY}"]
        args += ["--trainer.callbacks+=" + json.dumps({"class_path": _SABOTEUR})]
        return cli.main(["fit", *args, *extra])


@dataclass(frozen=True)
class Script:
    """A script that calls ``workflows.trainer``."""

    module: type
    loader: Callable[[int], DataLoader]
    has: frozenset[str] = frozenset()
    options: Callable[[], dict] = dict
    built_in: dict[str, str] = field(default_factory=dict)
    data = None

    def fit(self, trainer, extra):
        from benchmarks.faults.saboteur import Saboteur

        lightning.seed_everything(0)
        options = {"max_steps": STEPS, "accumulate_grad_batches": 2, "log_every_n_steps": 1, "accelerator": "cpu"}
        options |= {"checkpoint": {"every_n_steps": SAVE_EVERY}} | self.options() | trainer
        made = workflows.trainer("run", callbacks=[Saboteur()], **options)
        # An epoch is five steps on any number of ranks.
        made.fit(self.module(), self.loader(40 * made.world_size), DataLoader(NoisyPoints(12, seed=1), 4))
        return 0


class Stream(IterableDataset):
    def __init__(self):
        self.points = NoisyPoints(40)

    def __iter__(self):
        return (self.points[index] for index in random.sample(range(40), 40))


class TwoOptimizers(TheirModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[:3].parameters()), torch.optim.SGD(self.net[3].parameters(), 0.01, 0.9)


class Unlucky(TheirModule):
    """One batch gives NaN, and one a loss that is a hundred times too high."""

    def training_step(self, batch, batch_idx):
        factor = {7: torch.nan, 16: 100}.get(self.global_step, 1)
        return super().training_step(batch, batch_idx) * factor


class Overflowing(TheirModule):
    def __init__(self):
        super().__init__()
        self.net[1] = nn.LayerNorm(16)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (torch.inf if self.global_step == 7 else 1)


def _shuffled(size, **options):
    return DataLoader(NoisyPoints(size), 4, shuffle=True, **options)


def _with_scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=128))]}


_SMALL = "--data.path=data --model.layers=1 --model.heads=2 --model.width=16 --model.inner=16 --model.dropout=0.1"
_TOKENS = f"{_SMALL} --data.context=8 --data.batch_size=2 --data.fit_val_tokens=32"
_OURS = frozenset({"litrig fit"})
SUBJECTS = {
    "GPT": Fit(
        f"--config=gpt-demo {_TOKENS} --model.ngram_buckets=64 --data.num_workers=1",
        "text",
        _OURS | {"tokens", "workers"},
    ),
    "TRNTR": Fit(f"--config=trntr-demo {_TOKENS} --data.vocab_size=null", "text-bpe", _OURS | {"tokens"}),
    "Music Transformer": Fit(f"--config=music-demo {_TOKENS}", "midi", _OURS | {"tokens"}),
    "Conformer": Fit(
        f"--config=conformer-demo {_SMALL} --data.lookback=8 --data.horizons=[1,3] --data.batch_size=4 "
        "--data.fit_val_windows=12 --model.kernel=3",
        "market",
        _OURS | {"shards"},
    ),
    "GraphMERT": Fit(
        f"--config=graphmert-demo {_SMALL} --data.vocab_size=null --data.batch_size=1 --data.fit_val_graphs=3",
        "graphs",
        _OURS,
    ),
    "a project under litrig fit": Fit(
        "--model=tests.projects.TheirModule --data=tests.projects.TheirData --data.size=72 --data.num_workers=1",
        None,
        _OURS | {"workers"},
    ),
    "a DataLoader with a worker": Script(
        TheirModule, lambda size: _shuffled(size, num_workers=1, persistent_workers=True), frozenset({"workers"})
    ),
    "a stream": Script(TheirModule, lambda _: DataLoader(Stream(), 4)),
    "two optimizers": Script(
        TwoOptimizers,
        lambda size: _shuffled(size // 2),
        options=lambda: {"accumulate_grad_batches": 1, "max_steps": -1, "max_epochs": STEPS // 5},
    ),
    "a NaN and a spike": Script(
        Unlucky,
        _shuffled,
        options=lambda: {"checkpoint": {"every_n_steps": SAVE_EVERY, "skip_nan_updates": 1}},
        built_in={"NaN batch": "step 8 is not finite", "loss spike": "before-spike"},
    ),
    "an fp16 scaler": Script(Overflowing, _shuffled, options=_with_scaler, built_in={"fp16 overflow": "in fp16"}),
}
