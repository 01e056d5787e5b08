"""Trains one adapter on the same batches, with litrig or with TRL. Each returns its seconds, from loading to saving."""

import contextlib
import io
import time
from pathlib import Path

import yaml
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from transformers import AutoModelForCausalLM, logging, set_seed
from trl import SFTConfig, SFTTrainer

from benchmarks.chat_tuning.webnlg import MODEL, write
from benchmarks.setting import timed_fit
from litrig import workflows
from litrig.core.run.checkpoint import default_settings
from litrig.datamodules.loading.order import TrainOrder
from litrig.lit_models import PretrainedLM

BATCH_SIZE = 8
SETTINGS = default_settings(PretrainedLM) | yaml.safe_load(workflows.presets("lm-lora"))["model"]["init_args"]
logging.disable_progress_bar()
disable_progress_bars()


def with_litrig(chats, seed, folder):
    write(folder / "chats.jsonl", chats)
    began = time.perf_counter()
    timed_fit(
        "lm-lora",
        folder / "run",
        {"max_steps": len(chats) // BATCH_SIZE, "limit_val_batches": 0},
        model={"pretrained": MODEL},
        data={"path": folder / "chats.jsonl", "batch_size": BATCH_SIZE, "val_fraction": 0},
        seed_everything=seed,
    )
    with contextlib.redirect_stderr(io.StringIO()):
        workflows.export(folder / "run", folder / "adapter", adapter=True)
    return time.perf_counter() - began


def with_trl(chats, seed, folder, padding_free=False):
    """Its defaults of bf16 and activation checkpointing are off, since on a CPU both only cost time."""
    draws = TrainOrder(len(chats), BATCH_SIZE, seed=seed).draws(0, 0, 0)
    rows = [{"prompt": chats[index][:1], "completion": chats[index][1:]} for draw in draws for index in draw.indices]
    steps = len(chats) // BATCH_SIZE
    began = time.perf_counter()
    set_seed(seed)
    config = SFTConfig(
        str(Path(folder, "run")),
        max_steps=steps,
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy="sequential",
        padding_free=padding_free,
        max_length=None,
        learning_rate=SETTINGS["lr"],
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": SETTINGS["min_lr_ratio"]},
        warmup_steps=round(SETTINGS["warmup_ratio"] * steps),
        weight_decay=SETTINGS["weight_decay"],
        adam_beta2=SETTINGS["beta2"],
        max_grad_norm=SETTINGS["grad_clip"],
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        seed=seed,
    )
    adapter = LoraConfig(
        task_type="CAUSAL_LM", r=SETTINGS["rank"], lora_alpha=SETTINGS["alpha"], target_modules="all-linear"
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), peft_config=adapter)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    trainer.save_model(str(folder / "adapter"))
    return time.perf_counter() - began
