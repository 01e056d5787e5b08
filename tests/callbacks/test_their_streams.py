"""Streams that have a state of their own, from the libraries that people use."""

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.stock import ROWS, Net, Noisy, Project, noise

pytestmark = pytest.mark.slow
REPLAYED = "up to where the run stopped"
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def resumes(make_loader, capsys, module=Net, every=2, **options):
    """Returns what was printed."""
    kind = type("Net", (module,), {"train_dataloader": lambda self: make_loader()})
    project = Project(kind, lambda: {"limit_val_batches": 0, **options})
    project.assert_resumes(every, in_validation=False)
    printed = capsys.readouterr().err
    assert "WARNING" not in printed
    project.assert_trains_as_stock(has_draws=True)
    return printed


class Positioned(IterableDataset):
    def __init__(self, augments=True, first_share=13):
        self.position = 0
        self.first_share = first_share
        self.augments = augments

    def __iter__(self):
        worker = get_worker_info()
        share = (ROWS[: self.first_share], ROWS[self.first_share :])[worker.id] if worker else ROWS
        while self.position < len(share):
            self.position += 1
            yield share[self.position - 1] + (noise() if self.augments else 0)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_datasets_own_state_is_restored_with_no_batch_lost_to_prefetch(workers, capsys):
    assert REPLAYED not in resumes(lambda: DataLoader(Positioned(), 2, **workers), capsys, every=3, max_epochs=2)


@pytest.mark.parametrize("workers", WORKERS)
def test_torchdata_over_a_stream(workers, capsys):
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    # Equal shares: torchdata would start a worker's dataset again that has ended and rewound itself.
    assert REPLAYED not in resumes(lambda: loader(Positioned(not workers, 9), 1, **workers), capsys, every=7)


def test_torchdata_falls_back_to_a_replay_where_a_short_batch_has_rewound_a_workers_dataset(capsys):
    """Restored by torchdata alone, that worker's share would come twice."""
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    printed = resumes(lambda: loader(Positioned(augments=False), 4, num_workers=2), capsys, every=4)
    assert "does not lead to the same batches" in printed


def test_torchdata_falls_back_to_a_replay_where_its_state_lacks_the_workers_draws(capsys):
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert "does not lead to the same batches" in resumes(
        lambda: loader(Positioned(), 4, num_workers=2), capsys, every=3
    )


@pytest.mark.parametrize("workers", WORKERS[:2])
def test_torchdata_over_a_map_style_dataset(workers, capsys):
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert REPLAYED not in resumes(lambda: loader(Noisy(), 4, shuffle=True, **workers), capsys)


def hugging_face_stream():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"row": ROWS.tolist()}).to_iterable_dataset(num_shards=4).with_format("torch")


class SetsEpoch(Net):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


@pytest.mark.parametrize("module", [Net, SetsEpoch])
@pytest.mark.parametrize("workers", WORKERS)
def test_hugging_face_datasets(workers, module, capsys):
    assert REPLAYED not in resumes(lambda: DataLoader(hugging_face_stream(), 4, **workers), capsys, module, every=4)


@pytest.mark.parametrize("workers", WORKERS[:2])
def test_hugging_face_datasets_with_a_shuffle_buffer(workers, capsys):
    resumes(lambda: DataLoader(hugging_face_stream().shuffle(0, buffer_size=5), 4, **workers), capsys, SetsEpoch)


def test_hugging_face_datasets_inside_torchdata(capsys):
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    assert REPLAYED not in resumes(lambda: loader(hugging_face_stream(), 4), capsys)


@pytest.mark.parametrize("limit", [1.0, 3])
@pytest.mark.parametrize("workers", WORKERS)
def test_litdata(workers, limit, capsys):
    litdata = pytest.importorskip("litdata")
    cache = litdata.streaming.Cache("chunks", chunk_size=3)
    for number, row in enumerate(ROWS):
        cache[number] = row
    cache.done()
    cache.merge()

    def make():
        return litdata.StreamingDataLoader(litdata.StreamingDataset("chunks", shuffle=True), batch_size=2, **workers)

    printed = resumes(make, capsys, every=4, limit_train_batches=limit)
    assert workers or REPLAYED not in printed
