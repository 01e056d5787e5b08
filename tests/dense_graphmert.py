"""GraphMERT written out from its formulas, over all 1,024 slots and with logits for every one of them."""

import torch
from torch.nn import functional as F

SLOT = torch.arange(1024)
IS_LEAF = SLOT >= 128
ROOT = torch.where(IS_LEAF, (SLOT - 128) // 7, SLOT)


def densified(batch):
    """A batch of live slots, scattered over (graphs, 1024)."""
    graphs, graph = len(batch["grid"]), batch["cells"] // batch["grid"].size(1)

    def spread(values, rows=slice(None), empty=-100):
        dense = torch.full((graphs, 1024, *values.shape[1:]), empty)
        dense[graph[rows], batch["slots"][rows]] = values
        return dense

    leaves = batch["slots"] >= 128
    return {
        "tokens": spread(batch["tokens"], empty=1),
        "live": spread(batch["tokens"]) >= 0,
        "tails": spread(batch["tails"], empty=-1),
        "relations": spread(batch["relations"], leaves),
        "heads": spread(torch.where(batch["heads"] < 0, -1, batch["slots"][batch["heads"]]), leaves, -1),
        "mlm": spread(batch["mlm_targets"], batch["mlm_rows"]),
        "mnm": spread(batch["relation_targets"], batch["relation_rows"]),
    }


def dense_states(encoder, dense):
    words = encoder.embedding(dense["tokens"])
    fused = torch.zeros_like(words)
    for relation, (matrix, scorer) in enumerate(zip(encoder.hgat.maps, encoder.hgat.scorers, strict=True)):
        graph, slot = (dense["relations"] == relation).nonzero().T
        places = dense["heads"][graph, slot]
        leaf, heads = words[graph, slot] @ matrix.T, words[graph[:, None], places] @ matrix.T
        scores = F.leaky_relu(torch.cat([leaf[:, None].expand_as(heads), heads], -1) @ scorer.flatten(), 0.2)
        shares = scores.masked_fill(places < 0, -torch.inf).softmax(-1)
        fused[graph, slot] = (shares[..., None] * heads).sum(1) + encoder.relations.weight[relation]
    x = encoder.norm(words + fused + encoder.positions(ROOT) + encoder.places((SLOT - 128) % 7) * IS_LEAF[:, None])

    distance = (ROOT[:, None] - ROOT).abs() + IS_LEAF[:, None].long() + IS_LEAF.long()
    one_tail = (dense["tails"][:, :, None] == dense["tails"][:, None]) & (dense["tails"][:, None] >= 0)
    distance = torch.where(one_tail, 1, distance) * (SLOT[:, None] != SLOT)
    decay = 1 + encoder.decay.gate * (0.6 ** F.gelu(distance.to(x.dtype).sqrt() - encoder.decay.offset) - 1)
    for block in encoder.blocks:
        query, key, value = block.qkv(x).unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / query.size(-1) ** 0.5 * decay[:, None]
        mixed = scores.masked_fill(~dense["live"][:, None, None], -torch.inf).softmax(-1) @ value
        x = block.attention_norm(x + block.out(mixed.transpose(1, 2).flatten(2)))
        x = block.mlp_norm(x + block.down(F.gelu(block.up(x))))
    return x


def dense_mlm_loss(net, states, dense):
    logits = F.linear(net.token_head(states), net.encoder.embedding.weight, net.token_bias)
    return F.cross_entropy(logits.flatten(0, 1), dense["mlm"].flatten())


def dense_relation_loss(net, states, dense):
    return F.cross_entropy(net.relation_head(states).flatten(0, 1), dense["mnm"].flatten())
