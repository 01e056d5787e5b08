"""Starts GraphMERT from a RoBERTa-family model."""

from typing import Any

import torch

from ...core.chain_graph import ROOTS
from ...core.errors import require
from ...core.messages import warn
from ...core.pretrained import load_pretrained
from ..nets.graph_heads import GraphMERTNet

_FAMILY = ("roberta", "xlm-roberta", "camembert")


class Roberta:
    """A masked language model of transformers, by Hub name or folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.model, missing = load_pretrained(name, "AutoModelForMaskedLM", _FAMILY)
        config = self.model.config
        self._has_head = not any(key.startswith("lm_head.dense") for key in missing)
        lacking = sorted(key for key in missing if not key.startswith("lm_head."))
        require(not lacking, f"{name} lacks the weights {', '.join(lacking[:3])}.")
        require(
            config.hidden_act == "gelu" and config.tie_word_embeddings and config.max_position_embeddings >= ROOTS + 2,
            f"{name} differs from RoBERTa: GraphMERT needs GELU, a tied head and {ROOTS + 2} positions.",
        )
        self.shape: dict[str, Any] = {
            "vocab_size": config.vocab_size,
            "layers": config.num_hidden_layers,
            "heads": config.num_attention_heads,
            "width": config.hidden_size,
            "inner": config.intermediate_size,
            "eps": config.layer_norm_eps,
        }

    @torch.no_grad()
    def copy_into(self, net: GraphMERTNet) -> None:
        body, head, encoder = self.model.base_model, self.model.lm_head, net.encoder
        embeddings, first = body.embeddings, self.model.config.pad_token_id + 1
        positions = embeddings.position_embeddings.weight[first : first + ROOTS]
        encoder.positions.weight.copy_(positions + embeddings.token_type_embeddings.weight[0])
        pairs: list[Any] = [(encoder.embedding, embeddings.word_embeddings), (encoder.norm, embeddings.LayerNorm)]
        for ours, theirs in zip(encoder.blocks, body.encoder.layer, strict=True):
            block: Any = ours
            attention, mixed = theirs.attention.self, theirs.attention.output
            for name, weight in block.qkv.named_parameters():
                weight.copy_(torch.cat([getattr(p, name) for p in (attention.query, attention.key, attention.value)]))
            pairs += [(block.out, mixed.dense), (block.attention_norm, mixed.LayerNorm)]
            pairs += [(block.up, theirs.intermediate.dense), (block.down, theirs.output.dense)]
            pairs += [(block.mlp_norm, theirs.output.LayerNorm)]
        if self._has_head:
            pairs += [(net.token_head[0], head.dense), (net.token_head[2], head.layer_norm)]
            net.token_bias.copy_(head.bias)
        else:
            warn(f"{self.name} has no LM head. A new one is tied to its embeddings, so the MLM loss will start high.")
        for ours, theirs in pairs:
            ours.load_state_dict(theirs.state_dict())
