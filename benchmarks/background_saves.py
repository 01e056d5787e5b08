"""How long a save holds training up, in the background against in the foreground. Uses a GPU if there is one.

python -m benchmarks.background_saves [--gigabytes 1.07] [--folder ON_THE_DISK_TO_MEASURE]
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from statistics import median

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.setting import quiet
from litrig import workflows
from litrig.callbacks import Checkpointing
from litrig.core.lightning_internals import find_callback

WIDTH = 2048
#: A weight and AdamW's two moments, in fp32.
BYTES_A_LAYER = 3 * 4 * WIDTH**2
WARM_UP = 3


class Layers(lightning.LightningModule):
    def __init__(self, count):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)))

    def training_step(self, batch, batch_idx):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


class SaveInTurns(lightning.Callback):
    """Times quiet steps, then a save and as many steps again, by turns in the background and in the foreground.

    The time lost is the difference, so it includes whatever the writing thread takes from the steps beside it.
    """

    def __init__(self, steps):
        self.steps = steps
        self.ends = []

    def on_train_batch_end(self, trainer, *_):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        saver = find_callback(trainer, Checkpointing)
        stretch, place = divmod(trainer.global_step - WARM_UP, self.steps)
        saver.every_minutes = None
        if stretch >= 0 and place == 0:
            saver.wait()
            self.ends.append(time.perf_counter())
            if stretch % 2:
                saver.every_minutes = 1e-9
                saver.in_background = stretch % 4 == 1

    def seconds_lost(self):
        """Returns the background saves' and the foreground saves'."""
        stretches = torch.tensor(self.ends, dtype=torch.float64).diff()
        lost = (stretches[1::2] - stretches[::2].median()).tolist()
        return lost[::2], lost[1::2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.07)
    parser.add_argument("--folder", default=None)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="after each save; they should outlast its writing")
    args = parser.parse_args()
    torch.set_num_threads(1)
    quiet()
    lightning.seed_everything(0, verbose=False)
    clock = SaveInTurns(args.steps)
    steps = WARM_UP + 4 * args.rounds * args.steps
    module = Layers(round(args.gigabytes * 1e9 / BYTES_A_LAYER))
    with tempfile.TemporaryDirectory(dir=args.folder) as run, contextlib.redirect_stderr(io.StringIO()):
        trainer = workflows.trainer(run, max_steps=steps, devices=1, callbacks=[clock], enable_progress_bar=False)
        trainer.fit(module, DataLoader(torch.randn(64, WIDTH), 4))
        size = Path(run, "checkpoints/last.ckpt").stat().st_size
    behind, front = clock.seconds_lost()
    print(f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, checkpoint {size / 1e9:.2f} GB")
    print("| save | seconds lost, median | each |\n|---|---|---|")
    for name, lost in (("foreground", front), ("background", behind)):
        print(f"| {name} | {median(lost):.2f} | {', '.join(f'{seconds:.2f}' for seconds in lost)} |")
    print(f"Background over foreground: {median(behind) / median(front):.2f}")


if __name__ == "__main__":
    main()
