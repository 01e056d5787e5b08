"""The base class of the language models. It has next-token prediction's loss, metrics and generation."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torchmetrics import Metric

from ..core.errors import UserError, require, require_positive
from ..core.language.chat import TokenPrompt
from ..core.lightning_internals import datamodule_of
from ..core.messages import say
from ..core.protocols import MixesCorpora
from ..core.tokenizer import IGNORE, Tokenizer
from .base import Batch, TrainingValues
from .language.losses import token_losses
from .language.metrics import CorpusLosses, TokenMetrics
from .language.sampling import continue_prompt, sampler
from .language.streaming import TextStream
from .language.tokenized import TokenizedModule
from .nets.layers import Extras
from .options import TrainingOptions

#: Each tap is a pass over the activations.
_LONGEST_CONVOLUTION = 32


def token_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns the fraction of the scored targets that are the likeliest token."""
    return (logits.argmax(-1) == targets).sum() / (targets != IGNORE).sum().clamp_min(1)


class CausalLM(TokenizedModule):
    """A language model over batches of ``input_ids`` and ``targets``, both (batch, time).

    ``targets`` are the inputs shifted by one, with -100 where nothing is scored. A batch may also have ``bytes``
    (batch,), the length of the targets' text; ``index`` (batch,), the windows' numbers; and ``corpus`` (batch, 1).

    Args:
        vocab_size: Number of token ids. The command line takes it from the data.
        context: The most tokens that the model sees at once. The command line takes it from the data.
        period: Tokens in a beat, where the data fixes that. Windows begin on a beat, in generation too.
    """

    raw_data = "text"
    inference_verb = "generate"
    usage_example = 'litrig generate FOLDER --prompt "Once"'
    #: The model's own options of the generate verb, which go to :meth:`configure_generation`.
    generation_settings: tuple[str, ...] = ()

    def __init__(
        self,
        vocab_size: int | None = None,
        context: int | None = None,
        period: int | None = None,
        **kwargs: Unpack[TrainingOptions],
    ) -> None:
        super().__init__(**kwargs)
        if vocab_size is None or context is None:
            raise UserError(f"{type(self).__name__} needs vocab_size and context: pass **datamodule.model_settings.")
        require_positive("model.", vocab_size=vocab_size, context=context, period=period)
        self.vocab_size = vocab_size
        self._unpadded_vocab_size = vocab_size
        self.context = context
        self.period = period or 1
        self.split_metrics = TokenMetrics()
        self.corpus_losses: CorpusLosses | None = None
        self._loss_function: Callable[[Tensor, Tensor, str], Tensor] = token_losses

    def block_extras(self, convolution: int, value_embeddings_every: int, gate: bool) -> Extras:
        """Checks the options that GPT and TRNTR share, and returns them as their networks take them."""
        require(
            0 <= convolution <= _LONGEST_CONVOLUTION, f"--model.convolution must be from 0 to {_LONGEST_CONVOLUTION}."
        )
        require(value_embeddings_every >= 0, "--model.value_embeddings_every must not be negative.")
        return Extras(convolution, value_embeddings_every, gate, self.vocab_size)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Returns the next-token logits (batch, time, vocab_size) for ids (batch, time)."""
        return self.net(input_ids)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        for name, needed in self._data_settings().items():
            own = self.hparams.get(name) or needed
            require(own >= needed, f"The data needs a {name} of {needed}, and the model's is {own}. Make them agree.")
        data = datamodule_of(self.trainer)
        self.corpus_losses = CorpusLosses(data.corpora) if isinstance(data, MixesCorpora) and data.corpora else None

    def count_targets(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": (batch["targets"] != IGNORE).sum()}

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        logits = self.net(batch["input_ids"])
        targets = batch["targets"]
        weight = self.loss_weights(batch)["loss"]
        values = {"loss": self._loss_function(logits, targets, "mean") * weight}
        if logged:
            values["accuracy"] = token_accuracy(logits, targets) * weight
        return values

    def compile_training(self) -> None:
        super().compile_training()
        # Compiled, the loss never holds an fp32 copy of the logits, the largest tensor of a step.
        self._loss_function = torch.compile(token_losses)

    def _losses_and_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns each token's loss (batch, time), and the logits (batch, time, vocab_size)."""
        logits = self.net(batch["input_ids"])
        return token_losses(logits, batch["targets"]).view_as(batch["targets"]), logits

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        losses, logits = self._losses_and_logits(batch)
        self.split_metrics.update(losses, logits, batch["targets"], batch.get("bytes"))
        if self.corpus_losses is not None and "corpus" in batch:
            self.corpus_losses.update(losses, batch["targets"] != IGNORE, batch["corpus"])

    def evaluation_metrics(self) -> list[Metric]:
        return [self.split_metrics] if self.corpus_losses is None else [self.split_metrics, self.corpus_losses]

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        """Returns each window's ``index``, number of scored ``tokens`` and mean ``loss``, each (batch,)."""
        losses, _ = self._losses_and_logits(batch)
        tokens = (batch["targets"] != IGNORE).sum(-1)
        index = {"index": batch["index"]} if "index" in batch else {}
        return {**index, "tokens": tokens, "loss": losses.sum(-1) / tokens}

    def configure_generation(self, **settings: Any) -> None:
        """Applies those of the ``generation_settings`` that the user gave. A model that has any overrides this."""

    def generate_ids(
        self,
        prompt: Sequence[int],
        max_new_tokens: int = 500,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        use_cache: bool = True,
        may_follow: Tensor | None = None,
        end: int | Collection[int] | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> list[int]:
        """Returns the ids that follow a prompt of ids.

        Args:
            prompt: One or more ids.
            max_new_tokens: The most ids to return.
            temperature: Divides the logits. 0 takes the likeliest token.
            top_k: Draw among this many of the likeliest tokens.
            top_p: Draw among the likeliest tokens whose probabilities add up to this.
            seed: The same seed gives the same ids.
            use_cache: Keep attention's keys and values, which is faster and gives the same ids.
            may_follow: Booleans (vocab_size, vocab_size) that say at [a, b] whether b may come after a.
            end: Stop at this id, or at any of these, and leave it out.
            on_token: Is given each id as soon as it is drawn.
        """
        require(max_new_tokens >= 0, f"--max_new_tokens must not be negative, not {max_new_tokens}.")
        require(
            len(prompt) and all(0 <= token < self.vocab_size for token in prompt),
            f"The prompt must be one or more ids from 0 to {self.vocab_size - 1}.",
        )
        # A vocabulary padded for speed has ids that stand for nothing.
        real_vocab_size = self.tokenizer.vocab_size if self.tokenizer else self._unpadded_vocab_size
        draw = sampler(temperature, top_k, top_p, seed)
        ends = end if isinstance(end, Collection) else [end]
        ids: list[int] = []

        def choose(logits: Tensor) -> int | None:
            logits = logits[:real_vocab_size].float().cpu()
            if may_follow is not None:
                logits = logits.masked_fill(~may_follow[(ids or prompt)[-1]], -torch.inf)
            token = draw(logits)
            if token in ends:
                return None
            ids.append(token)
            if on_token:
                on_token(token)
            return token if len(ids) < max_new_tokens else None

        if max_new_tokens:
            with self.generating():
                self._continue(prompt, choose, use_cache)
        return ids

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        """Turns off dropout, gradients and compilation, and afterwards gives each layer its mode back."""
        modes = {layer: layer.training for layer in self.net.modules()}
        self.net.eval()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for layer, was_training in modes.items():
                layer.training = was_training

    def _continue(self, prompt: Sequence[int], choose: Callable[[Tensor], int | None], use_cache: bool) -> None:
        continue_prompt(self.net, prompt, choose, self.context, use_cache, self.period)

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int = 500,
        on_text: Callable[[str], None] | None = None,
        markers: bool | None = None,
        **sampling: Any,
    ) -> str:
        """Returns the prompt and its continuation, which may run past the context.

        Args:
            prompt: Text to continue. With none, the model starts a document or a line.
            max_new_tokens: How many tokens to add.
            on_text: Is given the prompt, and then each piece of text as soon as it is written.
            markers: Read a control token's name in the prompt as that token; by default if the training data was.
            **sampling: ``temperature`` (0 takes the likeliest token), ``top_k``, ``top_p``, ``seed``, ``use_cache``.
        """
        tokenizer = self._text_tokenizer()
        ids = tokenizer.encode(prompt, markers).tolist()
        if not (tokenizer.markers if markers is None else markers) and (marker := tokenizer.marker_in(prompt)):
            say(f"The prompt has {marker}, which is read as text. If it means the control token, give --markers.")
        stream = TextStream(tokenizer, ids, on_text, shows_prompt=True)
        sampling |= {"on_token": stream.add} if on_text else {}
        return stream.finish(self._continue_text(ids, max_new_tokens, **sampling))

    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(
                "This model was trained on token files that came with no tokenizer. "
                "Name the one that made them with --tokenizer. In Python, generate_ids needs none."
            )
        return self.tokenizer

    def _continue_text(self, ids: list[int], max_new_tokens: int, **sampling: Any) -> list[int]:
        """Returns the ids that follow those of a text, which may be none."""
        tokenizer = self._text_tokenizer()
        start_token = tokenizer.vocabulary.get("\n", 0) if tokenizer.separator is None else tokenizer.separator
        return self.generate_ids(ids or [start_token], max_new_tokens, **sampling)

    def sample_text(self, prompt: str | TokenPrompt, on_text: Callable[[str], None], **sampling: Any) -> str:
        """Returns what the model writes after a prompt, for :class:`~litrig.callbacks.Samples`."""
        tokenizer = self._text_tokenizer()
        ids = tokenizer.encode(prompt).tolist() if isinstance(prompt, str) else prompt.ids
        stream = TextStream(tokenizer, ids, on_text)
        return stream.finish(self._continue_text(ids, on_token=stream.add, **sampling))
