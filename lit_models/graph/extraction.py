"""The losses of extraction, and the search for a text's triples."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.triples import Extracted, name_key
from ...core.triples.encoding import EncodedPassage
from ...core.triples.lexicon import Lexicon
from ..nets.extraction_heads import query_batch
from ..nets.graph_heads import GraphMERTNet
from ..nets.graphmert import take_rows

#: The most mentions that are paired in one text. It has 126 roots.
_MAX_MENTIONS = 48
#: Bounds the memory of the pairs' logits, each of which has every relation.
_PAIRS_AT_ONCE = 20_000


def _encode(net: GraphMERTNet, tokens: Tensor, mentions: Tensor, mask_token: int) -> tuple[Tensor, Tensor]:
    """Returns the states of the texts (texts, n, width) and of the mentions' queries (texts, m, width)."""
    batch = query_batch(tokens, mentions, mask_token, masked_relation=net.encoder.relations.num_embeddings - 1)
    text, queries = take_rows(net(batch), batch["grid"]).split([tokens.size(1), mentions.size(1)], dim=1)
    return text, queries


def _possible_mentions(edges: Tensor) -> Tensor:
    """Says which runs (texts, first root, last root) begin and end where a mention can."""
    return (edges[:, :, None, 0] & edges[:, None, :, 1]).triu()


def _real_pairs(mentions: Tensor) -> Tensor:
    is_real = mentions[..., 0] >= 0
    is_other = ~torch.eye(mentions.size(1), dtype=torch.bool, device=mentions.device)
    return is_real[:, :, None] & is_real[:, None] & is_other


def extraction_losses(net: GraphMERTNet, batch: Mapping[str, Tensor], mask_token: int) -> dict[str, Tensor]:
    """Returns ``mention_loss`` and ``pair_loss`` of each passage (passages,). The pairs are of the true mentions."""
    assert net.extraction is not None
    tokens, mentions = batch["passage_tokens"], batch["mentions"]
    text, queries = _encode(net, tokens, mentions, mask_token)

    logits = net.extraction.mentions(text)
    is_mention = torch.zeros_like(logits)
    # Padding lands on the last root, which closes a text or pads it, and so is no possible mention.
    is_mention[torch.arange(len(tokens), device=tokens.device)[:, None], mentions[..., 0], mentions[..., 1]] = 1
    mention_losses = F.binary_cross_entropy_with_logits(logits, is_mention, reduction="none")

    logits = net.extraction.pairs(text, tokens >= 0, queries, mentions)
    targets = torch.zeros_like(logits)
    targets[batch["links"].unbind(1)] = 1
    targets[..., -1] = ~targets.any(-1)
    # Several relations of one pair share its probability.
    pair_losses = -(logits.log_softmax(-1) * targets).sum(-1) / targets.sum(-1)
    return {
        "mention_loss": (mention_losses * _possible_mentions(batch["passage_edges"])).sum((1, 2)),
        "pair_loss": (pair_losses * _real_pairs(mentions)).sum((1, 2)),
    }


def _likely_mentions(
    net: GraphMERTNet, tokens: Tensor, edges: Tensor, mask_token: int, threshold: float
) -> tuple[Tensor, Tensor]:
    """Returns the mentions (texts, m, 2) that reach the threshold, padded with -1, and their probabilities."""
    assert net.extraction is not None
    text, _ = _encode(net, tokens, tokens.new_zeros(len(tokens), 0, 2), mask_token)
    probabilities = (net.extraction.mentions(text).sigmoid() * _possible_mentions(edges)).flatten(1)
    is_likely = (probabilities >= threshold) & (probabilities > 0)
    probabilities, runs = (probabilities * is_likely).topk(int(is_likely.sum(1).max().clamp(1, _MAX_MENTIONS)))
    mentions = torch.stack([runs // tokens.size(1), runs % tokens.size(1)], dim=-1)
    return mentions.masked_fill(probabilities[..., None] == 0, -1), probabilities


@torch.no_grad()
def find_triples(
    net: GraphMERTNet,
    passages: Sequence[EncodedPassage],
    batch: Mapping[str, Tensor],
    mask_token: int,
    lexicon: Lexicon,
    threshold: float,
) -> list[list[Extracted]]:
    """Returns each passage's triples, likeliest first. ``batch`` has the passages' tokens and edges.

    A triple's probability is that of its head's mention, times that of its tail's, times that of its relation.
    """
    assert net.extraction is not None
    tokens = batch["passage_tokens"]
    mentions, of_mention = _likely_mentions(net, tokens, batch["passage_edges"], mask_token, threshold)
    text, queries = _encode(net, tokens, mentions, mask_token)
    found = []
    for rows in torch.arange(len(tokens)).split(max(1, _PAIRS_AT_ONCE // mentions.size(1) ** 2)):
        of_relation = net.extraction.pairs(text[rows], tokens[rows] >= 0, queries[rows], mentions[rows]).softmax(-1)
        of_pair = of_mention[rows, :, None] * of_mention[rows, None] * _real_pairs(mentions[rows])
        for row, probabilities in zip(rows.tolist(), of_pair[..., None] * of_relation[..., :-1], strict=True):
            found.append(_named(passages[row], mentions[row].tolist(), probabilities, lexicon, threshold))
    return found


def _named(
    passage: EncodedPassage, mentions: list[list[int]], probabilities: Tensor, lexicon: Lexicon, threshold: float
) -> list[Extracted]:
    """Names the triples of one passage, given their probabilities (head, tail, relation). Each comes once."""
    is_kept = (probabilities >= threshold) & (probabilities > 0)
    kept = zip(probabilities[is_kept].tolist(), is_kept.nonzero().tolist(), strict=True)
    key = str if lexicon.is_code else name_key
    triples: dict[tuple[str, int, str], Extracted] = {}
    for probability, (head, tail, relation) in sorted(kept, reverse=True):
        head_span, tail_span = passage.characters_of(*mentions[head]), passage.characters_of(*mentions[tail])
        head_name = lexicon.name(passage.text[slice(*head_span)])
        tail_name = lexicon.name(passage.text[slice(*tail_span)], tail_of=relation)
        triple = Extracted(head_name, lexicon.relations[relation], tail_name, probability, head_span, tail_span)
        triples.setdefault((key(head_name), relation, key(tail_name)), triple)
    return list(triples.values())
