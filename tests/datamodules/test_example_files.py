import csv
import gzip
import json
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.core.language.chat import ChatTemplate
from litrig.datamodules import ExampleFiles
from litrig.datamodules.examples.packing import pack
from litrig.datamodules.prepare import prepare_chats
from tests.inputs import synthetic_text
from tests.tiny_models import synthetic_chats, tiny_tokenizer, write_chats

PAIRS = [(f'Café {n}, "so";\n\nthe king', f"a\tfool, {n}\n") for n in range(12)]
SHAPES = {
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "sharegpt": lambda q, a: {"id": 1, "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "alpaca": lambda q, a: dict(zip(("Instruction", "Input"), q.split("\n\n"), strict=True), Output=a, text="no"),
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "turns": lambda q, a: {
        "prompt": [{"role": "user", "content": [{"type": "text", "text": q}]}],
        "completion": [{"role": "assistant", "content": a}],
    },
}


@cache
def template(kind="bytes"):
    return ChatTemplate(tiny_tokenizer(kind=kind))


def prepared(inputs, out="out", kind="bytes", val_fraction=0.1, **options):
    prepare_chats(inputs, out, template(kind), val_fraction=val_fraction)
    return ExampleFiles(out, **options)


def texts(data, split):
    examples = data.examples(split)
    return [data.tokenizer.decode(ids.tolist()) for ids, _ in examples.read(np.arange(len(examples)))]


def untidy_csv(rows, path):
    with Path(path).open("w", newline="", encoding="utf-8-sig") as file:
        file.write("My chats, exported\r\n\r\n")
        cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows]
        csv.writer(file, delimiter=";").writerows([[f" {name.upper()}" for name in rows[0]], *cells, ["", ""]])


WRITERS = {
    "a.jsonl": lambda rows, path: Path(path).write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), "utf-8"),
    "pretty.json": lambda rows, path: Path(path).write_text(json.dumps(rows, indent=1)),
    "a.json.gz": lambda rows, path: Path(path).write_bytes(gzip.compress(json.dumps(rows).encode())),
    "pandas.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "untidy.CSV": untidy_csv,
    "numpy.csv": lambda rows, path: pa.Table.from_pylist(rows).to_pandas().to_csv(path),
    "a.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
}


# NumPy prints a list inside a message as a call of array, which is refused.
@pytest.mark.parametrize(
    ("shape", "name"), [pair for pair in product(SHAPES, WRITERS) if pair != ("turns", "numpy.csv")]
)
def test_every_shape_in_every_format_gives_the_same_examples(shape, name):
    WRITERS[name]([SHAPES[shape](*pair) for pair in PAIRS], name)
    expected = [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>" for q, a in PAIRS]
    assert texts(prepared(name, val_fraction=0), "train") == expected


def test_a_system_field_history_and_an_answer_that_is_only_context():
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "b", "weight": 0}]
    rows = [
        {"system": "s", "history": [["p", "a"]], "instruction": "q", "input": "", "output": 4},
        {"messages": [*turns, *SHAPES["messages"]("q", "c")["messages"]]},
    ]
    WRITERS["a.jsonl"](rows, "a.jsonl")
    data = prepared("a.jsonl", val_fraction=0)
    assert texts(data, "train")[0].startswith("<|im_start|>system\ns<|im_end|>\n<|im_start|>user\np")
    scored = [data.tokenizer.decode(ids[marks].tolist()) for ids, marks in data.examples("train").read(np.arange(2))]
    assert scored == ["a<|im_end|>4<|im_end|>", "c<|im_end|>"]


def test_answers_that_look_like_something_else_and_fields_that_are_ignored(capsys):
    answers = ["[]", '[{"from": "Paris", "value": 3}]', "0"]
    rows = [{"question": "q", "passage": "p", "system_prompt": "s", "answer": text, "hint": "h"} for text in answers]
    WRITERS["a.jsonl"]([*rows, {"prompt": "", "completion": "a"}], "a.jsonl")
    opening = "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq\n\np<|im_end|>\n<|im_start|>assistant\n"
    assert texts(prepared("a.jsonl", val_fraction=1), "val") == [f"{opening}{text}<|im_end|>" for text in answers]
    printed = capsys.readouterr().err
    assert "Ignored the fields 'hint'." in printed and "no answer: Line 7 of" in printed


GOOD = json.dumps(SHAPES["completion"]("q", "a")) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"prompt": \n' + GOOD, r"Line 3 of \S*a.jsonl: It is not JSON"),
        ("a.jsonl", '{"prompt": \n' + GOOD, r"Line 1 of \S*a.jsonl: It is not JSON"),
        ("a.jsonl", GOOD + '{"q": 1}\n' * 9, "(?s)Line 2 .* has the fields q, and needs messages.*Line 6.*may be more"),
        ("a.jsonl", '{"messages": [{"role": "judge", "content": "a"}]}', "Line 1 .* the role 'judge'"),
        ("a.jsonl", '{"messages": [{"role": "tool", "content": "a"}]}', "has tools"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "content is not text"),
        ("a.jsonl", '{"messages": "hello"}', "no list of objects"),
        ("a.jsonl", '{"text": "q", "output": "a"}', "has text and output"),
        ("a.json", f"[\n{GOOD},\n3]", "Item 2 of .* no object"),
        ("a.json", f"[\n{GOOD},\n{GOOD}{GOOD}]", "Line 5 of .* is not JSON"),
        ("a.csv", "prompt,completion\nq,a\nq,a,b\n", "Line 3 .* more than 2 cells"),
        ("a.csv", 'prompt,completion\nq,a\nq,"a\nq,a\n', "after line 2 .* stray quote"),
        ("a.csv", "q,a\nq,a\n", "no header"),
        ("a.jsonl", "", "no example"),
        ("a.jsonl", GOOD, "1 example, too few for a val split"),
        ("a.parquet", "PAR1", "Cannot read"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_left(tmp_path, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=message):
        prepared(name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_chats_with_no_answer_or_too_long_are_counted(capsys):
    chats = synthetic_chats(5)
    chats[1][1]["content"] = " "
    chats[3][0]["content"] = "~" * 200
    data = prepared(write_chats(chats=chats), val_fraction=0, context=100)
    assert len(data.train_dataloader().dataset) == 3
    printed = capsys.readouterr().err
    assert "Left out 1 record with no question or no answer: Line 2 of" in printed
    assert "Left out 1 of 4 train examples as too long for context 100: line 4 of chats.jsonl" in printed
    assert "assistant\n⟦" in printed and "<|im_end|>⟧" in printed
    needed = int(printed.partition("The longest needs ")[2].partition(".")[0])
    assert [len(ExampleFiles("out", context).examples("train")) for context in (needed - 1, needed)] == [3, 4]


@given(st.lists(st.integers(1, 2000), min_size=1, max_size=70))
def test_packing_keeps_each_example_and_pads_little(lengths):
    rows = pack(lengths)
    assert sorted(example for row in rows for example in row) == list(range(len(lengths)))
    assert sum(lengths) >= 0.95 * len(rows) * max(sum(lengths[example] for example in row) for row in rows)


def test_answers_to_one_question_stay_in_one_split():
    chats = [[question, {"role": "assistant", "content": text}] for question, _ in synthetic_chats() for text in "ab"]
    write_chats("in/one.jsonl", chats)
    write_chats("in/two.jsonl", [*chats[:40], *synthetic_chats(20, seed=1)])
    data = prepared("in")
    train, val = ({text.partition("assistant")[0] for text in texts(data, split)} for split in ("train", "val"))
    assert len(val) == 6 and not train & val
    assert set(data.examples("val").rows["corpus"]) == {0, 1}


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        ("train.jsonl", "test.jsonl"),
        ("train/a.jsonl", "test/a.jsonl"),
        ("a_train-00000-of-00001-ab12.json", "a_test.json"),
        ("chats.jsonl", "testset_v2.jsonl"),
    ],
)
def test_files_that_are_named_as_splits_keep_them(capsys, train, held_out):
    write_chats(f"in/{train}")
    write_chats(f"in/{held_out}", [*synthetic_chats(6, seed=1), synthetic_chats()[0]])
    Path("in/README.md").write_text("About this data.")
    meta = prepare_chats("in", "out", template())
    assert meta["examples"] == {"train": 36, "val": 4, "test": 7}
    assert len(meta["corpora"]) == 1
    assert "also have 1 chat of the held-out files" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_text_is_cut_and_each_token_is_scored_once(kind):
    book = synthetic_text(3000)
    Path("book.txt").write_text(book)
    data = prepared("book.txt", kind=kind, context=50)
    pieces = [
        one for split in ("train", "val") for one in data.examples(split).read(np.arange(len(data.examples(split))))
    ]
    assert max(len(ids) for ids, _ in pieces) == 51
    scored = np.concatenate([ids[1:][marks[1:]] for ids, marks in pieces]).tolist()
    whole = [*data.tokenizer.encode(book).tolist(), data.tokenizer.separator]
    if kind == "pieces":
        assert {ids[0] for ids, _ in pieces} == {0}
    else:
        # With no start token, nothing predicts a split's first one.
        del whole[data.split_sizes["train"]], whole[0]
    assert scored == whole


def test_weights_set_the_shares_and_use_every_example_in_turn():
    write_chats("in/small.jsonl", synthetic_chats(10))
    write_chats("in/large.jsonl", synthetic_chats(30, seed=1))
    data = prepared("in", val_fraction=0, weights={"small": 3, "large": 1}, batch_size=4)
    loader = data.train_dataloader()
    uses = Counter(index for _ in range(3) for batch in loader for index in batch["index"].tolist())
    assert [uses[index] for index in range(40)] == [1] * 30 + [9] * 10
    with pytest.raises(UserError, match="must name each corpus: large, small"):
        ExampleFiles("out", weights={"small": 1}).examples("train")


def test_a_cut_file_is_refused():
    prepared(write_chats())
    Path("out/scored.bin").write_bytes(b"\1")
    with pytest.raises(UserError, match=r"scored\.bin is missing or cut"):
        ExampleFiles("out")
