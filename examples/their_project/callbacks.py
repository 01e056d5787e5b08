"""The project's own callbacks. The name does not clash with litrig.callbacks."""

import lightning


class Announce(lightning.Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        print(f"Epoch {trainer.current_epoch} begins.", flush=True)
