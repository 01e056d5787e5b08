"""The held-out loss and the time of `lm-lora` and of TRL's SFTTrainer, on the same batches and settings.

python -m benchmarks.chat_tuning WEBNLG        (downloads HuggingFaceTB/SmolLM2-135M-Instruct)
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
from peft import PeftModel
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.chat_tuning.trainers import BATCH_SIZE, with_litrig, with_trl
from benchmarks.chat_tuning.webnlg import MODEL, drawn
from benchmarks.setting import quiet
from litrig import workflows
from litrig.lit_models import PretrainedLM

TRAINERS = {"litrig": with_litrig, "TRL": with_trl, "TRL, padding_free": partial(with_trl, padding_free=True)}


@torch.no_grad()
def held_out_loss(chats, adapter=None):
    """Over the answers and their end tokens, a chat at a time, with transformers and peft alone."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    losses = []
    for question, answer in chats:
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        targets = [*tokenizer(answer["content"])["input_ids"], tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + targets[:-1]]), logits_to_keep=len(targets)).logits[0]
        losses.append(F.cross_entropy(logits, torch.tensor(targets), reduction="none"))
    return torch.cat(losses).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("webnlg", type=Path, help="Text2KGBench's DBpedia-WebNLG, as train/*.jsonl and test/*.jsonl")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--held_out", type=int, default=80)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    quiet()
    held_out = drawn(options.webnlg / "test", options.held_out, 0)
    print(f"Before: {held_out_loss(held_out):.4f}", flush=True)
    results = {name: [] for name in TRAINERS}
    with tempfile.TemporaryDirectory() as scratch:
        # Whichever came first would otherwise pay for late imports and for the first touch of its memory.
        for name in ("litrig", "TRL"):
            TRAINERS[name](drawn(options.webnlg / "train", BATCH_SIZE, 0), 0, Path(scratch, f"{name}-warm-up"))
        for seed in range(1, options.seeds + 1):
            chats = drawn(options.webnlg / "train", options.steps * BATCH_SIZE, seed)
            for name, train in TRAINERS.items():
                folder = Path(scratch, f"{name}-{seed}")
                seconds = train(chats, seed, folder)
                results[name].append((held_out_loss(held_out, folder / "adapter"), seconds))
                print(f"{name}, seed {seed}: loss {results[name][-1][0]:.4f} in {seconds:.0f} s", flush=True)
        models = {"before": PretrainedLM(MODEL), "after": workflows.load(Path(scratch, "litrig-1", "run"))}
        for question, answer in held_out[:4]:
            print(f"\n{question['content']}\n  WebNLG: {answer['content']}")
            for name, model in models.items():
                print(f"  {name}: {model.chat([question], 60, temperature=0)!r}")
    print("\n| | held-out loss | seconds | litrig's time over it |\n|---|---|---|---|")
    for name, runs in results.items():
        losses, seconds = zip(*runs, strict=True)
        ratio = median(ours / theirs for (_, ours), theirs in zip(results["litrig"], seconds, strict=True))
        print(f"| {name} | {median(losses):.4f} | {median(seconds):.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
