"""Computes the probability of a whole tail, and searches for the likeliest tails."""

import torch
from torch import Tensor

from ...core.chain_graph import LEAVES, RANKED
from ...core.tokenizer import IGNORE
from ..nets.graph_heads import GraphMERTNet, MaskedTails, TailHead

#: Bounds the search's memory, since each beam has a probability for every token of the vocabulary.
_BEAMS_AT_ONCE = 320
#: Keeps the logarithm finite.
_MIN_PROBABILITY = 1e-30


def tail_losses(net: GraphMERTNet, tails: MaskedTails, targets: Tensor) -> Tensor:
    """Returns the negative log-likelihood (n,) of whole tails (n, 7) that are padded with -100.

    It covers each of a tail's tokens, and the stop after the last.
    """
    positions = torch.arange(LEAVES, device=targets.device)
    is_token = targets != IGNORE
    previous_tokens = targets.clamp_min(0).roll(1, 1)
    step = net.continue_tails(tails, previous_tokens, positions)

    # Logits over the vocabulary are costly, so they are computed only where a tail has a token.
    scored = is_token.flatten().nonzero()[:, 0]
    logits = net.vocabulary_logits(step.states.flatten(0, 1).index_select(0, scored))
    from_vocabulary = logits.softmax(-1).gather(1, targets.flatten()[scored, None])[:, 0]
    probabilities = step.choices.new_zeros(targets.numel()).index_copy(0, scored, from_vocabulary).view_as(targets)
    probabilities = probabilities * step.choices[..., TailHead.VOCABULARY]
    if step.pointer is not None:
        from_text = (step.pointer * (tails.text_tokens[:, None] == targets[..., None])).sum(-1)
        probabilities = probabilities + from_text * step.choices[..., TailHead.COPY]

    is_stop = positions == is_token.sum(1, keepdim=True)
    probabilities = torch.where(is_token, probabilities, torch.where(is_stop, step.choices[..., TailHead.STOP], 1))
    return -(probabilities + _MIN_PROBABILITY).log().sum(1)


@torch.no_grad()
def likeliest_tails(
    net: GraphMERTNet, tails: MaskedTails, banned_ids: list[int], count: int = RANKED
) -> tuple[Tensor, Tensor]:
    """Returns the likeliest completions of n masked tails, best first, from a beam search of width ``count``.

    They come as tokens (n, count, 7), padded with -100, and probabilities (n, count).
    """
    chunks = torch.arange(len(tails), device=tails.leaf_states.device).split(max(1, _BEAMS_AT_ONCE // count))
    results = [_beam_search(net, tails[rows], banned_ids, count) for rows in chunks]
    tokens, probabilities = zip(*results, strict=True)
    return torch.cat(tokens), torch.cat(probabilities)


def _beam_search(net: GraphMERTNet, tails: MaskedTails, banned_ids: list[int], count: int) -> tuple[Tensor, Tensor]:
    device = tails.leaf_states.device
    # The best finished completions of each tail.
    best = torch.full((len(tails), count, LEAVES), IGNORE, device=device)
    best_probabilities = torch.zeros(len(tails), count, dtype=torch.float32, device=device)
    # The tails whose search goes on, and their unfinished completions (active, beams, 7): at first one empty beam.
    active = torch.arange(len(tails), device=device)
    beams = best[:, :1].clone()
    beam_probabilities = best_probabilities.new_ones(len(tails), 1)

    def keep_best(finished: Tensor, probabilities: Tensor) -> None:
        best_probabilities[active], kept = torch.cat([best_probabilities[active], probabilities], dim=1).topk(count)
        best[active] = torch.cat([best[active], finished], dim=1).take_along_dim(kept[..., None], dim=1)

    for position in range(LEAVES):
        lengths = torch.full((beams.size(1),), position, device=device)
        step = net.continue_tails(tails[active], beams[..., position - 1].clamp_min(0), lengths)
        choices = step.choices * beam_probabilities[..., None]
        keep_best(beams, choices[..., TailHead.STOP])

        # A completion is never likelier than its prefix, so a search ends once all its beams are beaten.
        can_improve = choices[..., TailHead.VOCABULARY :].sum(-1).amax(1) > best_probabilities[active, -1]
        active = active[can_improve]
        beams = beams[can_improve]
        choices = choices[can_improve]

        # (active, beams, vocab_size): the probability of each beam with each next token.
        extended = net.vocabulary_logits(step.states[can_improve]).softmax(-1)
        extended.mul_(choices[..., TailHead.VOCABULARY, None])
        if step.pointer is not None:
            copied = step.pointer[can_improve] * choices[..., TailHead.COPY, None]
            extended.scatter_add_(2, tails.text_tokens[active, None].expand_as(copied), copied)
        extended[..., banned_ids] = 0

        vocab_size = extended.size(2)
        beam_probabilities, chosen = extended.flatten(1).topk(min(count, vocab_size))
        beams = beams.take_along_dim(chosen[..., None] // vocab_size, dim=1)
        beams[..., position] = chosen % vocab_size
    keep_best(beams, beam_probabilities)
    return best, best_probabilities
