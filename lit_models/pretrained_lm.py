"""Fine-tunes any causal language model that transformers has."""

import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn

from ..core.errors import UserError, require, require_positive
from ..core.files import digest, read_json
from ..core.language.chat import ChatTemplate, Message, TokenPrompt
from ..core.language.model_files import ModelFiles
from ..core.lightning_internals import datamodule_of
from ..core.messages import say, warn
from ..core.protocols import HasChatTemplate
from ..core.run.checkpoint import Checkpoint
from ..core.tokenizer import IGNORE
from .base import Batch, TrainingValues
from .causal_lm import CausalLM, token_accuracy
from .language.losses import token_losses
from .language.streaming import TextStream
from .options import TrainingOptions
from .tuning import layouts
from .tuning.base_model import load_base
from .tuning.net import PretrainedNet

_MAX_RANK = 4096


class PretrainedLM(CausalLM):
    """A model of transformers' ``AutoModelForCausalLM``, with a LoRA adapter or with all its weights trained.

    Its state dict has only what is trained. A batch may have ``position_ids``, which begin anew with each example.

    Args:
        pretrained: The base model: a Hub name or a folder. Its own code is never run.
        method: lora trains an adapter; qlora does so over a base in 4 bits; full trains every weight.
        rank: The adapter's rank.
        alpha: The adapter's output is scaled by alpha / rank.
        dropout: Dropout on the adapter's input.
        targets: The layers that get an adapter, such as [q_proj, v_proj]. By default all linear ones but the head.
        dtype: The type of the base's weights. auto is half precision for a frozen base on a GPU, and else float32.
        revision: The base's branch, tag or commit on the Hub. By default the commit that the run began with.
        fingerprint: Refuse a base whose weights, config, vocabulary or template give another. A run records its own.
    """

    raw_data = "chats"
    usage_example = 'litrig generate FOLDER --chat "Hello"'
    # The fingerprint says whether it is the same base, wherever that now lies.
    free_settings = (*CausalLM.free_settings, "pretrained", "revision", "fingerprint")
    omits_frozen_weights = True
    net: PretrainedNet

    def __init__(
        self,
        pretrained: str | None = None,
        method: Literal["lora", "qlora", "full"] = "lora",
        rank: int = 16,
        alpha: float = 32.0,
        dropout: float = 0.0,
        targets: list[str] | None = None,
        dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
        revision: str | None = None,
        fingerprint: str | None = None,
        **kwargs: Unpack[TrainingOptions],
    ) -> None:
        require(method in ("lora", "qlora", "full"), "--model.method must be lora, qlora or full.")
        require(dtype in ("auto", "float32", "bfloat16", "float16"), "--model.dtype must be auto or a float type.")
        require_positive("model.", rank=rank, alpha=alpha)
        require(rank <= _MAX_RANK, f"--model.rank must be at most {_MAX_RANK:,}. For more, give --model.method full.")
        # The base decides both sizes, and is loaded only once the options have passed.
        super().__init__(vocab_size=1, context=1, period=None, **kwargs)
        files = _find(pretrained, revision)
        base, self.template, found = _open_base(files, method, dtype, fingerprint)
        for name in ("vocab_size", "context", "period"):
            self.hparams.pop(name, None)
        self.hparams.update(pretrained=files.name, revision=files.commit, fingerprint=found)
        adapter = None if method == "full" else dict(self.hparams)
        self.net = PretrainedNet(base, adapter, self.hparams["activation_checkpointing"])
        self.tokenizer = self.template.tokenizer
        self.vocab_size = self.net.vocab_size
        self.context = self.net.max_positions
        require(
            self.tokenizer.vocab_size <= self.vocab_size,
            f"{files.name} has {self.tokenizer.vocab_size:,} tokens, and embeddings for only {self.vocab_size:,}.",
        )
        self.architecture_settings = ("fingerprint", "alpha") if adapter else ()
        self._learns_chats = False

    @classmethod
    def complete_arguments(
        cls, model: MutableMapping[str, Any], data: MutableMapping[str, Any], saved: Mapping[str, Any]
    ) -> None:
        """Settles the base's commit, and gives the data its tokenizer and its longest context."""
        if "pretrained" not in model:
            return  # a subclass names its own
        if not model.get("revision") and saved.get("pretrained") == model["pretrained"]:
            model["revision"] = saved.get("revision")
        files = _find(model["pretrained"], model.get("revision"))
        model.update(pretrained=files.name, revision=files.commit)
        for name, value in (("tokenizer", files.name), ("revision", files.commit)):
            if name in data:
                data[name] = value
        config = read_json(files.folder / "config.json")
        longest = config.get("max_position_embeddings") or config.get("n_positions")
        if longest and (data.get("context") or 0) > longest:
            rank_zero_only(say)(f"The model sees at most {longest:,} tokens, so that is the context.")
            data["context"] = longest

    def setup(self, stage: str) -> None:
        super().setup(stage)
        needed = self._data_settings().get("context", 0)
        require(needed <= self.context, f"--data.context {needed} is more than the model's {self.context} positions.")
        if stage == "fit" and self.hparams["method"] == "full" and self.hparams["dtype"] in ("bfloat16", "float16"):
            rank_zero_only(warn)(
                "Weights in half precision lose most small updates. Prefer --trainer.precision bf16-mixed."
            )
        data = datamodule_of(self.trainer)
        data_template = data.chat_template if isinstance(data, HasChatTemplate) else None
        require(
            data_template in (None, self.template.text),
            f"The data was prepared with another chat template than that of {self.hparams['pretrained']}. Give "
            "--data.path the raw chats, or prepare them with this model as --tokenizer.",
        )
        self._learns_chats = data_template is not None

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.get("hyper_parameters", {})
        _require_same_base(
            self.hparams["pretrained"], self.hparams["fingerprint"], saved.get("fingerprint"), saved.get("revision")
        )
        super().on_load_checkpoint(checkpoint)

    def output_heads(self) -> list[nn.Module]:
        return [self.net.model.get_output_embeddings()]

    def blocks_to_shard(self) -> list[nn.Module]:
        return self.net.blocks()

    def configure_model(self) -> None:
        if self.device_mesh is not None and not self.net.runs_once:
            from torch.distributed.fsdp import register_fsdp_forward_method

            require(not self.net.is_quantized, "A base in 4 bits cannot be sharded. Give --trainer.strategy ddp.")
            super().configure_model()
            register_fsdp_forward_method(self.net, "generate")
            self.net.runs_once = True

    def compile_training(self) -> None:
        for block in self.net.blocks():
            block.compile(dynamic=True)

    def _scored(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns which places (rows, time) are scored, and their logits (1, tokens, vocab) and targets (1, tokens)."""
        is_scored = batch["targets"] != IGNORE
        logits = self.net(batch["input_ids"], batch.get("position_ids"), is_scored)
        return is_scored, logits[None], batch["targets"][is_scored][None]

    def training_values(self, batch: Batch, logged: bool) -> TrainingValues:
        _, logits, targets = self._scored(batch)
        weight = self.loss_weights(batch)["loss"]
        values = {"loss": token_losses(logits, targets, "mean") * weight}
        return values | ({"accuracy": token_accuracy(logits, targets) * weight} if logged else {})

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        is_scored, logits, targets = self._scored(batch)
        losses = token_losses(logits, targets)[None]
        # A row for each token, so that how the examples were batched does not enter the sum's rounding.
        self.split_metrics.update(losses.T, logits.transpose(0, 1), targets.T, batch.get("bytes"))
        if self.corpus_losses is not None and "corpus" in batch:
            self.corpus_losses.update(losses, targets != IGNORE, batch["corpus"].expand_as(is_scored)[is_scored][None])

    def predict_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        """Returns each example's ``index``, number of scored ``tokens`` and mean ``loss``, each (batch,)."""
        if "sample" not in batch:
            return super().predict_step(batch, batch_idx)
        is_scored, logits, targets = self._scored(batch)
        is_own = batch["sample"][is_scored] == torch.arange(len(batch["index"]), device=self.device)[:, None]
        tokens = is_own.sum(1)
        return {
            "index": batch["index"],
            "tokens": tokens,
            "loss": token_losses(logits, targets).where(is_own, 0).sum(1) / tokens,
        }

    def _continue(self, prompt: Sequence[int], choose: Callable[[Tensor], int | None], use_cache: bool) -> None:
        require(
            len(prompt) < self.context, f"The prompt has {len(prompt):,} tokens, and the model sees {self.context:,}."
        )
        self.net.generate(prompt, choose, use_cache)

    @property
    def _end_ids(self) -> set[int]:
        return self.template.end_ids | self.net.end_ids

    def _continue_text(self, ids: list[int], max_new_tokens: int, **sampling: Any) -> list[int]:
        return super()._continue_text(
            [*self.template.start_ids, *ids], max_new_tokens, **{"end": self._end_ids, **sampling}
        )

    def chat(
        self,
        messages: str | Sequence[Message],
        max_new_tokens: int = 500,
        on_text: Callable[[str], None] | None = None,
        markers: bool | None = None,
        **sampling: Any,
    ) -> str:
        """Returns the model's answer, up to its end token. :meth:`generate` explains the other arguments.

        Args:
            messages: What the user says; or the chat so far, as dicts of ``role`` and ``content``.
        """
        turns = [Message(role="user", content=messages)] if isinstance(messages, str) else messages
        ids = self.template.encode_prompt(turns, self._text_tokenizer().markers if markers is None else markers)
        return self._answer(ids, on_text, max_new_tokens=max_new_tokens, **sampling)

    def _answer(self, ids: list[int], on_text: Callable[[str], None] | None, **sampling: Any) -> str:
        stream = TextStream(self.template.tokenizer, ids, on_text, strips=True)
        return stream.finish(self.generate_ids(ids, **{"end": self._end_ids, "on_token": stream.add, **sampling}))

    def sample_text(self, prompt: str | TokenPrompt, on_text: Callable[[str], None], **sampling: Any) -> str:
        """A text is answered as a user's message if the data has chats, and is continued otherwise."""
        if isinstance(prompt, TokenPrompt):
            return self._answer(prompt.ids, on_text, **sampling)
        if self._learns_chats:
            return self.chat(prompt, on_text=on_text, **sampling)
        return super().sample_text(prompt, on_text, **sampling)

    @classmethod
    def write_pretrained(
        cls, state_dict: Mapping[str, Tensor], settings: Mapping[str, Any], folder: Path, adapter: bool, bf16: bool
    ) -> int:
        method = settings["method"]
        require(not adapter or method != "full", "This model has no adapter, since all its weights were trained.")
        files = _find(settings["pretrained"], settings["revision"])
        base, template, _ = _open_base(files, method, "float32", settings["fingerprint"])
        return layouts.write_model(base, state_dict, settings, template, folder, adapter, bf16)

    @classmethod
    def read_pretrained(cls, folder: Path, settings: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """A merged model is its own base."""
        if adapter_config := read_json(folder / layouts.ADAPTER_CONFIG):
            return layouts.read_adapter(folder), {"pretrained": adapter_config["base_model_name_or_path"]}
        parameters = inspect.signature(cls).parameters
        require(
            {"pretrained", "method"} <= parameters.keys()
            or any(one.kind is one.VAR_KEYWORD for one in parameters.values()),
            f"{cls.__name__} takes no other base. Open the export as PretrainedLM(FOLDER), or export the adapter.",
        )
        changes = {"pretrained": str(folder), "method": "full", "revision": None, "fingerprint": None}
        base = load_base(ModelFiles.find(str(folder)), "full", "auto")
        return base.state_dict(prefix=layouts.PREFIX), changes


def _find(pretrained: str | None, revision: str | None) -> ModelFiles:
    if not pretrained:
        raise UserError("Give --model.pretrained, the model to fine-tune, such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    return ModelFiles.find(str(pretrained), revision)


def _open_base(files: ModelFiles, method: str, dtype: str, expected: str | None) -> tuple[Any, ChatTemplate, str]:
    """Returns the base, its template and its fingerprint, which must be the ``expected`` one if that is given."""
    base = load_base(files, method, dtype)
    template = ChatTemplate.load(files.name, files.commit)
    fingerprint = digest(f"{files.fingerprint()} {template.fingerprint}".encode())
    _require_same_base(files.name, fingerprint, expected, None)
    return base, template, fingerprint


def _require_same_base(name: str, found: str, expected: str | None, trained_revision: str | None) -> None:
    advice = f" as --model.revision {trained_revision}" if trained_revision else ""
    require(
        expected in (None, found),
        f"The base model has changed: {name} has the fingerprint {found}, and these weights were trained on "
        f"{expected}. Give the base that they were trained on{advice}, or start a new run.",
    )
