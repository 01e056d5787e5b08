"""Writes a fine-tuned model as transformers or peft stores it, and reads an adapter back."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...core.errors import require
from ...core.files import read_json, write_json
from ...core.language.chat import ChatTemplate
from ...core.pretrained import quiet_transformers
from .base_model import with_adapter

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
#: What PretrainedLM's state dict has before the names of transformers' or peft's model.
PREFIX = "net.model."


def write_model(
    base: Any,
    state_dict: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    template: ChatTemplate,
    folder: Path,
    adapter: bool,
    bf16: bool,
) -> int:
    """Puts the trained weights into the base, saves the whole or the adapter, and returns the weights' number."""
    others = [name for name in state_dict if not name.startswith(PREFIX)]
    require(not others, f"{', '.join(others[:3])} would be lost, since transformers and peft have no place for them.")
    is_quantized = getattr(base, "is_quantized", False)
    if is_quantized and not adapter:
        # The adapter has learnt beside the rounded weights, so it is merged into those, and not into the original.
        with quiet_transformers():
            base = base.dequantize()
    model = base if settings["method"] == "full" else with_adapter(base, settings)
    weights = {name.removeprefix(PREFIX): weight for name, weight in state_dict.items()}
    # The frozen weights are missing, and the others have been found to fit.
    model.load_state_dict(weights, strict=False)
    with quiet_transformers():
        template.auto.save_pretrained(folder)
        if adapter:
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            for weight in trained if bf16 else ():
                weight.data = weight.data.bfloat16()
            model.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink()
            return sum(weight.numel() for weight in trained)
        if model is not base:
            _untie_adapted_layers(base)
            model = model.merge_and_unload()
        if is_quantized:
            _restore_transposed_layers(model)
        model.to(torch.bfloat16 if bf16 else torch.float32).save_pretrained(folder)
    _add_end_tokens(folder / "generation_config.json", template.end_ids)
    return model.num_parameters()


def _untie_adapted_layers(base: Any) -> None:
    """An adapter on the head must not be merged into the embedding that shares its weight, nor the other way."""
    layers = [layer for layer in (base.get_input_embeddings(), base.get_output_embeddings()) if layer is not None]
    adapted = [layer.base_layer for layer in layers if hasattr(layer, "base_layer")]
    for layer in adapted:
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
        base.config.tie_word_embeddings = False


def _restore_transposed_layers(model: Any) -> None:
    """Quantizing has made linear layers of GPT-2's ``Conv1D``, whose files hold the weights the other way round."""
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        original = type(model)(model.config)
    for name, layer in original.named_modules():
        if isinstance(layer, Conv1D) and isinstance(own := model.get_submodule(name), torch.nn.Linear):
            own.weight = torch.nn.Parameter(own.weight.detach().T.contiguous())


def _add_end_tokens(path: Path, end_ids: set[int]) -> None:
    """A base model's settings may not know the token with which the template ends an answer."""
    config = read_json(path)
    own = config.get("eos_token_id")
    known = own if isinstance(own, list) else [own] * (own is not None)
    if not end_ids.issubset(known):
        config.pop("_from_model_config", None)
        write_json(path, config | {"eos_token_id": [*known, *sorted(end_ids.difference(known))]})


def read_adapter(folder: Path) -> dict[str, Tensor]:
    """Returns the state dict of PretrainedLM. peft's files leave the adapter's name out of the weights' names."""
    weights = load_file(folder / ADAPTER_WEIGHTS)
    return {
        PREFIX + re.sub(r"\.lora_(embedding_)?[AB]\b", r"\g<0>.default", name): weight
        for name, weight in weights.items()
    }
