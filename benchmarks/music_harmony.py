"""Harmonizes the sopranos of the JSB Chorales, and counts the faults of part-writing beside Bach's own.

python -m benchmarks.music_harmony Jsb16thSeparated.json RUN [--split valid] [--model_alone]
"""

import argparse
import json
import time
from itertools import combinations
from pathlib import Path

import numpy as np

from benchmarks.setting import quiet
from litrig import workflows
from litrig.workflows.music import harmony

#: The textbook ranges of alto, tenor and bass: G3 to D5, C3 to G4, and E2 to C4.
RANGES = ((55, 74), (48, 67), (40, 60))
COLUMNS = ("lower notes", "parallel fifths", "parallel octaves", "crossings", "out of range", "share of Bach's pitches")


def faults(pitches):
    """Counts in a chorale (sixteenths, 4), where -1 is a rest.

    Parallels are two voices that both move the same way from a perfect fifth, or an octave or unison, to another,
    compound ones included. A crossing begins where a voice comes to lie above the one over it.
    """
    sounds, moves = pitches >= 0, np.diff(pitches, axis=0)
    begins = sounds & np.vstack([np.ones((1, 4), bool), moves != 0])
    fifths = octaves = 0
    for upper, lower in combinations(range(4), 2):
        both = sounds[:, upper] & sounds[:, lower]
        interval = np.where(both, np.abs(pitches[:, upper] - pitches[:, lower]) % 12, -1)
        parallel = (moves[:, upper] * moves[:, lower] > 0) & (interval[1:] == interval[:-1])
        fifths += (parallel & (interval[1:] == 7)).sum()
        octaves += (parallel & (interval[1:] == 0)).sum()
    crossed = (pitches[:, 1:] > pitches[:, :-1]) & sounds[:, :-1]
    crossings = (np.diff(crossed.astype(int), axis=0, prepend=0) == 1).sum()
    low, high = np.array(RANGES).T
    outside = (begins[:, 1:] & ((pitches[:, 1:] < low) | (pitches[:, 1:] > high))).sum()
    return np.array([begins[:, 1:].sum(), fifths, octaves, crossings, outside])


def row(name, settings, chorales):
    """``settings`` has a list of chorales for each seed."""
    counts = np.array([sum(map(faults, pieces)) for pieces in settings])
    bachs = np.concatenate(chorales)[:, 1:]
    same = np.median([(np.concatenate(pieces)[:, 1:] == bachs).mean() for pieces in settings])
    print(f"| {name} |", *(f"{count:,.0f} |" for count in np.median(counts, axis=0)), f"{same:.2f} |", flush=True)
    if len(settings) > 1:
        print("By seed:", counts.tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chorales", help="Jsb16thSeparated.json of czhuang/JSB-Chorales-dataset on GitHub")
    parser.add_argument("run", help="a run of music-chorales")
    parser.add_argument("--split", default="test", choices=("valid", "test"))
    parser.add_argument("--pieces", type=int, help="only so many of the split's first")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--temperature", type=float, default=harmony.DEFAULT_TEMPERATURE)
    parser.add_argument("--particles", type=int, default=harmony.PARTICLES, help="1 writes without looking ahead")
    parser.add_argument("--model_alone", action="store_true", help="without the rule against parallels")
    args = parser.parse_args()
    quiet()
    model = workflows.load(args.run)
    chorales = [np.array(piece, int) for piece in json.loads(Path(args.chorales).read_text())[args.split]]
    chorales = chorales[: args.pieces]
    print("| |", *(f"{name} |" for name in COLUMNS))
    row("Bach", [chorales], chorales)
    began, options = time.process_time(), {"temperature": args.temperature, "particles": args.particles}
    options["avoids_parallels"] = not args.model_alone
    settings = [[harmony.harmonize(model, piece[:, 0], seed, **options) for piece in chorales] for seed in args.seeds]
    row(str(options), settings, chorales)
    print(f"{(time.process_time() - began) / len(chorales) / len(args.seeds):.1f} processor seconds a chorale")


if __name__ == "__main__":
    main()
