"""A Lightning project that knows nothing of litrig: a classifier of synthetic sequences."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Digits(Dataset):
    """Sequences of varying length, labelled with their largest digit. Training reverses them at random."""

    def __init__(self, size, seed, augment=False):
        random = torch.Generator().manual_seed(seed)
        self.rows = [torch.randint(1, 10, (2 + n % 7,), generator=random) for n in range(size)]
        self.augment = augment

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row.flip(0) if self.augment and torch.rand(()) < 0.5 else row, row.max()


def collate(samples):
    rows, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True), torch.stack(labels)


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        digits = Digits(640, seed=0, augment=True)
        return DataLoader(digits, self.batch_size, shuffle=True, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(Digits(128, seed=1), self.batch_size, collate_fn=collate)


class Module(lightning.LightningModule):
    def __init__(self, width: int = 32, lr: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Sequential(nn.Embedding(10, width), nn.Dropout(0.1))
        self.reader = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def loss(self, batch):
        return nn.functional.cross_entropy(self.head(self.reader(self.embedding(batch[0]))[1][0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]
