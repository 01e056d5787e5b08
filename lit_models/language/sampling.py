"""Drawing tokens from a causal network, one at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ...core.errors import require, require_positive
from ..nets.layers import KVCache


def pick(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None, random: torch.Generator) -> int:
    """One id from logits (vocabulary,). Temperature 0 takes the likeliest."""
    if temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = ((logits.double() - logits[0]) / temperature).softmax(-1)
    if top_p is not None:
        probabilities[probabilities.cumsum(-1) - probabilities >= top_p] = 0
    # Drawn in the order of the ids: rounding may swap two near-equal logits between cached and uncached passes.
    ids, order = ids.sort()
    return int(ids[torch.multinomial(probabilities[order], 1, generator=random)])


def _newest(tokens: Sequence[int], most: int, period: int) -> list[int]:
    """At most that many of the last tokens, with whole periods dropped before them."""
    return list(tokens[-(-max(len(tokens) - most, 0) // period) * period :])


def sample_tokens(
    net: nn.Module,
    prompt: Sequence[int],
    context: int,
    vocab_size: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    use_cache: bool,
    period: int = 1,
    may_follow: Tensor | None = None,
) -> Iterator[int]:
    """Continue a prompt without end. A full window is cut to its newer half, so the cache is rebuilt rarely."""
    require(temperature >= 0, f"--temperature must not be negative, not {temperature}.")
    require(top_p is None or 0 < top_p <= 1, f"--top_p must be above 0 and at most 1, not {top_p}.")
    require_positive("", top_k=top_k)
    random = torch.Generator()
    random.manual_seed(random.seed() if seed is None else seed % 2**64)
    device = next(net.parameters()).device
    window = _newest(prompt, context, period)
    cache, unseen = KVCache(), window
    while True:
        if use_cache:
            logits = net(torch.tensor([unseen], device=device), cache)
        else:
            logits = net(torch.tensor([window], device=device))
        logits = logits[0, -1, :vocab_size].float().cpu()
        if may_follow is not None:
            logits = logits.masked_fill(~may_follow[window[-1]], -torch.inf)
        token = pick(logits, temperature, top_k, top_p, random)
        yield token
        window, unseen = [*window, token], [token]
        if len(window) > context:
            window = _newest(window, max(period, context // 2), period)
            cache, unseen = KVCache(), window
