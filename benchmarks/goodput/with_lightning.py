"""The job as a Lightning project. As a script it uses a stock Trainer; `litrig fit` takes its classes."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from benchmarks.goodput import job


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = job.Net()

    def training_step(self, batch, batch_idx):
        return self.net(**batch)

    def on_train_batch_end(self, *_):
        job.note_step(self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(job.dataset(), job.BATCH_SIZE, shuffle=True)


if __name__ == "__main__":
    lightning.seed_everything(0)
    saver = ModelCheckpoint("run", every_n_train_steps=job.SAVE_EVERY, save_last=True, save_on_exception=True)
    trainer = lightning.Trainer(max_steps=job.STEPS, accelerator="cpu", callbacks=[saver])
    trainer.fit(Module(), Data(), ckpt_path="last")
