"""Synthetic inputs."""

import json
import random
from pathlib import Path

WORDS = ["the", "king", "queen", "speaks", "sleeps", "softly", "now", "and", "then", "loudly", "a", "fool"]


def synthetic_text(characters, seed=0):
    draw, lines, size = random.Random(seed), [], 0
    while size < characters:
        lines.append(" ".join(draw.choices(WORDS, k=6)) + ".\n")
        size += len(lines[-1])
    return "".join(lines)[:characters]


def prepared_text(folder, characters, seed=0, **options):
    from litrig.datamodules.prepare import prepare_text

    folder.parent.mkdir(parents=True, exist_ok=True)
    source = folder.with_suffix(".txt")
    source.write_text(synthetic_text(characters, seed))
    prepare_text(source, folder, **{"tokenizer": "char", **options})
    return folder


def synthetic_code(folder, files=10, seed=0):
    """Python files of small classes; returns their paths."""
    draw = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        lines = [f"from {draw.choice(WORDS[1:5])} import tool{number}"]
        for _ in range(4):
            a, b, c, d = draw.sample([word for word in WORDS if word != "and"], 4)
            lines += [f"class {a.title()}(Base):", f"    def {b}_{c}(self, {c}: int):", f"        {d} = {a}({c})"]
            lines += [f"        self.{b} = Thing({d})", f"        return {d}", ""]
        (folder / f"module{number}.py").write_text("\n".join(lines))
    return sorted(folder.glob("*.py"))


def synthetic_sentences(path, count=200, seed=0):
    """JSON Lines of made-up people and towns, each sentence with its triples; returns the records."""
    draw = random.Random(seed)

    def name():
        return "".join(draw.choices(["ka", "lo", "mi", "ru", "ten", "vos"], k=3)).title()

    records = []
    for _ in range(count):
        person, town, firm, year = f"{name()} {name()}", name(), name(), str(draw.randrange(1900, 2000))
        head = person.replace(" ", "_")
        text, triples = draw.choice(
            [
                (f"{person} was born in {town}.", [[head, "birthPlace", town]]),
                (f"{town} is the home of {person}.", [[head, "home", town]]),
                (f"{person} joined {firm} in {year}.", [[head, "employer", firm], [head, "startYear", year]]),
                (f"{person} speaks {town}.", [[head, "speaks", f"{town}_language"]]),
                (f"It rained in {town}.", []),
            ]
        )
        records.append({"text": text, "triples": triples})
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return records
