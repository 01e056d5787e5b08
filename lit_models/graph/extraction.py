"""The losses of extraction, and the search for a text's triples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.triples import Extracted
from ...core.triples.encoding import EncodedPassage
from ...core.triples.lexicon import Lexicon
from ..nets.extraction_heads import query_batch
from ..nets.graph_heads import GraphMERTNet
from ..nets.graphmert import take_rows

#: The most mentions that are paired in one text. It has 126 roots.
_MAX_MENTIONS = 48
#: Bounds the memory of the pairs' logits, each of which has every relation.
_PAIRS_AT_ONCE = 20_000


class _Link(NamedTuple):
    """A triple before it has names. The head and the tail are each a first and a last root."""

    head: list[int]
    relation: int
    tail: list[int]
    probability: float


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
    as_written: bool = False,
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
            links = _links(mentions[row].tolist(), probabilities, threshold)
            found.append(_named(passages[row], links, lexicon, as_written))
    return found


def _overlap(one: list[int], other: list[int]) -> bool:
    return one[0] <= other[1] and other[0] <= one[1]


def _links(mentions: list[list[int]], probabilities: Tensor, threshold: float) -> Iterator[_Link]:
    """Yields the triples of one passage, likeliest first, given their probabilities (head, tail, relation).

    Of two that differ only in where a mention starts or ends, as "Admiral Byrd" and "Byrd" do, the likelier is kept.
    """
    is_likely = (probabilities >= threshold) & (probabilities > 0)
    likely = zip(probabilities[is_likely].tolist(), is_likely.nonzero().tolist(), strict=True)
    kept: dict[int, list[_Link]] = defaultdict(list)
    for probability, (head, tail, relation) in sorted(likely, reverse=True):
        link = _Link(mentions[head], relation, mentions[tail], probability)
        if not any(_overlap(link.head, other.head) and _overlap(link.tail, other.tail) for other in kept[relation]):
            kept[relation].append(link)
            yield link


def _named(passage: EncodedPassage, links: Iterable[_Link], lexicon: Lexicon, as_written: bool) -> list[Extracted]:
    """Names the triples of one passage. Each comes once."""
    key = lexicon.key
    triples: dict[tuple[str, int, str], Extracted] = {}
    for link in links:
        spans = passage.characters_of(*link.head), passage.characters_of(*link.tail)
        head, tail = (" ".join(passage.text[start:end].split()) for start, end in spans)
        if not as_written:
            head, tail = lexicon.name(head), lexicon.name(tail, tail_of=link.relation)
        # A function may call itself, but in text two mentions of one name state nothing of each other.
        if lexicon.is_code or key(head) != key(tail):
            triple = Extracted(head, lexicon.relations[link.relation], tail, link.probability, *spans)
            triples.setdefault((key(head), link.relation, key(tail)), triple)
    return list(triples.values())
