"""The Music Transformer: the modern decoder, with a choice of positions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .gpt import Block, GPTNet
from .layers import Extras, KVCache
from .voice_leading import VoiceLeading, find_cues


class RelativeScores(nn.Module):
    """Computes relative attention's bias S[i, j] = query[i] . E[i - j] (Huang et al. 2018).

    E is a table with an embedding for each distance. Distances past its end share its last row.
    """

    def __init__(self, heads: int, head_width: int, max_distance: int) -> None:
        super().__init__()
        self.heads = heads
        self.max_distance = max_distance
        self.table = nn.Embedding(max_distance + 1, heads * head_width)
        nn.init.zeros_(self.table.weight)

    def forward(self, query: Tensor, keys: int) -> Tensor:
        """Returns S (batch, heads, queries, keys) for a sequence's last queries (batch, heads, queries, head_width).

        The entries for keys after their query mean nothing, and the causal mask has to hide them.
        """
        queries = query.size(2)
        distances = torch.arange(keys, -1, -1, device=query.device).clamp_max(self.max_distance)
        by_distance = query @ self.table(distances).view(keys + 1, self.heads, -1).permute(1, 2, 0)
        # The paper's skew: reading rows of keys + 1 entries as rows of keys shifts each row by one more than the last,
        # which turns an index by distance into an index by key.
        return by_distance.flatten(2)[..., queries:].unflatten(2, (queries, keys))


class MusicNet(GPTNet):
    """Predicts each next music event. :class:`~..music.MusicTransformer` explains the arguments."""

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int,
        heads: int,
        width: int,
        inner: int,
        positions: str,
        max_distance: int,
        period: int,
        recent_tokens: int,
        dropout: float,
        recompute: bool,
        extras: Extras | None = None,
        voice_leading: bool = False,
    ) -> None:
        super().__init__(
            vocab_size,
            context,
            layers,
            heads,
            width,
            inner,
            modern=True,
            bias=False,
            dropout=dropout,
            recompute=recompute,
            extras=extras,
        )
        self.period = period
        self.recent_tokens = recent_tokens
        self.positions = nn.Embedding(context, width) if positions == "absolute" else None
        #: Embeds the position within the beat.
        self.places = nn.Embedding(period, width) if period > 1 else None
        #: Embeds each pair of an earlier token and its distance.
        self.recent = None
        if recent_tokens:
            self.recent = nn.Embedding(recent_tokens * (vocab_size + 1), width)
            nn.init.normal_(self.recent.weight, std=recent_tokens**-0.5)
        self.voice_leading = VoiceLeading(width, vocab_size) if voice_leading else None
        # A CPU has fused kernels for LayerNorm and not for RMSNorm, and for attention only without dropout.
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        for block in [module for module in self.blocks if isinstance(module, Block)]:
            block.attention_norm = self.norm
            block.mlp_norm = self.norm
            attention = block.attention
            attention.normalize = F.layer_norm
            attention.dropout = 0.0
            if positions != "rotary":
                attention.rotary = None
            if positions == "relative":
                attention.relative = RelativeScores(heads, width // heads, max_distance)

    def forward(self, tokens: Tensor, cache: KVCache | None = None, before_head: bool = False) -> Tensor:
        if self.voice_leading is None:
            return super().forward(tokens, cache, before_head)
        history = tokens if cache is None else cache.advance(tokens)
        start = history.size(1) - tokens.size(1)
        cues = find_cues(history, start, self.period)
        states = self.through_blocks(self.embed(history, start) + self.voice_leading.embed(cues), tokens, start, cache)
        return states if before_head else self.head(states) + self.voice_leading.logits(states, cues)

    def embed(self, history: Tensor, start: int) -> Tensor:
        """Adds the embeddings of the position in the beat, and of the recent tokens, to GPT's."""
        x = super().embed(history, start)
        if self.places is not None:
            x = x + self.places(torch.arange(start, history.size(1), device=x.device) % self.places.num_embeddings)
        if self.recent is not None:
            # (batch, time, recent_tokens). Ids are raised by one, so that 0 can stand for what lies before the first.
            earlier = F.pad(history[:, :-1] + 1, (self.recent_tokens, 0)).unfold(1, self.recent_tokens, 1)[:, start:]
            rows = earlier * self.recent_tokens + torch.arange(self.recent_tokens, device=x.device)
            x = x + F.embedding_bag(rows.flatten(0, 1), self.recent.weight, mode="sum").view_as(x)
        return x
