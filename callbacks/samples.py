"""Shows what a language model writes while it trains."""

import json
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..core import stop
from ..core.errors import require, require_positive
from ..core.language.chat import TokenPrompt
from ..core.lightning_internals import callbacks_of, datamodule_of, find_callback
from ..core.messages import printable, say
from ..core.parallel.ranks import on_any_rank
from ..core.protocols import OffersPrompts, WritesSamples
from ..core.steps import is_fitting, steps_done
from .telemetry import Telemetry
from .watch.fit_tracker import FitTracker
from .watch.loggers import RunWandb

#: The log shows so much of a prompt's end.
_PROMPT_CHARACTERS = 200


class _AskedToStop(Exception):
    pass


class Samples(Callback):
    """Generates from the same prompts at each validation, for the log, the report and W&B. It changes no weight.

    Args:
        prompts: Texts to continue. A model that is trained on chats answers them as a user's messages.
        held_out: Without prompts, take so many from the validation split, where the data has examples.
        max_new_tokens: The longest sample.
        temperature: Divides the logits. 0 takes the likeliest token; any other has the same seed each time.
    """

    def __init__(
        self,
        prompts: list[str] | str | None = None,
        held_out: int = 0,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
    ) -> None:
        require_positive("samples.", max_new_tokens=max_new_tokens)
        require(
            held_out >= 0 and temperature >= 0, "--samples.held_out and --samples.temperature must not be negative."
        )
        self.prompts = [prompts] if isinstance(prompts, str) else list(prompts or ())
        self.held_out = held_out
        self.sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": 0}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require(
            isinstance(pl_module, WritesSamples),
            f"--samples is for a language model, and a {type(pl_module).__name__} has no sample_text. Leave it out.",
        )

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Tries the prompts at once, since one that is refused would end the run at its first validation."""
        for prompt in self.prompts:
            pl_module.sample_text(prompt, lambda _: None, **self.sampling | {"max_new_tokens": 1})

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking or not is_fitting(trainer):
            return
        data = datamodule_of(trainer)
        offered = data.held_out_prompts(self.held_out) if isinstance(data, OffersPrompts) and not self.prompts else []
        prompts: list[str | TokenPrompt] = [*self.prompts, *offered]
        try:
            # On every rank, since a sharded model needs them all.
            texts = [pl_module.sample_text(one, lambda _: _go_on(trainer), **self.sampling) for one in prompts]
        except _AskedToStop:
            return
        if texts and trainer.is_global_zero:
            shown = [prompt if isinstance(prompt, str) else prompt.text for prompt in prompts]
            _publish(trainer, list(zip(shown, texts, strict=True)))


def _go_on(trainer: Trainer) -> None:
    """A sample is not worth a late save, and a slow one is no hang."""
    if on_any_rank(trainer, bool(stop.received)):
        raise _AskedToStop
    for callback in callbacks_of(trainer):
        if isinstance(callback, FitTracker):
            callback.progressed("validating")


def _publish(trainer: Trainer, samples: list[tuple[str, str]]) -> None:
    step = steps_done(trainer)
    for prompt, text in samples:
        end = prompt if len(prompt) <= _PROMPT_CHARACTERS else f"...{prompt[-_PROMPT_CHARACTERS:]}"
        quoted = [printable(json.dumps(part, ensure_ascii=False)) for part in (end, text)]
        say(f"Sample at step {step}: {quoted[0]}\n  -> {quoted[1]}")
    if telemetry := find_callback(trainer, Telemetry):
        telemetry.note(trainer, "samples", [{"prompt": prompt, "text": text} for prompt, text in samples])
    for logger in trainer.loggers:
        if isinstance(logger, RunWandb):
            logger.log_samples(samples, step)
