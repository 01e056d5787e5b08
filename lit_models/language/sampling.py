"""Samples tokens from a causal network, one at a time."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...core.errors import require, require_positive
from ..nets.layers import KVCache


def sample_token(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float | None, generator: torch.Generator
) -> int:
    """Draws one id from logits (vocab_size,). Temperature 0 takes the likeliest."""
    if temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = ((logits.double() - logits[0]) / temperature).softmax(-1)
    if top_p is not None:
        mass_before = probabilities.cumsum(-1) - probabilities
        probabilities[mass_before >= top_p] = 0
    # Drawn in the order of the ids: rounding may swap two near-equal logits between cached and uncached passes.
    ids, order = ids.sort()
    return int(ids[torch.multinomial(probabilities[order], 1, generator=generator)])


def sampler(temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> Callable[[Tensor], int]:
    """Returns :func:`sample_token` with these settings and a generator of its own."""
    require(temperature >= 0, f"--temperature must not be negative, not {temperature}.")
    require(top_p is None or 0 < top_p <= 1, f"--top_p must be above 0 and at most 1, not {top_p}.")
    require_positive("", top_k=top_k)
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed % 2**64)
    return lambda logits: sample_token(logits, temperature, top_k, top_p, generator)


def _last_tokens(tokens: Sequence[int], limit: int, period: int) -> list[int]:
    """Returns at most ``limit`` of the last tokens. It drops whole periods, so the result still begins on a beat."""
    excess = max(len(tokens) - limit, 0)
    return list(tokens[math.ceil(excess / period) * period :])


def continue_prompt(
    net: nn.Module,
    prompt: Sequence[int],
    choose: Callable[[Tensor], int | None],
    context: int,
    use_cache: bool,
    period: int = 1,
) -> None:
    """Gives ``choose`` the next token's logits (vocab_size,) until it returns None.

    When the context is full, its older half is dropped at once, so that the KV cache is rebuilt only rarely.
    """
    device = next(net.parameters()).device
    window = _last_tokens(prompt, context, period)
    cache = KVCache()
    uncached = window
    while True:
        if use_cache:
            logits = net(torch.tensor([uncached], device=device), cache)
        else:
            logits = net(torch.tensor([window], device=device))
        token = choose(logits[0, -1])
        if token is None:
            return
        window = [*window, token]
        uncached = [token]
        if len(window) > context:
            window = _last_tokens(window, max(period, context // 2), period)
            cache = KVCache()
            uncached = window
