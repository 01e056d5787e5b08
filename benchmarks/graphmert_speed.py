"""A GraphMERT step on live slots, against two dense passes over 1,024 slots with logits for all of them.

python -m benchmarks.graphmert_speed        (downloads roberta-base's tokenizer)
"""

import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import torch

from benchmarks.setting import quiet
from litrig import workflows
from litrig.datamodules import ChainGraphs
from litrig.datamodules.prepare.demo import demo_code_files
from litrig.lit_models import GraphMERT
from tests.dense_graphmert import dense_mlm_loss, dense_relation_loss, dense_states, densified

#: Each size's shape, graphs in a batch, and rounds after the first, which is not counted.
SIZES = {
    "4 x 256": ({"layers": 4, "heads": 4, "width": 256}, 4, 5),
    "12 x 768": ({"layers": 12, "heads": 12, "width": 768}, 2, 2),
}


def live_loss(module, batch):
    return module.training_values(batch, False)["loss"]


def dense_loss(module, batch):
    net, dense = module.net, densified(batch)
    mlm = dense_mlm_loss(net, dense_states(net.encoder, dense), dense)
    return 0.6 * mlm + 0.4 * dense_relation_loss(net, dense_states(net.encoder, dense), dense)


def step_seconds(module, optimizer, loss_of, batch):
    began = time.perf_counter()
    loss_of(module, batch).nan_to_num().backward()
    torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - began


def main():
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        workflows.prepare("graphs", demo_code_files(Path()), Path(scratch, "data"), tokenizer="FacebookAI/roberta-base")
        print("| size | graphs | live slots | dense, s | live, s | ratio |\n|---|---|---|---|---|---|")
        for name, (shape, graphs, rounds) in SIZES.items():
            data = ChainGraphs(Path(scratch, "data"), graphs, mnm="relation")
            module = GraphMERT(**data.model_settings, **shape, dropout=0.0, hgat_dropout=0.0)
            optimizer = torch.optim.AdamW(module.parameters(), 1e-5, fused=True)
            batches = list(islice(data.train_dataloader(), rounds + 1))
            times = [[step_seconds(module, optimizer, way, b) for way in (dense_loss, live_loss)] for b in batches][1:]
            dense, live = map(median, zip(*times, strict=True))
            share = sum(len(batch["tokens"]) for batch in batches) / (1024 * graphs * len(batches))
            print(f"| {name} | {graphs} | {share:.0%} | {dense:.2f} | {live:.2f} | {dense / live:.1f}x |")


if __name__ == "__main__":
    main()
