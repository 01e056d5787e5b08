"""Turns WebNLG into chats: triples in, sentence out."""

import json
import random
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chats(folder):
    """One chat for each line of the folder's JSON Lines files, which have `sent` and `triples`."""
    for path in sorted(Path(folder).glob("*.jsonl")):
        for record in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            facts = "\n".join(f"{one['sub']} | {one['rel']} | {one['obj']}" for one in record["triples"])
            question = {"role": "user", "content": f"Say this in English:\n{facts}"}
            yield [question, {"role": "assistant", "content": record["sent"]}]


def write(path, messages):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in messages), encoding="utf-8")


def drawn(folder, count, seed):
    return random.Random(seed).sample(list(chats(folder)), count)
