import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.datamodules import EvalLoader, TrainLoader
from litrig.datamodules.loading.order import EvalOrder, TrainOrder, permuted
from tests.projects import NoisyPoints

samples, small, seeds = st.integers(1, 300), st.integers(1, 5), st.integers(0, 2**32)


def steps_of(order, epoch=0):
    """Each step's (sample, seed) pairs, over all ranks and micro-batches."""
    steps = [[] for _ in range(order.batches_per_epoch // order.accumulation)]
    for rank in range(order.world_size):
        for batch, draw in enumerate(order.draws(epoch, 0, rank)):
            steps[batch // order.accumulation] += zip(draw.indices.tolist(), draw.seeds.tolist(), strict=True)
    return [sorted(step) for step in steps]


@given(st.integers(1, 3000), seeds)
def test_permuted_is_a_permutation(size, seed):
    assert sorted(permuted(np.arange(size), size, seed).tolist()) == list(range(size))


def test_permuted_mixes_and_needs_no_memory():
    positions, size = np.arange(10_000), 10**13
    values = permuted(positions, size, 0, 0)
    assert len(set(values.tolist())) == 10_000
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.05
    assert np.histogram(values, 10, (0, size))[0].min() > 900
    assert (values != permuted(positions, size, 0, 1)).all()
    assert (values != permuted(positions, size, 1, 0)).all()


@given(samples, small, small, small, seeds)
def test_an_epoch_has_every_sample_in_whole_steps(size, batch, window, ranks, seed):
    steps = steps_of(TrainOrder(size, batch, window, ranks, seed))
    assert len(steps) == -(-size // (batch * window * ranks))
    assert {len(step) for step in steps} == {batch * window * ranks}
    counts = np.bincount([index for step in steps for index, _ in step], minlength=size)
    assert counts.min() >= 1
    assert counts.max() - counts.min() <= 1


@given(samples, small, small, small, seeds, st.integers(0, 9))
def test_steps_depend_only_on_the_global_batch(size, batch, window, ranks, seed, epoch):
    divided, whole = TrainOrder(size, batch, window, ranks, seed), TrainOrder(size, batch * window * ranks, seed=seed)
    assert steps_of(divided, epoch) == steps_of(whole, epoch)


@given(st.integers(1, 30_000), st.integers(1, 3000), st.integers(0, 40))
def test_starting_late_gives_the_rest(size, batch, start):
    order = TrainOrder(size, batch + 200)
    whole, rest = ([draw.indices.tolist() for draw in order.draws(1, first, 0)] for first in (0, start))
    assert rest == whole[start:]


@given(samples, small, small, st.none() | samples)
def test_evaluation_has_each_sample_once_in_equally_many_batches(size, batch, ranks, limit):
    order, used = EvalOrder(size, batch, ranks, limit), min(size, limit or size)
    draws = [list(order.draws(rank)) for rank in range(ranks)]
    assert {len(own) for own in draws} == {order.batches}
    assert all(len(draw.indices) for own in draws for draw in own)
    counts = np.bincount(np.concatenate([draw.indices for own in draws for draw in own]))
    assert counts[counts > 0].tolist() == [1 if used >= ranks else ranks] * used
    assert used < ranks or max(len(draw.indices) for own in draws for draw in own) <= batch + 1


@pytest.mark.parametrize("loader", [TrainLoader, EvalLoader])
def test_augmentation_does_not_depend_on_workers_or_touch_the_global_generator(loader):
    before = torch.get_rng_state()
    alone, helped = (list(loader(NoisyPoints(), None, 4, workers)) for workers in (0, 2))
    torch.testing.assert_close(alone, helped, rtol=0, atol=0)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
def test_spawned_workers(tokens):
    from litrig.datamodules import TokenFiles

    for dataset in (NoisyPoints(), TokenFiles(tokens, context=16).windows("train")):
        spawned = TrainLoader(dataset, None, 4, num_workers=1, start_method="spawn")
        torch.testing.assert_close(list(spawned), list(TrainLoader(dataset, None, 4)), rtol=0, atol=0)


def test_an_empty_dataset_is_refused():
    with pytest.raises(UserError, match="empty"):
        EvalLoader([], None)
