"""`gpt2-124m` without litrig's rig: its network in a plain loop, and transformers' GPT-2 under transformers.Trainer."""

import contextlib
import io

import torch
from torch.nn import functional as F

from litrig.lit_models import GPT


def plain(settings, batches, window, precision, clock, _):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net, steps = GPT(**settings).net.to(device), len(batches) // window
    optimizer = torch.optim.AdamW(net.parameters(), settings["lr"], fused=True)
    scaler = torch.amp.GradScaler(device, enabled=precision == "16-mixed")
    dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16

    def loss_of(inputs, targets):
        return F.cross_entropy(net(inputs).flatten(0, 1), targets.flatten())

    loss_of = torch.compile(loss_of, disable=not settings["compile"])
    for step in range(steps):
        for batch in batches[step * window :][:window]:
            with torch.autocast(device, dtype, enabled=precision != "32-true"):
                loss = loss_of(*(batch[name].to(device, non_blocking=True) for name in ("input_ids", "targets")))
            scaler.scale(loss / window).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        clock.mark(step + 1, steps)


def with_trainer(settings, batches, window, precision, clock, folder):
    import transformers

    from litrig.workflows.weights.gpt2_layout import transformers_config

    class Marks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            clock.mark(state.global_step, state.max_steps)

    arguments = transformers.TrainingArguments(
        folder / "transformers",
        max_steps=len(batches) // window,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=window,
        learning_rate=settings["lr"],
        bf16=precision == "bf16-mixed",
        fp16=precision == "16-mixed",
        torch_compile=settings["compile"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    network = transformers.GPT2LMHeadModel(transformers.GPT2Config(**transformers_config(settings, 0), use_cache=False))
    ready = [{"input_ids": b["input_ids"], "labels": b["targets"], "shift_labels": b["targets"]} for b in batches]
    with contextlib.redirect_stdout(io.StringIO()):
        transformers.Trainer(network, arguments, lambda one: dict(one[0]), ready, callbacks=[Marks()]).train()
