"""Starts GraphMERT from a RoBERTa-family model, or from BERT."""

from typing import Any

import torch
from torch import nn

from ...core.chain_graph import ROOTS
from ...core.errors import require
from ...core.messages import warn
from ...core.pretrained import load_pretrained
from ..nets.graph_heads import GraphMERTNet
from ..nets.graphmert import EncoderBlock

_FAMILY = ("roberta", "xlm-roberta", "camembert", "bert")


class Roberta:
    """Loads a masked language model of transformers, by Hub name or folder. ``shape`` has its sizes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.model, missing = load_pretrained(name, "AutoModelForMaskedLM", _FAMILY)
        config = self.model.config
        self._is_bert = config.model_type == "bert"
        self._has_head = not any(key.startswith(("lm_head.dense", "cls.predictions.transform")) for key in missing)
        missing_in_body = sorted(key for key in missing if not key.startswith(("lm_head.", "cls.")))
        require(not missing_in_body, f"{name} lacks the weights {', '.join(missing_in_body[:3])}.")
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
        """Copies the embeddings, the blocks and any LM head. What GraphMERT adds to RoBERTa stays as it is."""
        embeddings = self.model.base_model.embeddings
        encoder = net.encoder
        _copy(embeddings.word_embeddings, encoder.embedding)
        _copy(embeddings.LayerNorm, encoder.norm)
        # RoBERTa numbers its positions from just after the padding id, and adds one token type's embedding to all.
        first = 0 if self._is_bert else self.model.config.pad_token_id + 1
        positions = embeddings.position_embeddings.weight[first : first + ROOTS]
        encoder.positions.weight.copy_(positions + embeddings.token_type_embeddings.weight[0])

        for layer, block in zip(self.model.base_model.encoder.layer, encoder.blocks, strict=True):
            assert isinstance(block, EncoderBlock)
            attention = layer.attention.self
            projections = (attention.query, attention.key, attention.value)
            block.qkv.weight.copy_(torch.cat([projection.weight for projection in projections]))
            block.qkv.bias.copy_(torch.cat([projection.bias for projection in projections]))
            _copy(layer.attention.output.dense, block.out)
            _copy(layer.attention.output.LayerNorm, block.attention_norm)
            _copy(layer.intermediate.dense, block.up)
            _copy(layer.output.dense, block.down)
            _copy(layer.output.LayerNorm, block.mlp_norm)

        if self._has_head:
            linear, _gelu, norm = net.token_head
            head = self.model.cls.predictions if self._is_bert else self.model.lm_head
            _copy(head.transform.dense if self._is_bert else head.dense, linear)
            _copy(head.transform.LayerNorm if self._is_bert else head.layer_norm, norm)
            net.token_bias.copy_(head.bias)
        else:
            warn(f"{self.name} has no LM head. A new one is tied to its embeddings, so the MLM loss will start high.")


def _copy(source: nn.Module, target: nn.Module) -> None:
    target.load_state_dict(source.state_dict())
