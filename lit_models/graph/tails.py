"""The probability of a whole tail, and the search for the likeliest ones."""

import torch
from torch import Tensor

from ...core.chain_graph import LEAVES, RANKED
from ...core.tokenizer import IGNORE
from ..nets.graph_heads import GraphMERTNet, HiddenTails, TailHead

_BEAMS_AT_ONCE = 320
_LEAST_CHANCE = 1e-30


def tail_losses(net: GraphMERTNet, tails: HiddenTails, targets: Tensor) -> Tensor:
    """Nats (n,) of tails (n, 7) that are padded with -100: their tokens, and the stop after the last."""
    places, is_token = torch.arange(LEAVES, device=targets.device), targets != IGNORE
    states, choices, pointed = net.continue_tails(tails, targets.clamp_min(0).roll(1, 1), places)
    cells = is_token.flatten().nonzero()[:, 0]
    logits = net.vocabulary_logits(states.flatten(0, 1).index_select(0, cells))
    from_vocabulary = logits.softmax(-1).gather(1, targets.flatten()[cells, None])[:, 0]
    chances = choices.new_zeros(targets.numel()).index_copy(0, cells, from_vocabulary).view_as(targets)
    chances = chances * choices[..., TailHead.VOCABULARY]
    if pointed is not None:
        chances = chances + (pointed * (tails.tokens[:, None] == targets[..., None])).sum(-1) * choices[..., -1]
    is_stop = places == is_token.sum(1, keepdim=True)
    chances = torch.where(is_token, chances, torch.where(is_stop, choices[..., TailHead.STOP], 1))
    return -(chances + _LEAST_CHANCE).log().sum(1)


@torch.no_grad()
def likeliest_tails(
    net: GraphMERTNet, tails: HiddenTails, special: list[int], count: int = RANKED
) -> tuple[Tensor, Tensor]:
    """By a beam search of that width: tokens (n, count, 7), padded with -100, and chances (n, count), best first."""
    parts = torch.arange(len(tails.leaf), device=tails.leaf.device).split(max(1, _BEAMS_AT_ONCE // count))
    tokens, chances = zip(*(_search(net, tails[rows], special, count) for rows in parts), strict=True)
    return torch.cat(tokens), torch.cat(chances)


def _search(net: GraphMERTNet, tails: HiddenTails, special: list[int], count: int) -> tuple[Tensor, Tensor]:
    device, rows = tails.leaf.device, torch.arange(len(tails.leaf), device=tails.leaf.device)
    best = torch.full((len(rows), count, LEAVES), IGNORE, device=device)
    best_chances = torch.zeros(len(rows), count, dtype=torch.float32, device=device)
    beams, chances = best[:, :1].clone(), best_chances.new_ones(len(rows), 1)

    def finish(beams: Tensor, chances: Tensor) -> None:
        best_chances[rows], kept = torch.cat([best_chances[rows], chances], dim=1).topk(count)
        best[rows] = torch.cat([best[rows], beams], dim=1).take_along_dim(kept[..., None], dim=1)

    for place in range(LEAVES):
        places = torch.full((beams.size(1),), place, device=device)
        states, choices, pointed = net.continue_tails(tails[rows], beams[..., place - 1].clamp_min(0), places)
        choices = choices * chances[..., None]
        finish(beams, choices[..., TailHead.STOP])
        # A longer tail is never likelier than its beginning, so a search whose beams are all beaten is over.
        is_open = choices[..., TailHead.VOCABULARY :].sum(-1).amax(1) > best_chances[rows, -1]
        rows, beams, choices = rows[is_open], beams[is_open], choices[is_open]
        following = net.vocabulary_logits(states[is_open]).softmax(-1).mul_(choices[..., TailHead.VOCABULARY, None])
        if pointed is not None:
            copied = pointed[is_open] * choices[..., TailHead.COPY, None]
            following.scatter_add_(2, tails.tokens[rows, None].expand_as(copied), copied)
        following[..., special] = 0
        chances, chosen = following.flatten(1).topk(min(count, following.size(2)))
        beams = beams.take_along_dim(chosen[..., None] // following.size(2), dim=1)
        beams[..., place] = chosen % following.size(2)
    finish(beams, chances)
    return best, best_chances
