"""A small Music Transformer on piano MIDI files against a bigram, and the memory that checkpointing saves.

python -m benchmarks.music_piano pop909/ [--sample piece.mid]
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import torch
import yaml

from benchmarks.setting import quiet, timed_fit
from litrig import workflows
from litrig.lit_models import MusicTransformer
from tests.projects import saved_bytes

STEPS = 1000


def bigram_nll(data, vocab_size):
    """Interpolated with a unigram, at the weight that suits the validation split best. Start tokens are not scored."""
    train, val = (np.fromfile(data / f"{split}.bin", "<u2").astype(np.int64) for split in ("train", "val"))
    pairs = np.zeros((vocab_size, vocab_size))
    np.add.at(pairs, (train[:-1], train[1:]), 1)
    single = (pairs.sum(0) + 1) / (pairs.sum() + vocab_size)
    before, after = (ids[val[1:] != val[0]] for ids in (val[:-1], val[1:]))
    counts, totals = pairs[before, after], pairs.sum(1)[before]
    return min(-np.log((counts + prior * single[after]) / (totals + prior)).mean() for prior in (0.1, 1, 3, 10, 30))


def kept_activations(vocab_size, recompute):
    """In GB, for one window of `music-piano` in fp32."""
    settings = yaml.safe_load(workflows.presets("music-piano"))["model"]["init_args"]
    module = MusicTransformer(vocab_size=vocab_size, context=2048, **settings | {"activation_checkpointing": recompute})
    ids = torch.randint(vocab_size, (1, 2048))
    return saved_bytes(lambda: module.training_values({"input_ids": ids, "targets": ids}, False))[0] / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("midi", help="MIDI files of music-x-lab/POP909-Dataset on GitHub")
    parser.add_argument("--sample", type=Path, help="also write a piece here, and draw it")
    args = parser.parse_args()
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        data, losses = Path(scratch, "data"), []
        vocab_size = workflows.prepare("midi", args.midi, data)["vocab_size"]
        for seed in (1, 2, 3):
            run, length = Path(scratch, str(seed)), {"max_steps": STEPS, "limit_val_batches": 0}
            timed_fit("music-demo", run, length, data={"path": data}, seed_everything=seed)
            losses.append(workflows.validate(run)["val/loss"])
        print(f"Validation NLL {median(losses):.3f}, by seed", *(f"{loss:.3f}" for loss in losses))
        print(f"Bigram {bigram_nll(data, vocab_size):.3f}")
        if args.sample:
            workflows.generate(run, out=args.sample, plot=args.sample.with_suffix(".png"), top_p=0.95, seed=0)
    print(
        "GB kept for the backward pass: {:.2f}, and {:.2f} with checkpointing".format(
            *(kept_activations(vocab_size, r) for r in (False, True))
        )
    )


if __name__ == "__main__":
    main()
