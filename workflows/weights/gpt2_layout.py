"""GPT-2's weights and settings as transformers and nanoGPT name them, to and from ours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.errors import require
from ...lit_models.nets.gpt import GPT2_NAMES, from_gpt2_names

_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "exact"}
_AS_IN_GPT2 = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


def has_gpt2_form(model_class: str, settings: Mapping[str, Any]) -> bool:
    return model_class == "litrig.lit_models.gpt.GPT" and settings["form"] == "gpt2" and settings["ngram_order"] == 1


def to_transformers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """transformers always has biases, so those that are absent become zeros. The tied head is left out."""
    weights = {}
    for name, weight in state.items():
        name = name.removeprefix("net.")
        for theirs, ours in GPT2_NAMES.items():
            if name.startswith(ours) or (ours[0] == "." and ours in name):
                name = name.replace(ours, theirs)
        weights[name] = weight.T if ".c_" in name and name.endswith(".weight") else weight
        if (".c_" in name or ".ln_" in name) and name.endswith(".weight"):
            weights.setdefault(name.removesuffix("weight") + "bias", weight.new_zeros(len(weight)))
    del weights["lm_head.weight"]
    return weights


def from_gpt2(weights: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """Our state dict, from transformers' or nanoGPT's. The former stores its linear layers transposed."""
    embedding, qkv = weights["transformer.wte.weight"], weights["transformer.h.0.attn.c_attn.weight"]
    is_tied = torch.equal(weights.get("lm_head.weight", embedding), embedding)
    require(is_tied, f"The head in {source} differs from its embedding, and GPT-2's form ties the two.")
    renamed = from_gpt2_names({**weights, "lm_head.weight": embedding}, transposed=qkv.size(0) < qkv.size(1))
    return {f"net.{name}": weight for name, weight in renamed.items()}


def shape_of(state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The GPT's settings that its weights show."""
    vocab_size, width = state["net.embedding.weight"].shape
    return {
        **{"form": "gpt2", "ngram_order": 1, "vocab_size": vocab_size, "width": width},
        "context": len(state["net.positions.weight"]),
        "layers": sum(name.endswith(".up.weight") for name in state),
        "inner": len(state["net.blocks.0.up.weight"]),
        "bias": "net.norm.bias" in state,
    }


def shapeless_settings(config: Any, source: object) -> dict[str, Any]:
    """Those that they do not show, from a ``GPT2Config``."""
    for name, usual in _AS_IN_GPT2.items():
        value = getattr(config, name, usual)
        require(value == usual, f"{source} has {name} {value}, and litrig's GPT has only GPT-2's {usual}.")
    require(config.activation_function in _GELUS, f"{source} has {config.activation_function}, which is no GELU.")
    return {"heads": config.n_head, "gelu": _GELUS[config.activation_function]}


def transformers_config(settings: Mapping[str, Any], separator: int | None) -> dict[str, Any]:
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
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), settings["dropout"]),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), separator),
        "tie_word_embeddings": True,
    }
