"""The memory that activation checkpointing saves `music-piano`.

python -m benchmarks.music_piano
"""

import torch
import yaml

from benchmarks.setting import quiet
from litrig import workflows
from litrig.datamodules.prepare.midi.scores import event_names
from litrig.lit_models import MusicTransformer
from tests.projects import saved_bytes


def kept_activations(vocab_size, recompute):
    """In GB, for one window of `music-piano` in fp32."""
    settings = yaml.safe_load(workflows.presets("music-piano"))["model"]["init_args"]
    module = MusicTransformer(vocab_size=vocab_size, context=2048, **settings | {"activation_checkpointing": recompute})
    ids = torch.randint(vocab_size, (1, 2048))
    return saved_bytes(lambda: module.training_values({"input_ids": ids, "targets": ids}, False))[0] / 1e9


def main():
    quiet()
    plain, recomputed = (kept_activations(len(event_names()), recompute) for recompute in (False, True))
    print(f"GB kept for the backward pass: {plain:.2f}, and {recomputed:.2f} with checkpointing")


if __name__ == "__main__":
    main()
