"""Compares the samples of runs on POP909 with the held-out pieces of the first run, and its NLL with a count model's.

python -m benchmarks.music_pop RUN...
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks import count_model
from benchmarks.setting import quiet
from litrig import workflows
from litrig.datamodules.tokens.music_vocabulary import START, MusicVocabulary
from litrig.workflows.music.composition import compose
from litrig.workflows.music.copying import longest_copies, training_shards
from litrig.workflows.music.takes import TICKS_PER_QUARTER, Grammar

#: POP909's time signatures are arbitrary, so a bar is four beats here, counted from a piece's first note.
BAR = 4 * TICKS_PER_QUARTER
BARS = 32
MAJOR_SCALES = [(tonic + np.array([0, 2, 4, 5, 7, 9, 11])) % 12 for tonic in range(12)]
COLUMNS = ("notes a bar", "pitch-class entropy", "in scale", "rhythmic consistency", "longest copy")
SAMPLES = 15


def opening(grammar, ids):
    """Returns the ids up to the end of the first ``BARS`` bars."""
    ids = np.asarray(ids, np.int64)
    ticks = grammar.ticks(ids)
    return ids[ticks < ticks[grammar.is_note[ids]][0] + BARS * BAR]


def entropy(classes):
    shares = np.unique(classes, return_counts=True)[1] / len(classes)
    return -(shares * np.log2(shares)).sum()


def shared_onsets(first, second):
    """The share of two bars' onsets that the other has too, give or take a step of the tokens."""
    near = np.abs(first[:, None] - second) <= 2
    return (near.any(0).sum() + near.any(1).sum()) / (len(first) + len(second))


def measures(grammar, ids):
    is_pitch = (grammar.kinds == "Pitch")[ids]
    classes = np.array([int(grammar.names[token].removeprefix("Pitch_")) % 12 for token in ids[is_pitch]])
    ticks = grammar.ticks(ids)[is_pitch]
    # Bars begin half a sixteenth early, so that a note that is a little early stays in its own.
    bars, places = np.divmod(ticks - ticks[0] + TICKS_PER_QUARTER // 8, BAR)
    onsets = [np.unique(places[bars == bar]) for bar in range(BARS)]
    return [
        len(classes) / BARS,
        np.mean([entropy(classes[bars == bar]) for bar in np.unique(bars)]),
        max(np.isin(classes, scale).mean() for scale in MAJOR_SCALES),
        np.mean([shared_onsets(*onsets[n : n + 2]) for n in range(BARS - 1) if len(onsets[n]) + len(onsets[n + 1])]),
    ]


def table(grammar, shards, pieces):
    """Returns the measures (pieces, columns)."""
    pieces = [opening(grammar, ids) for ids in pieces]
    return np.column_stack([[measures(grammar, ids) for ids in pieces], longest_copies(grammar, shards, pieces)])


def show(name, tables):
    """Prints the mean over pieces and its deviation; of several tables, the median of each."""
    means, deviations = (np.median([summary(one, axis=0) for one in tables], axis=0) for summary in (np.mean, np.std))
    cells = (
        f"{mean:.{n}f} ± {spread:.{n}f} |" for mean, spread, n in zip(means, deviations, (0, 2, 3, 2, 0), strict=True)
    )
    print(f"| {name} |", *cells, flush=True)


def count_model_loss(tokenizer, train, val):
    """The best order up to 5, trained in the eleven keys that the preset sees. Start tokens are not scored."""
    vocabulary, start = MusicVocabulary(tokenizer), tokenizer.vocabulary[START]
    train = np.concatenate([vocabulary.transposed(train, semitones) for semitones in range(-5, 6)])
    found = {order: count_model.probabilities(train, val, order, tokenizer.vocab_size) for order in (4, 5)}
    return min((-np.log(probabilities[val != start]).mean(), order) for order, probabilities in found.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", help="the first of music-pop")
    parser.add_argument("--top_p", type=float)
    args = parser.parse_args()
    quiet()
    print("| |", *(f"{name} |" for name in COLUMNS))
    for run in args.runs:
        model = workflows.load(run)
        grammar, shards = Grammar(model.tokenizer), training_shards(run, model.tokenizer)
        if run == args.runs[0]:
            val = np.fromfile(shards[0].path.with_name("val.bin"), "<u2").astype(np.int64)
            starts = np.flatnonzero(val == model.tokenizer.vocabulary[START])
            show("held-out pieces", [table(grammar, shards, np.split(val, starts[1:]))])
            baseline = count_model_loss(model.tokenizer, shards[0].map().astype(np.int64), val)
        # A sample's own bars may be a beat long, so it is drawn by time: enough for 33 bars at 45 beats a minute.
        takes = [compose(model, seed, SAMPLES, seconds=180, top_p=args.top_p) for seed in (1, 2, 3)]
        show(Path(run).name, [table(grammar, shards, [piece.ids for piece in pieces]) for pieces in takes])
    print(
        "Validation NLL {:.3f}; Kneser-Ney {:.3f}, of order {}".format(
            workflows.validate(args.runs[0])["val/loss"], *baseline
        )
    )


if __name__ == "__main__":
    main()
