"""TRNTR, a recursive language model."""

from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from ..core.errors import require, require_positive
from .base import Batch, TrainingValues, check_heads
from .causal_lm import CausalLM, token_accuracy
from .language.losses import head_loss
from .nets.trntr import Depth, TRNTRNet
from .options import LanguageModelOptions


class TRNTR(CausalLM):
    """Applies one small network f again and again to an answer y and a latent z, given the embedded input x.

    Args:
        layers: Blocks in f.
        heads: Attention heads in a block.
        width: Size of x, y and z.
        inner: Hidden size of the SwiGLU layers; 8/3 x width by default.
        cycles: H, the cycles of a supervision step. Only the last carries gradients.
        latent_steps: L. A cycle is L updates z = f(z + y + x), and then y = f(y + z).
        supervision_steps: How often the cycles are repeated from the detached y and z, with a loss each time.
        recursion: When false, the model is f(x), and the three settings above are not used.
        dropout: Dropout on each sublayer's output.
        form: paper, or modern, which normalizes queries and keys and starts the projections, the head, y and z at zero.
        convolution: Above 0, attention and the SwiGLU layers see their input through a causal depthwise convolution
            of this length.
        value_embeddings_every: Above 0, every so many blocks add an embedding of the token, each from a table of its
            own, to attention's values.
        attention_gate: Scale each head's output by a learned function of the token's state.
        fused_loss: In training, compute the head and the loss a slice of tokens at a time. It saves the logits'
            memory, and on a CPU time.
    """

    architecture_settings = ("heads", "recursion", "form")
    free_settings = (*CausalLM.free_settings, "fused_loss")
    generation_settings = ("cycles", "latent_steps", "supervision_steps")
    net: TRNTRNet

    def __init__(
        self,
        layers: int = 2,
        heads: int = 6,
        width: int = 384,
        inner: int | None = None,
        cycles: int = 2,
        latent_steps: int = 2,
        supervision_steps: int = 2,
        recursion: bool = True,
        dropout: float = 0.0,
        form: Literal["paper", "modern"] = "paper",
        convolution: int = 0,
        value_embeddings_every: int = 0,
        attention_gate: bool = False,
        fused_loss: bool = False,
        **kwargs: Unpack[LanguageModelOptions],
    ) -> None:
        super().__init__(**kwargs)
        require_positive("model.", layers=layers, inner=inner)
        require_positive("model.", cycles=cycles, latent_steps=latent_steps, supervision_steps=supervision_steps)
        check_heads(width, heads, rotary=True)
        require(form in ("paper", "modern"), "--model.form must be paper or modern.")
        self._fuses_loss = fused_loss
        self.net = TRNTRNet(
            self.vocab_size,
            self.context,
            layers,
            heads,
            width,
            inner or 8 * width // 3,
            Depth(cycles, latent_steps, supervision_steps) if recursion else None,
            dropout,
            recompute=self.hparams["activation_checkpointing"],
            modern=form == "modern",
            extras=self.block_extras(convolution, value_embeddings_every, attention_gate),
        )

    def set_depth(
        self, cycles: int | None = None, latent_steps: int | None = None, supervision_steps: int | None = None
    ) -> None:
        """Changes the depth of the recursion, to trade time for loss. A setting that is not given stays as it is."""
        require(self.net.depth, "This model was trained with no recursion, so it has no depth to change.")
        given = {"cycles": cycles, "latent_steps": latent_steps, "supervision_steps": supervision_steps}
        require_positive("", **given)
        self.hparams.update({name: value for name, value in given.items() if value is not None})
        self.net.depth = Depth(self.hparams["cycles"], self.hparams["latent_steps"], self.hparams["supervision_steps"])

    def configure_generation(self, **settings: Any) -> None:
        self.set_depth(**settings)

    def output_heads(self) -> list[nn.Module]:
        return [self.net.head]

    def blocks_to_shard(self) -> list[nn.Module]:
        """A block runs many times in a pass, and would be gathered as often."""
        return [] if self.net.depth else super().blocks_to_shard()

    def _losses_by_step(self, batch: Batch, logged: bool) -> tuple[list[Tensor], Tensor | None]:
        """Returns each supervision step's mean loss and, on a ``logged`` step, the last one's accuracy."""
        targets = batch["targets"]
        if self._fuses_loss:
            answers = self.net(batch["input_ids"], every_step=True, before_head=True).unbind()
            scores = [head_loss(answer, self.net.head.weight, targets, with_accuracy=logged) for answer in answers]
            return [loss for loss, _ in scores], scores[-1][1] if logged else None
        logits_by_step = self.net(batch["input_ids"], every_step=True).unbind()
        losses = [self._loss_function(logits, targets, "mean") for logits in logits_by_step]
        return losses, token_accuracy(logits_by_step[-1], targets) if logged else None

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        losses, accuracy = self._losses_by_step(batch, logged)
        weight = self.loss_weights(batch)["loss"]
        weighed = torch.stack(losses) * weight
        values = {"loss": weighed.mean()}
        if accuracy is not None:
            values["accuracy"] = accuracy * weight
            values |= {f"supervision_loss/{number}": loss for number, loss in enumerate(weighed, start=1)}
        return values
