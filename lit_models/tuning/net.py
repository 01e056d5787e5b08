"""Runs a model of transformers on packed examples, and keeps its frozen weights out of the state dict."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...core.errors import require
from .base_model import with_adapter

#: Where a model has to be given examples in rows of their own, so much of a forward pass may be padding.
_MAX_PADDING = 0.1
_UNLIMITED_POSITIONS = 1 << 20
#: The names of an adapted model's weights begin with this.
_PEFT_PREFIX = "model.base_model."


class PretrainedNet(nn.Module):
    """Wraps a model that ``load_base`` has loaded.

    Args:
        model: The base.
        adapter: PretrainedLM's settings, for an adapter. With None all weights are trained.
        recompute: Activation checkpointing.
    """

    def __init__(self, model: Any, adapter: dict[str, Any] | None, recompute: bool) -> None:
        from transformers import GenerationConfig

        super().__init__()
        config = model.config.get_text_config()
        self.vocab_size: int = model.get_input_embeddings().weight.size(0)
        self.max_positions: int = getattr(config, "max_position_embeddings", None) or _UNLIMITED_POSITIONS
        self.is_quantized = getattr(model, "is_quantized", False)
        #: Whether examples in one row stay apart, given their positions. In a recurrent model, say, they do not.
        self.reads_packed_rows = _keeps_examples_apart(model, self.vocab_size)
        #: Whether every batch must take one forward pass, as it must for the ranks of a sharded run to stay in step.
        self.runs_once = False
        own_ends = model.generation_config.eos_token_id
        #: The tokens at which the model's makers stop generating.
        self.end_ids = set(own_ends) if isinstance(own_ends, list) else {own_ends} - {None}
        model.generation_config = GenerationConfig()  # or their penalties would come on top of the user's options
        self._block_classes = model._no_split_modules or ()
        if recompute:
            require(model.supports_gradient_checkpointing, "This model has no --model.activation_checkpointing.")
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        self.model = with_adapter(model, adapter) if adapter else model
        if adapter:
            self.register_state_dict_post_hook(_drop_frozen)
            self.register_load_state_dict_post_hook(_excuse_frozen)
        self.trained_names = {
            name for name, weight in self.named_parameters(remove_duplicate=False) if weight.requires_grad
        }
        self.train()  # transformers hands a model over in eval mode, and Lightning keeps the mode that it finds

    def blocks(self) -> list[nn.Module]:
        return [layer for layer in self.modules() if type(layer).__name__ in self._block_classes]

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None, wanted: Tensor | None = None) -> Tensor:
        """Returns the logits (rows, time, vocab_size), or only (tokens, vocab_size) at the ``wanted`` places.

        All three are (rows, time). Wherever ``position_ids`` is 0 an example begins, which sees nothing before it.
        """
        if position_ids is None or (self.reads_packed_rows and input_ids.size(1) <= self.max_positions):
            return self._logits(input_ids, position_ids, wanted)
        if wanted is None:
            return self.forward(input_ids, position_ids, torch.ones_like(input_ids).bool()).unflatten(
                0, input_ids.shape
            )
        starts = (position_ids.flatten() == 0).nonzero().flatten().tolist()
        spans = [slice(*span) for span in pairwise([*starts, input_ids.numel()])]
        spans = [span for span in spans if wanted.flatten()[span].any()] or spans[:1]
        places = torch.arange(input_ids.numel(), device=input_ids.device)
        logits, order = [], []
        for group in [spans] if self.runs_once else _of_like_lengths(spans):
            # Padding on the right needs no mask, since no token sees a later one.
            ids, is_wanted, own_places = (
                pad_sequence([values.flatten()[span] for span in group], batch_first=True)
                for values in (input_ids, wanted, places)
            )
            logits.append(self._logits(ids, None, is_wanted))
            order.append(own_places[is_wanted])
        return torch.cat(logits)[torch.cat(order).argsort()]

    def _logits(self, input_ids: Tensor, position_ids: Tensor | None, wanted: Tensor | None) -> Tensor:
        positions = {} if position_ids is None else {"position_ids": position_ids}
        with self._head_limited_to(wanted):
            # With a cache, transformers would not look for examples in the positions.
            logits = self.model(input_ids=input_ids, use_cache=False, **positions).logits
        if wanted is None:
            return logits
        return logits[wanted] if logits.shape[:2] == wanted.shape else logits[0]

    @contextlib.contextmanager
    def _head_limited_to(self, wanted: Tensor | None) -> Iterator[None]:
        """The head is a small model's largest layer, and its output any model's largest tensor."""
        head = self.model.get_output_embeddings()
        if wanted is None or head is None:
            yield
            return
        with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][wanted][None], *inputs[1:])):
            yield

    def generate(self, prompt: Sequence[int], choose: Callable[[Tensor], int | None], use_cache: bool) -> None:
        """Gives ``choose`` the next token's logits (vocab_size,) until it returns None, or the context is full."""
        from transformers import LogitsProcessorList, StoppingCriteriaList

        has_ended = False

        def force_choice(_ids: Tensor, scores: Tensor) -> Tensor:
            nonlocal has_ended
            token = choose(scores[0])
            has_ended = token is None
            forced = torch.full_like(scores, -torch.inf)
            forced[0, token or 0] = 0
            return forced

        ids = torch.tensor([list(prompt)], device=next(self.parameters()).device)
        # The adapter's layers are inside it. peft's own generate would leave changed attributes behind.
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=self.max_positions - len(prompt),
            use_cache=use_cache,
            logits_processor=LogitsProcessorList([force_choice]),
            stopping_criteria=StoppingCriteriaList([lambda *_, **__: torch.tensor([has_ended], device=ids.device)]),
        )


def _of_like_lengths(spans: list[slice]) -> Iterator[list[slice]]:
    group: list[slice] = []
    longest = tokens = 0
    for span in sorted(spans, key=lambda span: span.start - span.stop):
        length = span.stop - span.start
        if tokens + length < (1 - _MAX_PADDING) * longest * (len(group) + 1):
            yield group
            group = []
            longest = tokens = 0
        group.append(span)
        longest = max(longest, length)
        tokens += length
    yield group


@torch.no_grad()
def _keeps_examples_apart(model: Any, vocab_size: int) -> bool:
    """Tries it out on rows of two examples. It refuses a model in which a token sees a later one."""
    a, b, c, d, e = (vocab_size * share // 7 for share in range(1, 6))
    ids = torch.tensor([[a, b, c, d], [e, d, c, d], [a, e, e, a]], device=model.device)
    plain = model(input_ids=ids, use_cache=False).logits.float()
    # What is left of a difference that should not be there is rounding.
    noise = (plain[0] - plain[1]).abs().max() * (1e-4 if model.dtype == torch.float32 else 1e-2)
    require(
        (plain[0, 0] - plain[2, 0]).abs().max() <= noise,
        f"{model.name_or_path} is no causal language model: its tokens see later ones, so its loss would mean nothing.",
    )
    positions = torch.tensor([[0, 1, 0, 1]] * 2, device=model.device)
    try:
        packed = model(input_ids=ids[:2], position_ids=positions, use_cache=False).logits.float()
    except (TypeError, ValueError):
        return False
    return bool((packed[0, 2:] - packed[1, 2:]).abs().max() <= noise / 100)


def _drop_frozen(net: PretrainedNet, state_dict: Any, prefix: str, _metadata: Any) -> None:
    for name in list(state_dict):
        if name.startswith(prefix) and name.removeprefix(prefix) not in net.trained_names:
            del state_dict[name]
    # The layers' versions would take more room than a small adapter.
    versions = getattr(state_dict, "_metadata", {})
    for name in [name for name in versions if name.startswith(f"{prefix}model")]:
        del versions[name]


def _excuse_frozen(net: PretrainedNet, incompatible: Any) -> None:
    def is_frozen(name: str) -> bool:
        own_name = name[name.rfind(_PEFT_PREFIX) :]
        return own_name.startswith(_PEFT_PREFIX) and own_name not in net.trained_names

    incompatible.missing_keys[:] = [name for name in incompatible.missing_keys if not is_frozen(name)]
