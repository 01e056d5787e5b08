"""Samples tokens from a causal network, one at a time."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...core.errors import require, require_positive
from ..nets.layers import KVCache


def _ranked_probabilities(logits: Tensor, temperature: float, top_p: float | None) -> Tensor:
    """The logits (..., candidates) fall along their last dimension. What ``top_p`` leaves out becomes 0."""
    probabilities = ((logits.double() - logits[..., :1]) / temperature).softmax(-1)
    if top_p is not None:
        mass_before = probabilities.cumsum(-1) - probabilities
        probabilities[mass_before >= top_p] = 0
    return probabilities


def sample_token(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float | None, generator: torch.Generator
) -> int:
    """Draws one id from logits (vocab_size,). Temperature 0 takes the likeliest."""
    if temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probabilities = _ranked_probabilities(logits, temperature, top_p)
    # Drawn in the order of the ids: rounding may swap two near-equal logits between cached and uncached passes.
    ids, order = ids.sort()
    return int(ids[torch.multinomial(probabilities[order], 1, generator=generator)])


def token_probabilities(logits: Tensor, temperature: float, top_k: int | None, top_p: float | None) -> Tensor:
    """Returns the weights with which :func:`sample_token` would draw, for each row of logits (batch, vocab_size)."""
    check_sampling(temperature, top_k, top_p)
    if temperature == 0:
        temperature, top_k = 1, 1
    # Sorting is most of the cost, and a grammar rules out most tokens.
    possible = int((logits != -torch.inf).sum(-1).max())
    ranked, ids = logits.topk(min(top_k or possible, possible))
    probabilities = _ranked_probabilities(ranked, temperature, top_p)
    return probabilities.new_zeros(logits.shape).scatter(-1, ids, probabilities)


def check_sampling(temperature: float, top_k: int | None, top_p: float | None) -> None:
    require(temperature >= 0, f"--temperature must not be negative, not {temperature}.")
    require(top_p is None or 0 < top_p <= 1, f"--top_p must be above 0 and at most 1, not {top_p}.")
    require_positive("", top_k=top_k)


def seeded_generator(seed: int | None) -> torch.Generator:
    generator = torch.Generator()
    return generator.manual_seed(generator.seed() if seed is None else seed % 2**64)


def sampler(temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> Callable[[Tensor], int]:
    """Returns :func:`sample_token` with these settings and a generator of its own."""
    check_sampling(temperature, top_k, top_p)
    generator = seeded_generator(seed)
    return lambda logits: sample_token(logits, temperature, top_k, top_p, generator)


class Decoder:
    """Feeds a causal network a prompt, and then one token at a time for each of a batch of continuations.

    When the context is full, its older half is dropped at once, so that the KV cache is rebuilt only rarely.
    """

    def __init__(self, net: nn.Module, prompt: Sequence[int], context: int, use_cache: bool, period: int = 1) -> None:
        self._net = net
        self._context = context
        self._use_cache = use_cache
        self._period = period
        self._window = torch.tensor([list(prompt)], device=next(net.parameters()).device)
        self._cache = KVCache()
        #: The next token's logits, (batch, vocab_size). The batch begins as one row.
        self.logits = self._restart(context)

    def append(self, tokens: Sequence[int]) -> None:
        """Gives each row its next token."""
        new = self._window.new_tensor(tokens)[:, None]
        self._window = torch.cat([self._window, new], dim=1)
        if self._window.size(1) > self._context:
            self.logits = self._restart(max(self._period, self._context // 2))
        else:
            self.logits = self._read(new)

    def select(self, rows: Sequence[int]) -> None:
        """Goes on with these rows. A row that is named twice is copied."""
        index = self._window.new_tensor(rows)
        self._window, self.logits = self._window[index], self.logits[index]
        self._cache.select(index)

    def _restart(self, limit: int) -> Tensor:
        """Reads at most ``limit`` of the last tokens. It drops whole periods, so the window still begins on a beat."""
        excess = max(self._window.size(1) - limit, 0)
        self._window = self._window[:, math.ceil(excess / self._period) * self._period :]
        self._cache = KVCache()
        return self._read(self._window)

    def _read(self, uncached: Tensor) -> Tensor:
        return (self._net(uncached, self._cache) if self._use_cache else self._net(self._window))[:, -1]


def continue_prompt(
    net: nn.Module,
    prompt: Sequence[int],
    choose: Callable[[Tensor], int | None],
    context: int,
    use_cache: bool,
    period: int = 1,
) -> None:
    """Gives ``choose`` the next token's logits (vocab_size,) until it returns None."""
    decoder = Decoder(net, prompt, context, use_cache, period)
    while (token := choose(decoder.logits[0])) is not None:
        decoder.append([token])
