"""Reads a GPT's settings from the weights and the config of a GPT-2 that litrig did not train."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...core.errors import require
from ...lit_models.language.gpt2_layout import from_gpt2, transformers_config

if TYPE_CHECKING:
    from transformers import GPT2Config

__all__ = ["from_gpt2", "settings_from_config", "settings_from_weights", "transformers_config"]

#: transformers' names of activations, and the ``gelu`` setting for each.
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "exact"}
#: The options of a ``GPT2Config`` that litrig's GPT lacks, with the only value that it can match.
_FIXED_OPTIONS = {
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


def settings_from_weights(state_dict: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the settings that the shapes in a GPT's state dict show."""
    vocab_size, width = state_dict["net.embedding.weight"].shape
    return {
        "form": "gpt2",
        "ngram_order": 1,
        "vocab_size": vocab_size,
        "width": width,
        "context": len(state_dict["net.positions.weight"]),
        "layers": sum(name.endswith(".up.weight") for name in state_dict),
        "inner": len(state_dict["net.blocks.0.up.weight"]),
        "bias": "net.norm.bias" in state_dict,
    }


def settings_from_config(config: "GPT2Config", source: object) -> dict[str, Any]:
    """Returns the settings that the shapes do not show, and refuses a config that the GPT cannot match."""
    options = config.to_dict()
    for name, needed in _FIXED_OPTIONS.items():
        value = options.get(name, needed)
        require(value == needed, f"{source} has {name} {value}, and litrig's GPT has only GPT-2's {needed}.")
    require(config.activation_function in _GELUS, f"{source} has {config.activation_function}, which is no GELU.")
    return {"heads": config.n_head, "gelu": _GELUS[config.activation_function]}
