"""Loads a causal language model of transformers, and puts peft's adapters on it."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ...core.errors import UserError, first_line, require
from ...core.files import read_json
from ...core.language.model_files import ModelFiles, loading


def load_base(files: ModelFiles, method: str, dtype: str) -> Any:
    """Returns the model as this method trains it: for qlora with its linear layers in 4 bits."""
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    # transformers would load such a folder as its base with the adapter on it.
    require(
        not (files.folder / "adapter_config.json").exists(),
        f"{files.name} holds an adapter. Give its base as --model.pretrained, or a model with the adapter merged in.",
    )
    require((files.folder / "config.json").exists(), f"{files.name} has no config.json. Of a run, give its export.")
    quantizer = (read_json(files.folder / "config.json").get("quantization_config") or {}).get("quant_method")
    require(
        quantizer is None or (quantizer == "bitsandbytes" and method != "full"),
        f"{files.name} is quantized by {quantizer}, and --model.method {method} cannot train that. Take the original.",
    )
    options: dict[str, Any] = {"dtype": _dtype(dtype, method)}
    if method == "qlora" and not quantizer:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
        )
    if method == "qlora" or quantizer:
        options["device_map"] = {"": _quantizing_device()}
    with loading(files.name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(**files.arguments, **options, output_loading_info=True)
    model, report = loaded
    missing = sorted(report["missing_keys"])
    require(not missing, f"{files.name} lacks the weights {', '.join(missing[:3])}. Give a causal language model.")
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            # Or the first validation would repack the 4-bit weights, and training would go on with other numbers.
            layer.support_avx512bf16_for_cpu = False
    return model


def _dtype(name: str, method: str) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if method == "full" or not torch.cuda.is_available():
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _quantizing_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
    return f"cuda:{rank % torch.cuda.device_count()}"


def with_adapter(model: Any, settings: Mapping[str, Any]) -> Any:
    """Returns peft's model, whose adapter is in fp32 and changes nothing yet. ``settings`` are PretrainedLM's."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings["rank"],
        lora_alpha=settings["alpha"],
        lora_dropout=settings["dropout"],
        target_modules=settings["targets"] or "all-linear",
        revision=settings["revision"],
    )
    names = [f".{name}" for name, _ in model.named_modules()]
    unknown = [target for target in settings["targets"] or () if not any(name.endswith(f".{target}") for name in names)]
    if unknown:
        layers = {
            name.rpartition(".")[2]
            for name, layer in model.named_modules()
            if hasattr(layer, "weight") and layer.weight.ndim == 2
        }
        raise UserError(
            f"--model.targets has {', '.join(unknown)}, and the model's layers are {', '.join(sorted(layers))}."
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for GPT-2's layers
            return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(
            f"peft cannot adapt this model: {first_line(error)}. Name its layers in --model.targets."
        ) from error
