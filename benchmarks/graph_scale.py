"""How the time of `prepare graphs` grows with a synthetic text and its table of triples.

python -m benchmarks.graph_scale
"""

import contextlib
import io
import random
import tempfile
import time
from pathlib import Path

from benchmarks.setting import quiet
from litrig import workflows

SENTENCES = (500, 5_000, 50_000)


def write_corpus(folder, sentences):
    """One file of text, and a table with a triple for each sentence. Ten sentences share a head."""
    draw = random.Random(0)
    names = ["".join(draw.choices("aeiouklmnrst", k=7)).title() for _ in range(sentences // 10)]
    triples = [(draw.choice(names), draw.choice(["knows", "pays", "visits"]), draw.choice(names)) for _ in names * 10]
    folder.mkdir()
    (folder / "text.txt").write_text("\n".join(f"They say that {' '.join(triple)} every week." for triple in triples))
    (folder / "triples.csv").write_text("\n".join(map(",".join, [("head", "relation", "tail"), *triples])))


def processor_seconds(folder):
    began = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        workflows.prepare("graphs", folder / "text.txt", folder / "graphs", triples=folder / "triples.csv")
    return time.process_time() - began


def main():
    quiet()
    print("| sentences | processor seconds | times the row above |\n|---|---|---|")
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        for number, sentences in enumerate((SENTENCES[0], *SENTENCES)):
            write_corpus(Path(scratch, str(number)), sentences)
            seconds.append(processor_seconds(Path(scratch, str(number))))
            # The first run pays for the imports.
            if number:
                ratio = f"{seconds[-1] / seconds[-2]:.1f}" if number > 1 else ""
                print(f"| {sentences:,} | {seconds[-1]:.2f} | {ratio} |")


if __name__ == "__main__":
    main()
