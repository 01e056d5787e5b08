"""Training time to a whole-split validation loss of 1.90 on tiny Shakespeare, as the median of three seeds.

python -m benchmarks.time_to_loss shakespeare.txt
"""

import time
from statistics import median

import torch

from benchmarks import count_model, plain_loop
from benchmarks.setting import shakespeare, timed_fit

WITHOUT_NGRAMS = {
    "model": {"ngram_order": 1, "layers": 2, "heads": 2, "width": 64, "inner": 128, "lr": 0.02},
    "data": {"batch_size": 32},
    "trainer": {"max_steps": 270},
}


def main():
    with shakespeare(__doc__) as (scratch, data):
        train, val = (plain_loop.read_split(data, split) for split in ("train", "val"))

        def plain(recipe, seed):
            torch.manual_seed(seed)
            network = plain_loop.build_network(recipe, int(train.max()) + 1)
            seconds = plain_loop.train(network, recipe, plain_loop.random_batches(train, recipe))
            return seconds, plain_loop.whole_split_loss(lambda ids: network.eval()(ids).logits, val)

        def ours(changes, seed):
            options = {**changes, "data": {"path": data, **changes.get("data", {})}, "seed_everything": seed}
            module, seconds = timed_fit("gpt-shakespeare", scratch / f"run-{len(changes)}-{seed}", **options)
            return seconds, plain_loop.whole_split_loss(module.eval(), val)

        def counted(order, _seed):
            began = time.perf_counter()
            loss = count_model.loss(train.numpy(), val.numpy(), order, int(train.max()) + 1)
            return time.perf_counter() - began, loss

        rows = {
            "nanoGPT's published recipe": (plain, plain_loop.PUBLISHED),
            "that recipe, retuned": (plain, plain_loop.RETUNED),
            "`gpt-shakespeare`": (ours, {}),
            "without its n-gram table": (ours, WITHOUT_NGRAMS),
            "Kneser-Ney 4-gram": (counted, 4),
            "Kneser-Ney 7-gram": (counted, 7),
        }
        runs = [{name: run(settings, seed) for name, (run, settings) in rows.items()} for seed in (1, 2, 3)]
    seconds, losses = ({name: median(run[name][part] for run in runs) for name in rows} for part in (0, 1))
    print("| | validation loss | seconds |\n|---|---|---|")
    for name in rows:
        print(f"| {name} | {losses[name]:.3f} | {seconds[name]:.1f} |")


if __name__ == "__main__":
    main()
