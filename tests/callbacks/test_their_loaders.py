"""A user's loaders, taken as they are."""

import os
import random
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from litrig import workflows
from litrig.core import UserError
from litrig.datamodules import TrainLoader
from tests.projects import At
from tests.stock import QUIET, ROWS, Net, Noisy, Project, Stream, Trace, assert_same_module, noise, with_loader

slow = partial(pytest.param, marks=pytest.mark.slow)


def seeded():
    return torch.Generator().manual_seed(7)


class Buckets:
    """A batch sampler that shuffles its own list in place, counts its passes and draws as it goes."""

    def __init__(self):
        self.indices = list(range(18))
        self.passes = 0

    def __len__(self):
        return 5

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.indices)
        for start in range(0, 18, 4):
            yield [*self.indices[start : start + 4], np.random.randint(18)]


class OwnGenerator(Noisy):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(3)

    def __getitem__(self, index):
        return self.rows[index] + self.generator.random()


class Collator:
    def __init__(self):
        self.generator = np.random.default_rng(4)

    def __call__(self, rows):
        return torch.stack(rows) * self.generator.random()


class SetUpInWorker(Noisy):
    shift = None

    def __getitem__(self, index):
        return super().__getitem__(index) + self.shift


def give_shift(_):
    get_worker_info().dataset.shift = 1.0


class SizedStream(Stream):
    def __len__(self):
        return 18


class CountsItsPasses(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        for index in np.random.default_rng(self.passes).permutation(18):
            yield ROWS[index] + noise()


class Wrapping(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def endless():
    while True:
        yield ROWS[torch.randint(18, (4,))]


def two(mode):
    return CombinedLoader([DataLoader(Noisy(), 4, shuffle=True), DataLoader(Noisy(7), 4, shuffle=True)], mode)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "drop_last": lambda: DataLoader(Noisy(), 4, shuffle=True, drop_last=True),
    "own generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=seeded()),
    "with replacement": lambda: DataLoader(ROWS, 16, sampler=data.RandomSampler(ROWS, True, 70, seeded())),
    "weighted": lambda: DataLoader(Noisy(), 4, sampler=data.WeightedRandomSampler(range(1, 19), 18)),
    "distributed": lambda: DataLoader(Noisy(), 2, sampler=data.DistributedSampler(ROWS, 2, 1)),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=Buckets()),
    "unbatched": lambda: DataLoader(ROWS, None, sampler=data.BatchSampler(data.RandomSampler(ROWS), 4, False)),
    "dataset's generator": lambda: DataLoader(OwnGenerator(), 4, shuffle=True),
    "random collate": lambda: DataLoader(ROWS, 4, collate_fn=lambda rows: torch.stack(rows) + noise()),
    "subclass": lambda: Wrapping(Noisy(), 4, shuffle=True),
    "dict": lambda: {"a": DataLoader(Noisy(), 4, shuffle=True), "b": DataLoader(Noisy(7), 4, shuffle=True)},
    "min_size": partial(two, "min_size"),
    "max_size": partial(two, "max_size"),
    "list with a stream": lambda: [DataLoader(Noisy(7), 4, shuffle=True), DataLoader(Stream(), 4)],
    "TrainLoaders": lambda: [TrainLoader(Noisy(), None, 4), TrainLoader(Noisy(7), None, 4)],
    "stream": lambda: DataLoader(Stream(), 4),
    "sized stream": lambda: DataLoader(SizedStream(), 4),
    "stream that counts": lambda: DataLoader(CountsItsPasses(), 4),
    "list of batches": lambda: CombinedLoader(ROWS[:16].reshape(4, 4, 4)),
}
WITH_WORKERS = {
    "shuffled": lambda **workers: DataLoader(Noisy(), 4, shuffle=True, generator=seeded(), **workers),
    "batch sampler": lambda **workers: DataLoader(OwnGenerator(), batch_sampler=Buckets(), **workers),
    "set up": lambda **workers: DataLoader(SetUpInWorker(), 4, worker_init_fn=give_shift, **workers),
    "collator": lambda **workers: DataLoader(ROWS, 4, collate_fn=Collator(), **workers),
    "stream": lambda **workers: DataLoader(Stream(), 4, **workers),
    "stream that counts": lambda **workers: DataLoader(CountsItsPasses(), 8, **workers),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_resumes_exactly_and_gives_the_steps_of_a_stock_trainer(kind):
    project = Project(with_loader(LOADERS[kind]))
    project.assert_resumes(after_crashes=True)
    if kind != "TrainLoaders":
        project.assert_trains_as_stock(has_draws=True)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", WITH_WORKERS)
def test_a_loader_with_workers_resumes_exactly(kind, persistent):
    make = partial(WITH_WORKERS[kind], num_workers=2, persistent_workers=persistent)
    project = Project(with_loader(make), lambda: {"limit_val_batches": 0})
    project.assert_resumes(every=4, in_validation=False)
    project.assert_trains_as_stock(has_draws=True)


@pytest.mark.parametrize("kind", ["shuffled", "stream", "dict", "TrainLoaders"])
def test_no_two_batches_or_epochs_have_the_same_draws(kind):
    trace = Trace()
    Project(with_loader(LOADERS[kind])).fit("run", trace)
    batches = [event[3] for event in trace.events if event[0] == "on_train_batch_start"]
    assert len(set(batches)) == len(batches) == 15


def test_each_epoch_has_every_sample_once_in_an_order_of_its_own():
    class Recording(Net):
        def on_train_batch_start(self, batch, batch_idx):
            order.extend(batch[:, 0].tolist())

    order = []
    Project(Recording).fit_in_pieces("on_train_batch_end", 2)
    epochs = [order[start : start + 18] for start in (0, 18, 36)]
    assert all(sorted(epoch) == sorted(ROWS[:, 0].tolist()) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_an_endless_generator_goes_on_across_epochs():
    Project(with_loader(endless), lambda: {"limit_train_batches": 4}).assert_resumes()


def test_the_trainer_still_shows_the_users_own_loader():
    loader = DataLoader(Noisy(), 4, shuffle=True)
    assert Project(with_loader(lambda: loader)).fit("run").train_dataloader is loader


def test_a_resume_reads_no_sample_from_before_the_stop():
    class Counted(Noisy):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    read = []
    project = Project(with_loader(lambda: DataLoader(Counted(), 4)), lambda: {"max_epochs": 1})
    project.fit("run", Trace(stop_in="on_train_batch_end", calls_left=3))
    read.clear()
    project.fit("run")
    assert read == list(range(12, 18))


def test_a_replay_says_so_and_notices_a_stream_that_has_changed(capsys):
    class Live(IterableDataset):
        def __iter__(self):
            return iter(ROWS + random.SystemRandom().random())

    project = Project(with_loader(lambda: DataLoader(Live(), 4)))
    project.fit("run", Trace(stop_in="on_train_batch_end", calls_left=3))
    project.fit("run")
    printed = capsys.readouterr().err
    assert "Replaying the Live up to where the run stopped: batch 0 of 3" in printed
    assert "gives other batches than before the stop" in printed


class Curriculum(Net):
    """Its data grows with the epoch, is drawn at random, and depends on how often it has been loaded."""

    loads = 0

    def train_dataloader(self):
        self.loads += 1
        rows = ROWS[torch.randperm(18)[: 10 + 2 * self.current_epoch]] * self.loads
        return DataLoader(rows, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(ROWS * (1 + self.current_epoch), 9)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01 + self.trainer.estimated_stepping_batches / 1e4)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


@pytest.mark.parametrize("every", [1, 2])
def test_reloaded_loaders_are_made_as_they_were(every):
    Project(Curriculum, lambda: {"max_epochs": 4, "reload_dataloaders_every_n_epochs": every}).assert_resumes()


@pytest.mark.parametrize(
    "workers", [{}, slow({"num_workers": 1}), slow({"num_workers": 1, "persistent_workers": True})]
)
def test_what_hooks_change_in_a_dataset_or_a_sampler_is_kept(workers):
    class Scaled(Noisy):
        scale = 1.0

        def __init__(self):
            super().__init__()
            self.scale = 1.0

        def __getitem__(self, index):
            return self.scale * super().__getitem__(index)

    class Steering(Net):
        def train_dataloader(self):
            return DataLoader(Scaled(), 4, sampler=data.WeightedRandomSampler(torch.ones(18), 18), **workers)

        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.scale += 1

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.train_dataloader.dataset.scale += 0.1
            self.trainer.train_dataloader.sampler.weights[batch_idx] += outputs["loss"].item() * 10

    Project(Steering).assert_resumes(every=2 if workers else 1, in_validation=not workers)


def test_a_step_that_takes_the_iterator_resumes():
    class TwoAtOnce(Net):
        def training_step(self, dataloader_iter):
            first = next(dataloader_iter)[0]
            return self.loss(first if dataloader_iter.done else [first, next(dataloader_iter)[0]])

    def fit(run_dir, *stops):
        torch.manual_seed(0)
        trainer = workflows.trainer(run_dir, max_epochs=3, callbacks=list(stops), **QUIET)
        trainer.fit(TwoAtOnce())
        return trainer

    with pytest.raises(SystemExit):
        fit("run", At("on_train_batch_end", 4))
    assert_same_module(fit("whole"), fit("run"))


@pytest.mark.slow
def test_random_validation_in_persistent_workers_steers_the_same():
    class Validated(Curriculum):
        def val_dataloader(self):
            return DataLoader(Noisy(), 9, shuffle=True, num_workers=1, persistent_workers=True)

        def on_validation_end(self):
            self.drop.p = self.trainer.callback_metrics["val_loss"].item() / 10

    Project(Validated).assert_resumes(every=4, in_validation=False)


def test_other_data_is_refused():
    def fit(size, seed):
        half = data.random_split(Noisy(size), [0.5, 0.5], torch.Generator().manual_seed(seed))[0]
        Project(with_loader(lambda: DataLoader(half, 4))).fit("run", Trace(stop_in="on_train_batch_end", calls_left=1))

    fit(18, seed=0)
    with pytest.raises(UserError, match=r"data\.samples: 9 -> 8"):
        fit(16, seed=0)
    with pytest.raises(UserError, match="A random split is the same on each start only with a seed"):
        fit(18, seed=1)


def test_overfit_batches_repeats_one_batch_of_a_train_loader():
    trace = Trace()
    Project(with_loader(lambda: TrainLoader(ROWS, None, 4)), lambda: {"overfit_batches": 1}).fit("run", trace)
    assert len({event[3] for event in trace.events if event[0] == "on_train_batch_start"}) == 1


def test_train_loaders_under_a_stock_trainer():
    class Two(Net):
        def train_dataloader(self):
            return [TrainLoader(ROWS, self.trainer, 4), TrainLoader(ROWS[:7], self.trainer, 4)]

    assert Project(Two).fit("run", stock=True).global_step == 15
    alone = TrainLoader(ROWS, None, 18)
    assert not torch.equal(*alone, *alone)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only there can a worker tell who sent a signal")
def test_workers_outlive_a_sigterm_of_their_own():
    class Signalled(Noisy):
        def __getitem__(self, index):
            os.kill(os.getpid(), signal.SIGTERM)
            return super().__getitem__(index)

    class Both(Net):
        def train_dataloader(self):
            return DataLoader(Signalled(), 4, num_workers=1)

        val_dataloader = train_dataloader

    assert Project(Both, lambda: {"max_epochs": 1}).fit("run").global_step == 5
