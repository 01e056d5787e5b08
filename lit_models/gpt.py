"""GPT, a decoder-only transformer in GPT-2's form or a modern one."""

import json
import math
from collections.abc import Mapping
from typing import Any, Literal, Unpack

from torch import Tensor, nn

from ..core.errors import require, require_positive
from ..core.protocols.trained import TransformersModel
from ..core.tokenizer import Tokenizer
from .base import Batch, TrainingValues, check_heads
from .causal_lm import CausalLM
from .language import gpt2_layout, modern_layout
from .language.losses import head_loss
from .nets.gpt import GPTNet
from .options import LanguageModelOptions

#: The parts that no architecture of transformers has, each with the value that leaves it out.
_WITHOUT_EXTRAS = {"ngram_order": 1, "convolution": 0, "value_embeddings_every": 0, "attention_gate": False}


class GPT(CausalLM):
    """A decoder-only transformer language model.

    Args:
        form: gpt2 has learned positions, LayerNorm, GELU and a tied head. modern has rotary positions, RMSNorm,
            QK-norm, squared ReLU, zero-initialised projections and an untied head.
        layers: Number of blocks.
        heads: Attention heads in a block.
        width: Size of the residual stream.
        inner: Hidden size of the feed-forward layers; 4 x width by default.
        bias: Give linear layers and LayerNorms biases; by default only in the gpt2 form.
        gelu: The gpt2 form's activation: GPT-2's tanh approximation, or exact as in nanoGPT.
        dropout: Dropout on embeddings, attention weights and block outputs.
        ngram_order: Above 1, each position also gets embeddings of its last 2 to ngram_order tokens.
        ngram_buckets: Rows of the table that those n-grams are hashed into.
        convolution: Above 0, attention and the feed-forward layers see their input through a causal depthwise
            convolution of this length.
        value_embeddings_every: Above 0, every so many blocks add an embedding of the token, each from a table of its
            own, to attention's values.
        attention_gate: Scale each head's output by a learned function of the token's state.
        fused_loss: In training, compute the head and the loss a slice of tokens at a time. It saves the logits'
            memory, and on a CPU time.
        vocab_multiple: Round the vocabulary up to a multiple of this, such as 64 for a GPU's matrix units.
    """

    architecture_settings = ("heads", "gelu", "ngram_order")
    free_settings = (*CausalLM.free_settings, "fused_loss")
    net: GPTNet

    def __init__(
        self,
        form: Literal["gpt2", "modern"] = "gpt2",
        layers: int = 12,
        heads: int = 12,
        width: int = 768,
        inner: int | None = None,
        bias: bool | None = None,
        gelu: Literal["tanh", "exact"] = "tanh",
        dropout: float = 0.0,
        ngram_order: int = 1,
        ngram_buckets: int = 8192,
        convolution: int = 0,
        value_embeddings_every: int = 0,
        attention_gate: bool = False,
        fused_loss: bool = False,
        vocab_multiple: int = 1,
        **kwargs: Unpack[LanguageModelOptions],
    ) -> None:
        super().__init__(**kwargs)
        modern = form == "modern"
        require(form in ("gpt2", "modern"), "--model.form must be gpt2 or modern.")
        require(gelu in ("tanh", "exact"), "--model.gelu must be tanh or exact.")
        require_positive("model.", layers=layers, inner=inner)
        require_positive("model.", ngram_order=ngram_order, ngram_buckets=ngram_buckets)
        require_positive("model.", vocab_multiple=vocab_multiple)
        check_heads(width, heads, rotary=modern)
        self.vocab_size = math.ceil(self.vocab_size / vocab_multiple) * vocab_multiple
        self._fuses_loss = fused_loss
        self.net = GPTNet(
            self.vocab_size,
            self.context,
            layers,
            heads,
            width,
            inner or 4 * width,
            modern,
            bias=not modern if bias is None else bias,
            gelu=gelu,
            dropout=dropout,
            ngram_order=ngram_order,
            ngram_buckets=ngram_buckets,
            recompute=self.hparams["activation_checkpointing"],
            extras=self.block_extras(convolution, value_embeddings_every, attention_gate),
        )

    def output_heads(self) -> list[nn.Module]:
        return [self.net.head]

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        if not self._fuses_loss:
            return super().training_values(batch, logged)
        states = self.net(batch["input_ids"], before_head=True)
        loss, accuracy = head_loss(states, self.net.head.weight, batch["targets"], with_accuracy=logged)
        weight = self.loss_weights(batch)["loss"]
        return {"loss": loss * weight} | ({"accuracy": accuracy * weight} if logged else {})

    @classmethod
    def why_not_transformers(cls, settings: Mapping[str, Any]) -> str:
        """Returns which settings keep the model out of transformers, or "" if none does."""
        extras = [name for name, plain in _WITHOUT_EXTRAS.items() if settings.get(name, plain) != plain]
        if settings.get("form") == "modern" and settings.get("bias"):
            extras.append("bias")
        return (
            f"No architecture there has the {settings.get('form')} form with {' or '.join(extras)}." if extras else ""
        )

    @classmethod
    def to_transformers(
        cls, state_dict: Mapping[str, Tensor], settings: Mapping[str, Any], tokenizer: Tokenizer | None
    ) -> TransformersModel | None:
        """Returns the gpt2 form as transformers' GPT-2, and the modern one as its Apertus."""
        # A subclass may have other layers, or compute something else with the same ones.
        if cls is not GPT or cls.why_not_transformers(settings):
            return None
        separator = tokenizer.separator if tokenizer else None
        rows = len(state_dict["net.embedding.weight"])
        if settings["form"] == "modern":
            weights = modern_layout.to_apertus(state_dict, settings["heads"])
            model = TransformersModel(weights, modern_layout.transformers_config(settings, separator))
        else:
            config = gpt2_layout.transformers_config(settings, separator)
            model = TransformersModel(gpt2_layout.to_gpt2(state_dict), config)
        model.config["vocab_size"] = rows
        if padding := list(range(settings["vocab_size"], rows)):
            generation = {"bos_token_id": separator, "eos_token_id": separator, "suppress_tokens": padding}
            model.files["generation_config.json"] = json.dumps(generation) + "\n"
        if tokenizer:
            model.files["tokenizer_config.json"] = gpt2_layout.tokenizer_config(tokenizer, settings["context"])
        return model

    @classmethod
    def from_transformers(cls, weights: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the state dict from which :meth:`to_transformers` made these weights."""
        if settings["form"] == "modern":
            return modern_layout.from_apertus(weights, settings["layers"])
        if settings["bias"] is False:
            weights = {name: weight for name, weight in weights.items() if not name.endswith(".bias")}
        return gpt2_layout.from_gpt2(weights, "the export")
