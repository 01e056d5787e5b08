"""Converts a GPT's weights and settings to and from the names that transformers and nanoGPT give to GPT-2's."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.errors import require
from ...core.tokenizer import Tokenizer
from ..nets.gpt import GPT2_NAMES, from_gpt2_names, is_gpt2_linear


def to_gpt2(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the weights of transformers' GPT-2. Missing biases become zeros, and the tied head is left out."""
    weights = {}
    for our_name, weight in state_dict.items():
        name = _gpt2_name(our_name.removeprefix("net."))
        weights[name] = weight.T if is_gpt2_linear(name) else weight
        is_layer_norm = ".ln_" in name and name.endswith(".weight")
        if is_gpt2_linear(name) or is_layer_norm:
            weights.setdefault(name.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
    del weights["lm_head.weight"]
    return weights


def _gpt2_name(name: str) -> str:
    for theirs, ours in GPT2_NAMES.items():
        is_inside_block = ours.startswith(".")
        if name.startswith(ours) or (is_inside_block and ours in name):
            name = name.replace(ours, theirs)
    return name


def from_gpt2(weights: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """Returns a GPT's state dict for the weights of transformers or nanoGPT. ``source`` names them in an error."""
    embedding = weights["transformer.wte.weight"]
    is_tied = torch.equal(weights.get("lm_head.weight", embedding), embedding)
    require(is_tied, f"The head in {source} differs from its embedding, and GPT-2's form ties the two.")
    # transformers stores this layer as (width, 3 x width), and nanoGPT as (3 x width, width).
    qkv = weights["transformer.h.0.attn.c_attn.weight"]
    renamed = from_gpt2_names({**weights, "lm_head.weight": embedding}, transposed=qkv.size(0) < qkv.size(1))
    return {f"net.{name}": weight for name, weight in renamed.items()}


def transformers_config(settings: Mapping[str, Any], separator: int | None) -> dict[str, Any]:
    """Returns the ``GPT2Config`` arguments for a GPT's settings. ``separator`` is the id between documents."""
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": settings["vocab_size"],
        "n_positions": settings["context"],
        "n_layer": settings["layers"],
        "n_head": settings["heads"],
        "n_embd": settings["width"],
        "n_inner": settings["inner"],
        "activation_function": "gelu_new" if settings["gelu"] == "tanh" else "gelu",
        "embd_pdrop": settings["dropout"],
        "attn_pdrop": settings["dropout"],
        "resid_pdrop": settings["dropout"],
        "bos_token_id": separator,
        "eos_token_id": separator,
        "tie_word_embeddings": True,
    }


def tokenizer_config(tokenizer: Tokenizer, context: int) -> str:
    """Returns the text of the tokenizer_config.json with which ``AutoTokenizer`` opens a tokenizer.json."""
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": context}
    if tokenizer.separator is not None:
        config["eos_token"] = tokenizer.decode([tokenizer.separator])
    return json.dumps(config, indent=1) + "\n"
