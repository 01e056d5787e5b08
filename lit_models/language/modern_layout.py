"""Converts a GPT of the modern form to and from transformers' Apertus, which computes the same with its norms at 1."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_OUTER_NAMES = {"net.embedding.weight": "model.embed_tokens.weight", "net.head.weight": "lm_head.weight"}
_BLOCK_NAMES = {"attention.out": "self_attn.o_proj", "up": "mlp.up_proj", "down": "mlp.down_proj"}
#: Our one layer for queries, keys and values is these three.
_QKV_NAMES = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


def to_apertus(state_dict: Mapping[str, Tensor], heads: int) -> dict[str, Tensor]:
    weights = {theirs: state_dict[ours] for ours, theirs in _OUTER_NAMES.items()}
    ones = torch.ones_like(weights["lm_head.weight"][0])
    weights["model.norm.weight"] = ones
    for layer in range(sum(name.endswith(".attention.qkv.weight") for name in state_dict)):
        block = {theirs: state_dict[f"net.blocks.{layer}.{ours}.weight"] for ours, theirs in _BLOCK_NAMES.items()}
        block |= zip(_QKV_NAMES, state_dict[f"net.blocks.{layer}.attention.qkv.weight"].chunk(3), strict=True)
        block |= dict.fromkeys(("attention_layernorm", "feedforward_layernorm"), ones)
        block |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), ones[: len(ones) // heads])
        weights |= {f"model.layers.{layer}.{name}.weight": weight for name, weight in block.items()}
    return weights


def from_apertus(weights: Mapping[str, Tensor], layers: int) -> dict[str, Tensor]:
    state_dict = {ours: weights[theirs] for ours, theirs in _OUTER_NAMES.items()}
    for layer in range(layers):
        block = {ours: weights[f"model.layers.{layer}.{theirs}.weight"] for ours, theirs in _BLOCK_NAMES.items()}
        block["attention.qkv"] = torch.cat([weights[f"model.layers.{layer}.{name}.weight"] for name in _QKV_NAMES])
        state_dict |= {f"net.blocks.{layer}.{name}.weight": weight for name, weight in block.items()}
    return state_dict


def transformers_config(settings: Mapping[str, Any], separator: int | None) -> dict[str, Any]:
    """Returns the ``ApertusConfig`` arguments for a GPT's settings. ``separator`` is the id between documents."""
    return {
        "model_type": "apertus",
        "architectures": ["ApertusForCausalLM"],
        "vocab_size": settings["vocab_size"],
        "max_position_embeddings": settings["context"],
        "num_hidden_layers": settings["layers"],
        "num_attention_heads": settings["heads"],
        "num_key_value_heads": settings["heads"],
        "hidden_size": settings["width"],
        "intermediate_size": settings["inner"] or 4 * settings["width"],
        "hidden_act": "relu2",
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
        "attention_bias": False,
        "attention_dropout": settings["dropout"],
        "bos_token_id": separator,
        "eos_token_id": separator,
        "pad_token_id": None,
        "tie_word_embeddings": False,
    }
