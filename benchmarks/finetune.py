"""distilgpt2's loss on held-out Shakespeare, before and after `gpt-finetune`.

python -m benchmarks.finetune shakespeare.txt        (downloads distilbert/distilgpt2)
"""

import argparse
import tempfile
from pathlib import Path

import lightning

from benchmarks.setting import quiet, timed_fit
from litrig import workflows
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from litrig.workflows.weights.foreign_weights import open_source

SOURCE = "distilbert/distilgpt2"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="tiny Shakespeare: data/tinyshakespeare/input.txt of karpathy/char-rnn on GitHub")
    text = parser.parse_args().text
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        data, run, source = Path(scratch, "data"), Path(scratch, "run"), open_source(SOURCE).checkpoint
        workflows.prepare("text", text, data, tokenizer=SOURCE, val_fraction=0.05)
        untuned = GPT(**source["hyper_parameters"])
        untuned.load_state_dict(source["state_dict"])
        trainer = lightning.Trainer(logger=False, enable_progress_bar=False)
        print(f"Before: {trainer.validate(untuned, TokenFiles(data, 256, 4), verbose=False)[0]['val/loss']:.3f}")
        _, seconds = timed_fit("gpt-finetune", run, {"limit_val_batches": 0}, init_from=SOURCE, data={"path": data})
        print(f"After {seconds / 60:.0f} minutes: {workflows.validate(run)['val/loss']:.3f}")
        print(workflows.generate(run, "ROMEO:\n", max_new_tokens=60, temperature=0.8, seed=0))


if __name__ == "__main__":
    main()
