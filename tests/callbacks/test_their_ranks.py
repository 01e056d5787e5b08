"""A user's loaders on two ranks. Both ranks make all the fits of a test, and each checks its own batches."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from litrig.datamodules import EvalLoader
from tests.processes import on_ranks
from tests.stock import ROWS, Net, Noisy, Project, noise, with_loader

pytestmark = pytest.mark.slow


def on_two_ranks(module):
    return Project(module, lambda: {"devices": 2, "strategy": "ddp", "max_epochs": 2})


def resumes_and_shares_out(make_loader):
    """``make_loader`` gives the rows, in any order, with a little noise."""

    class Recording(with_loader(make_loader)):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(self.all_gather(batch).reshape(-1, 4))

    seen = []
    project = on_two_ranks(Recording)
    project.assert_resumes(every=2)
    project.assert_trains_as_stock(has_draws=True)
    seen.clear()
    project.fit_in_pieces("on_train_batch_end", 2)
    rows = torch.cdist(torch.cat(seen) / 100, ROWS).argmin(1).reshape(2, 18).tolist()
    assert [sorted(epoch) for epoch in rows] == [list(range(18))] * 2
    assert rows[0] != rows[1]


class Distinct(Noisy):
    def __getitem__(self, index):
        return 100 * self.rows[index] + noise()


class SharedOut(IterableDataset):
    """Counts on all ranks drawing the same order."""

    def __iter__(self):
        for index in torch.randperm(18)[torch.distributed.get_rank() :: 2]:
            yield Distinct()[index]


def a_sampler_that_lightning_adds():
    resumes_and_shares_out(lambda: DataLoader(Distinct(), 3, shuffle=True))


def a_distributed_sampler_of_their_own():
    resumes_and_shares_out(lambda: DataLoader(Distinct(), 3, sampler=DistributedSampler(ROWS)))


def a_stream():
    resumes_and_shares_out(lambda: DataLoader(SharedOut(), 3))


def a_synced_mean_over_uneven_ranks():
    class Steered(Net):
        def val_dataloader(self):
            return EvalLoader(torch.arange(11.0), self.trainer, 2)

        def validation_step(self, batch, batch_idx):
            self.log("mean", batch.mean(), sync_dist=True, batch_size=len(batch))

        def on_train_epoch_end(self):
            self.drop.p = self.trainer.callback_metrics["mean"].item() / 10

    assert on_two_ranks(Steered).assert_resumes(every=2).callback_metrics["mean"] == 5


@pytest.mark.parametrize(
    "check",
    [a_sampler_that_lightning_adds, a_distributed_sampler_of_their_own, a_stream, a_synced_mean_over_uneven_ranks],
)
def test_on_two_ranks(check):
    assert "WARNING" not in on_ranks(check, 2)
