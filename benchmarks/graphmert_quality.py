"""`graphmert-small` on held-out files of the standard library: whole, with H-GAT off, and with the decay mask off.

python -m benchmarks.graphmert_quality
"""

import tempfile
from pathlib import Path

from benchmarks.setting import quiet, timed_fit
from litrig import workflows
from litrig.datamodules.prepare.demo import standard_library_files

VARIANTS = {"`graphmert-small`": {}, "H-GAT off": {"hgat": False}, "decay off": {"decay": False}}
COLUMNS = ("tail_hits@1", "tail_hits@10", "tail_mrr", "relation_accuracy", "relation_f1", "token_accuracy")


def print_row(name, results, rule=""):
    values = [results.get(f"test/{rule}{column}") for column in COLUMNS]
    print("|", " | ".join([name, *("" if value is None else f"{value:.3f}" for value in values)]), "|")


def main():
    quiet()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        workflows.prepare("graphs", standard_library_files(data), data, vocab_size=4096, test_fraction=0.1)
        print("| |", " | ".join(COLUMNS), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
        for number, (name, model) in enumerate(VARIANTS.items()):
            _, seconds = timed_fit("graphmert-small", Path(scratch, str(number)), model=model, data={"path": data})
            results = workflows.test(Path(scratch, str(number)))
            print_row(f"{name} ({seconds / 60:.0f} minutes)", results)
        print_row("most frequent", results, "frequent/")
        print_row("copy from the text", results, "copy/")


if __name__ == "__main__":
    main()
