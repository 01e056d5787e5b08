"""Reads a split in the order of time. A block is stored by ticker, so it is cut into stretches of a bounded size."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .bars import LONGEST_CLOSE_MS
from .blocks import Block
from .cache import BlockArrays, BlockCache
from .features import WARM_UP_BARS

STRETCH_ROWS = 1 << 18
# A page that was read stays in resident memory until its map is closed, so the block is opened anew for each piece.
_PIECE_ROWS = 1 << 12
_SCANNED_ROWS = 1 << 20
_SAMPLES_PER_STRETCH = 8


class Quotes(NamedTuple):
    """Some bars, sorted by ticker and time. Each array is (bars,)."""

    ticker: np.ndarray
    time: np.ndarray
    open: np.ndarray
    close: np.ndarray
    #: The log returns from the close before to the open, and from the open to the close, without masked moves.
    overnight: np.ndarray
    session: np.ndarray
    is_masked: np.ndarray


class Piece(NamedTuple):
    bars: Quotes
    #: Whether enough bars precede each for a forecast, (bars,). The other two arrays have only those bars.
    has_window: np.ndarray
    #: (windows, lookback, features)
    features: np.ndarray
    #: (windows,)
    volatility: np.ndarray


class SplitWalk:
    """Yields stretches of time, oldest first. Each is an iterator of the pieces that hold all of its bars."""

    def __init__(self, blocks: Sequence[Block], cache: BlockCache) -> None:
        self.blocks = blocks
        self.cache = cache

    def tickers_at_start(self) -> list[str]:
        """Returns the tickers that had a bar shortly before the split."""
        block = self.blocks[0]
        recent = block.start - max(LONGEST_CLOSE_MS, 2 * block.settings.bar_ms)
        starts, _, stretch = self._runs(block, np.array([recent, block.start]))
        arrays = self.cache.open(block)
        return np.unique(arrays.names[arrays.ticker[starts[stretch == 0]]]).tolist()

    def __iter__(self) -> Iterator[Iterator[Piece]]:
        for block in self.blocks:
            cuts = self._cuts(block)
            starts, lengths, stretch = self._runs(block, cuts)
            for index in np.unique(stretch[stretch >= 0]):
                own_starts, own_lengths = starts[stretch == index], lengths[stretch == index]
                shifts = own_starts - (np.cumsum(own_lengths) - own_lengths)
                yield self._pieces(block, np.arange(own_lengths.sum()) + np.repeat(shifts, own_lengths))

    def _cuts(self, block: Block) -> np.ndarray:
        """Returns the times at which the block's stretches begin. They are quantiles of a sample of its bars."""
        first = max(block.start, min(shard.first for shard in block.shards))
        rows = len(self.cache.open(block).time)
        sample = np.random.default_rng(0).integers(max(rows, 1), size=rows // STRETCH_ROWS * _SAMPLES_PER_STRETCH)
        pieces = np.array_split(sample, len(sample) // 64 + 1)
        times = np.sort(np.concatenate([self.cache.open(block).time[piece] for piece in pieces]))
        return np.unique([first, *times[times > first][::_SAMPLES_PER_STRETCH]])

    def _runs(self, block: Block, cuts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the first row, the length and the stretch of each run of one ticker's rows that share a stretch."""
        runs = [np.zeros((3, 0), np.int64)]
        for low in range(0, len(self.cache.open(block).time), _SCANNED_ROWS):
            arrays, rows = self.cache.open(block), slice(low, low + _SCANNED_ROWS)
            stretch = np.searchsorted(cuts, arrays.time[rows], side="right") - 1
            starts = np.flatnonzero(np.diff(stretch, prepend=-2) | np.diff(arrays.ticker[rows], prepend=-1))
            runs.append(np.stack([low + starts, np.diff(starts, append=len(stretch)), stretch[starts]]))
        return tuple(np.concatenate(runs, axis=1))

    def _pieces(self, block: Block, rows: np.ndarray) -> Iterator[Piece]:
        for low in range(0, len(rows), _PIECE_ROWS):
            yield _piece(self.cache.open(block), rows[low : low + _PIECE_ROWS], block.settings.lookback)


def _piece(arrays: BlockArrays, rows: np.ndarray, lookback: int) -> Piece:
    ticker, log_close, before = arrays.ticker[rows], arrays.log_close[rows], (rows - 1).clip(0)
    session = arrays.open_to_close[rows].astype(np.float64)
    log_open = log_close - session
    is_first = (rows == 0) | (arrays.ticker[before] != ticker)
    is_masked = ~is_first & (arrays.breaks[rows] != arrays.breaks[before])
    # A jump and its rebound may both be masked, but what the rebound leaves of the jump is real.
    earlier = (rows - 2).clip(0)
    net, jump = log_close - arrays.log_close[earlier], arrays.log_close[before] - arrays.log_close[earlier]
    is_rebound = is_masked & (arrays.ticker[earlier] == ticker) & (arrays.breaks[before] != arrays.breaks[earlier])
    is_rebound &= np.abs(net) < np.abs(jump) / 2
    overnight = np.where(is_first | is_masked, 0, log_open - arrays.log_close[before])
    history_start = rows - (lookback - 1 + WARM_UP_BARS)
    has_window = (history_start >= 0) & (arrays.ticker[history_start.clip(0)] == ticker)
    window_rows = rows[has_window, None] + np.arange(1 - lookback, 1)
    bars = Quotes(
        ticker=arrays.names[ticker],
        time=arrays.time[rows],
        open=np.exp(log_open),
        close=np.exp(log_close),
        overnight=np.where(is_rebound, net, overnight),
        session=np.where(is_masked, 0, session),
        is_masked=is_masked,
    )
    return Piece(bars, has_window, arrays.features[window_rows], arrays.volatility[rows[has_window]])
