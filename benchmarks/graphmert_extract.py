"""`graphmert-extract` on Text2KGBench's WebNLG split: whole, with H-GAT off, and with the decay mask off.

python -m benchmarks.graphmert_extract webnlg/ [--ablate]
"""

import argparse
import json
import random
import re
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.setting import quiet, timed_fit
from litrig import workflows

VARIANTS = {"whole": {}, "hgat-off": {"hgat": False}, "decay-off": {"decay": False}}
#: A run that is short enough for three seeds of each variant.
SHORT = {"pretrained": "sentence-transformers/all-MiniLM-L6-v2"}, {"max_steps": 180, "val_check_interval": 180}


def read_domains(folder):
    """Returns each file's sentences, as pairs of the text and the list of its triples."""
    domains = {}
    for path in sorted(Path(folder).glob("*.jsonl")):
        records = map(json.loads, path.read_text(encoding="utf-8").splitlines())
        domains[path] = [(one["sent"], [(t["sub"], t["rel"], t["obj"]) for t in one["triples"]]) for one in records]
    return domains


def plain(text):
    return re.sub(r"[_\s]+", "", text).lower()


def as_set(triples):
    return {tuple(map(plain, triple)) for triple in triples}


def f1(found, true):
    return 2 * len(found & true) / (len(found) + len(true))


def scores(domains, found):
    """Returns F1 by the published rule, and with nothing ignored: averaged over sentences, and over all triples.

    ``found`` has the triples of each file and line.
    """
    published, strict = [], []
    all_found, all_true = set(), set()
    for path, sentences in domains.items():
        pairs = [(as_set(found[path, line]), as_set(true)) for line, (_, true) in enumerate(sentences, start=1)]
        published.append(
            mean(f1({one for one in ours if one[1] in {t[1] for t in true}}, true) for ours, true in pairs)
        )
        strict.append(mean(f1(ours, true) for ours, true in pairs))
        all_found |= {(path, line, triple) for line, (ours, _) in enumerate(pairs) for triple in ours}
        all_true |= {(path, line, triple) for line, (_, true) in enumerate(pairs) for triple in true}
    return mean(published), mean(strict), f1(all_found, all_true)


def by_rule(domains, rule):
    return {
        (path, line): rule(text, true)
        for path, sentences in domains.items()
        for line, (text, true) in enumerate(sentences, start=1)
    }


def most_similar_sentence(training):
    def words(text):
        return set(re.findall(r"\w+", text.lower()))

    known = [(words(text), triples) for sentences in training.values() for text, triples in sentences]

    def rule(text, _):
        own = words(text)
        return max(known, key=lambda pair: len(own & pair[0]) / len(own | pair[0]))[1]

    return rule


def word_for_word(text, true):
    return [triple for triple in true if plain(triple[0]) in plain(text) and plain(triple[2]) in plain(text)]


def extracted(run, domains):
    """Runs `litrig extract` at the run's own threshold, and with no --relations."""
    found = defaultdict(list)
    for row in workflows.extract(run, list(domains)):
        found[Path(row["source"]).expanduser().resolve(), row["line"]].append(
            (row["head"], row["relation"], row["tail"])
        )
    return found


def in_paragraphs(run, domains, size, scratch):
    """Returns the strict F1 of distinct triples, when each paragraph has this many random sentences of one domain."""
    paragraphs = []
    for sentences in domains.values():
        shuffled = random.Random(0).sample(sentences, len(sentences))
        paragraphs += [shuffled[start : start + size] for start in range(0, len(shuffled), size)]
    path = Path(scratch, "paragraphs.txt")
    path.write_text("\n\n".join(" ".join(" ".join(text.split()) for text, _ in one) for one in paragraphs), "utf-8")
    rows = workflows.extract(run, path)
    found = as_set((str(row["line"] // 2), row["head"], row["relation"], row["tail"]) for row in rows)
    true = as_set((str(n), *triple) for n, one in enumerate(paragraphs) for _, triples in one for triple in triples)
    return f1(found, true)


def trained(run, folder, seed, model, trainer):
    """Trains a run, unless an earlier call has, and returns the processor minutes that it took."""
    record = run.with_suffix(".minutes")
    if not record.exists():
        began = time.process_time()
        timed_fit("graphmert-extract", run, trainer, model=model, data={"path": folder}, seed_everything=seed)
        record.write_text(str((time.process_time() - began) / 60))
    return float(record.read_text())


def print_row(name, values):
    print("|", " | ".join([name, *(f"{value:.3f}" for value in values)]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="with train/ and test/, which have a JSON Lines file for each domain")
    parser.add_argument("--ablate", nargs="*", choices=VARIANTS, help="train short runs of these variants, or of all")
    parser.add_argument("--runs", help="keep the runs in this folder, and score those that it has")
    options = parser.parse_args()
    torch.set_num_threads(1)
    quiet()
    folder = Path(options.folder).resolve()
    domains = read_domains(folder / "test")
    print("| | published rule | strict, by sentence | strict, by triple |\n|---|---|---|---|")
    copying = most_similar_sentence(read_domains(folder / "train"))
    print_row("copy the most similar training sentence", scores(domains, by_rule(domains, copying)))
    print_row("every true triple that stands word for word", scores(domains, by_rule(domains, word_for_word)))

    with tempfile.TemporaryDirectory() as scratch:
        if options.ablate is None:
            plans = {"graphmert-extract": ([0], {}, {})}
        else:
            plans = {name: ([1, 2, 3], SHORT[0] | VARIANTS[name], SHORT[1]) for name in options.ablate or VARIANTS}
        for name, (seeds, model, trainer) in plans.items():
            runs = {seed: Path(options.runs or scratch, f"{name}-{seed}") for seed in seeds}
            minutes = [trained(run, folder / "train", seed, model, trainer) for seed, run in runs.items()]
            results = [scores(domains, extracted(run, domains)) for run in runs.values()]
            each = ", ".join(f"{result[0]:.3f}" for result in results)
            print_row(
                f"{name} ({median(minutes):.0f} processor minutes; {each})", map(median, zip(*results, strict=True))
            )
        if options.ablate is None:
            print(f"Four to a paragraph, strict by triple: {in_paragraphs(runs[0], domains, 4, scratch):.3f}")


if __name__ == "__main__":
    main()
