"""The Music Transformer."""

from typing import Literal, Unpack

from torch import nn

from ..core.errors import require, require_positive
from .base import check_heads
from .causal_lm import CausalLM
from .nets.music import MusicNet
from .options import LanguageModelOptions


class MusicTransformer(CausalLM):
    """A language model of music events, with relative attention.

    Where the data fixes a ``period``, each position also gets an embedding of where in the beat it is.

    Args:
        layers: Number of blocks.
        heads: Attention heads in a block.
        width: Size of the residual stream.
        inner: Hidden size of the feed-forward layers; 4 x width by default.
        positions: relative is the paper's, by skewing; rotary is faster; absolute is a learned table.
        max_distance: Relative positions further back than this share one embedding; half the context by default.
        recent_tokens: Each position also gets embeddings of this many earlier tokens, one table for each distance.
        dropout: Dropout on embeddings and block outputs.
        convolution: Above 0, attention and the feed-forward layers see their input through a causal depthwise
            convolution of this length.
        value_embeddings_every: Above 0, every so many blocks add an embedding of the token to attention's values.
        attention_gate: Scale each head's output by a learned function of the token's state.
        voice_leading: For chorales: read and predict intervals as well as pitches, and look up what followed the most
            similar earlier passage in the window.
    """

    raw_data = "midi"
    usage_example = "litrig generate FOLDER --out piece.mid"
    architecture_settings = ("heads", "positions")
    net: MusicNet

    def __init__(
        self,
        layers: int = 6,
        heads: int = 8,
        width: int = 512,
        inner: int | None = None,
        positions: Literal["relative", "rotary", "absolute"] = "relative",
        max_distance: int | None = None,
        recent_tokens: int = 0,
        dropout: float = 0.0,
        convolution: int = 0,
        value_embeddings_every: int = 0,
        attention_gate: bool = False,
        voice_leading: bool = False,
        **kwargs: Unpack[LanguageModelOptions],
    ) -> None:
        super().__init__(**kwargs)
        require(
            positions in ("relative", "rotary", "absolute"), "--model.positions must be relative, rotary or absolute."
        )
        require_positive("model.", layers=layers, inner=inner, max_distance=max_distance)
        require(recent_tokens >= 0, "--model.recent_tokens must not be negative.")
        require(self.period > 1 or not voice_leading, "--model.voice_leading is for chorales. Set it to false.")
        check_heads(width, heads, rotary=True)
        self.net = MusicNet(
            self.vocab_size,
            self.context,
            layers,
            heads,
            width,
            inner or 4 * width,
            positions,
            max_distance or self.context // 2,
            self.period,
            recent_tokens,
            dropout,
            recompute=self.hparams["activation_checkpointing"],
            extras=self.block_extras(convolution, value_embeddings_every, attention_gate),
            voice_leading=voice_leading,
        )

    def output_heads(self) -> list[nn.Module]:
        return [self.net.head] if self.net.voice_leading is None else [self.net.head, self.net.voice_leading.head]
