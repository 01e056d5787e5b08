"""prepare graphs, on Python source, on text with triples, and on dense .pt files."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules.graphs.store import GraphStore
from litrig.datamodules.prepare import prepare_graphs
from litrig.datamodules.prepare.graphs.chunks import Chunker
from litrig.datamodules.prepare.graphs.python_facts import RELATIONS, python_facts
from litrig.datamodules.prepare.graphs.records import HEAD, RELATION, TAIL, read_records
from tests.inputs import WORDS, synthetic_code, synthetic_text

SOURCE = """import os.path
from json import dumps as write
é = "é"; note = "def area(): size"
class Shape(abc.Base):
    sides = 4
    async def area(self, scale: float) -> int:
        size = measure(scale)
        self.box = Box()
        return size
"""
TOKENIZER = Tokenizer.train_words([SOURCE, synthetic_text(3000)], 400)


def stored_triples(folder):
    store, tokenizer = GraphStore(Path(folder)), Tokenizer.find(str(folder))
    for number in range(store.meta["records"]["graphs"]):
        graph = store[number]
        for tail in graph.tails:
            assert tail["head_start"] <= tail["root"] < tail["head_end"]
            head, tokens = graph.roots[tail["head_start"] : tail["head_end"]], tail["tokens"][: tail["length"]]
            head, tokens = (tokenizer.decode(ids.tolist()).strip() for ids in (head, tokens))
            yield head, store.meta["relations"][tail["relation"]], tokens


def test_the_facts_of_python_and_their_places():
    facts = python_facts(SOURCE)
    assert {(SOURCE[f.start : f.end], RELATIONS[f.relation], f.tail) for f in facts} == {
        *(("import", "imports", "os.path"), ("from", "imports", "json"), ("write", "imported_from", "json")),
        *(("é", "has_type", "str"), ("note", "has_type", "str"), ("Shape", "inherits", "Base")),
        *(("Shape", "has_field", "sides"), ("sides", "has_type", "int"), ("Shape", "contains", "area")),
        *(("area", "has_parameter", "self"), ("area", "has_parameter", "scale"), ("scale", "has_type", "float")),
        *(("area", "returns", "int"), ("area", "declares", "size"), ("area", "calls", "measure")),
        *(("scale", "flows_to", "size"), ("Shape", "has_field", "box"), ("box", "has_type", "Box")),
        *(("area", "instantiates", "Box"), ("area", "returns", "size")),
    }
    assert {f.start for f in facts if SOURCE[f.start : f.end] == "area"} == {SOURCE.index("area(self")}
    assert next(f.start for f in facts if RELATIONS[f.relation] == "flows_to") == SOURCE.index("scale)")


@given(st.text(alphabet="ab_ é\n.(😀<>/s", max_size=900))
def test_every_token_lands_in_one_chunk(text):
    chunks = list(Chunker(TOKENIZER).chunks(text, [], set()))
    assert [token for chunk in chunks for token in chunk.roots[1:-1]] == TOKENIZER.encode_with_offsets(text)[0]
    assert all(len(chunk.roots) <= 128 and set(chunk.roots[1:-1]).isdisjoint(TOKENIZER.special) for chunk in chunks)


def test_a_long_function_keeps_its_name_in_every_chunk_and_overflow_is_counted():
    body = "".join(f"    call{n}()\n" + "    pass\n" * 40 for n in range(20))
    Path("long.py").write_text(f"def lengthy():\n{body}")
    Path("wide.py").write_text("def f(a, b, c, d, e, g, h, i, j): pass\n")
    meta = prepare_graphs(["long.py", "wide.py"], "out", val_fraction=0)
    assert {("lengthy", "calls", f"call{n}") for n in range(20)} <= set(stored_triples("out"))
    assert meta["records"]["graphs"] > 10 and meta["triples"] == {"tied": 27, "no_head": 0, "did_not_fit": 2}


def test_broken_files_are_listed_and_files_and_their_copies_stay_in_one_split(litrig):
    files = synthetic_code(Path("code"))
    for file in files:
        file.with_stem(f"copy of {file.stem}").write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    Path("code/old.PY").write_text("print 'hello'")
    Path("code/binary.py").write_bytes(b"\xff\xfe\0")
    Path("code/latin.py").write_bytes("# coding: latin-1\ndef café(x): pass".encode("latin-1"))
    printed = litrig("prepare", "graphs", "code", "--out=out", "--test_fraction=0.2")
    assert "old.PY: it does not parse (Missing" in printed and "? (line 1))" in printed
    assert "binary.py" in printed and "triples tied" in printed
    store, splits = GraphStore(Path("out")), {}
    for record in store.arrays["graphs"]:
        splits.setdefault(store.read("sources.json")[record["source"]].removeprefix("copy of "), set()).add(
            record["split"]
        )
    assert sorted(map(sorted, splits.values())) == [[0]] * 8 + [[1]] + [[2]] * 2
    assert ("café", "has_parameter", "x") in stored_triples("out")
    assert "No file can be used" in litrig("prepare", "graphs", "code/old.PY", "--out=none", status=2)
    assert "already exists" in litrig("prepare", "graphs", "code", "--out=out", status=2)
    Path("out/tails.bin").write_bytes(b"cut")
    assert "truncated" in litrig("fit", "--config=graphmert-demo", "--data.path=out", status=2)


def test_text_with_triples(litrig):
    Path("play.txt").write_text(synthetic_text(4000) + "In NEW\nYORK the kingdom of York ends.")
    rows = ["king,Rules,the land", "New York,is a,city", "york,is a,house", "dom,is a,part", f"fool,says,{'x y ' * 9}"]
    Path("kg.csv").write_text("\n".join(["subject,predicate,object", *rows]))
    printed = litrig("prepare", "graphs", "play.txt", "--triples=kg.csv", "--out=out")
    assert "split by head" in printed
    assert "3 triples tied, 1 did not fit (1 with a tail of over 7 tokens), 1 have a head that is in no text" in printed
    found = {(" ".join(head.split()), *rest) for head, *rest in stored_triples("out")}
    assert found == {("king", "rules", "the land"), ("NEW YORK", "is a", "city"), ("York", "is a", "house")}
    args = ["prepare", "graphs", "play.txt", "--out=other"]
    assert "Line 3 of kg.csv has the unknown relation" in litrig(
        *args, "--triples=kg.csv", "--relations=rules", status=2
    )
    assert "give --triples" in litrig(*args, status=2)
    litrig("fit", "--config=graphmert-demo", "--data.path=play.txt", "--data.triples=kg.csv", "--trainer.max_steps=1")


def test_a_head_that_is_wrapped_over_two_lines_brings_no_second_copy():
    Path("a.txt").write_text("A heart attack, or Heart\nattack.")
    Path("kg.csv").write_text("heart attack,causes,pain")
    assert prepare_graphs("a.txt", "out", "kg.csv", val_fraction=0)["records"]["tails"] == 1


CELL = st.text('ab ,;"|\té\n', min_size=1, max_size=6).map(lambda text: f"x{text}y")


@given(
    rows=st.lists(st.tuples(CELL, CELL, CELL), min_size=1, max_size=4),
    order=st.permutations(range(3)),
    separator=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "\ufeff", "My graph\r\n\r\n"]),
)
def test_triples_as_people_save_them(tmp_path_factory, rows, order, separator, title):
    path = tmp_path_factory.mktemp("triples") / "kg.csv"
    lines = [
        separator.join('"' + row[n].replace('"', '""') + '"' for n in order)
        for row in [(" HEAD", "Relation", "tail"), *rows]
    ]
    path.write_bytes((title + f"\r\n{separator * 2}\r\n".join(lines)).encode())
    assert [tuple(row) for _, row in read_records(str(path), (HEAD, RELATION, TAIL))] == rows


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("kg.tsv", 'a\tb\t"c\nd\te\t"f" g\n', [["a", "b", '"c'], ["d", "e", '"f" g']]),
        ("kg.tsv", "a\tb, c\td\n", [["a", "b, c", "d"]]),
        (
            "kg.jsonl",
            '{"Tail": 1, "head": "a", "relation": "b"}\n\n["c", "d", "e"]',
            [["a", "b", "1"], ["c", "d", "e"]],
        ),
        ("kg.csv", "head,relation,tail\na,b,c,d\n", "Line 2 of kg.csv has more than 3 cells"),
        ("kg.csv", "head,relation,tail\na,,c\n", "Line 2 of kg.csv has no relation"),
        ("kg.csv", "Source,Target,Type\na,b,c\n", [["a", "c", "b"]]),
        ("kg.csv", "subject,object,verb\na,b,c\n", "no header with head, relation, tail"),
        ("kg.csv", "head,tail,kind\na,b,c\n", "no header with head, relation, tail"),
        ("kg.csv", 'head,relation,tail\na,b,"c\nd,e,f\n', "Line 2 of kg.csv has a stray quote"),
        ("kg.jsonl", '{"head": "a"', "Line 1 of kg.jsonl is not JSON"),
    ],
)
def test_other_tables(name, content, expected):
    Path(name).write_text(content)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            list(read_records(name, (HEAD, RELATION, TAIL)))
    else:
        assert [row for _, row in read_records(name, (HEAD, RELATION, TAIL))] == expected


def write_dense(spoil=lambda graph: None):
    Path("tokenizer.json").write_text(TOKENIZER.definition)
    graphs = []
    for number in range(12):
        code = f"king {WORDS[number]} queen"
        ids, triples = [0, *TOKENIZER.encode(code).tolist(), 2], []
        ids += [1] * (1024 - len(ids))
        for leaf, (relation, relation_id, tail) in enumerate([("calls", 3, "fool"), ("returns", 0, "now")]):
            ids[135 + leaf] = int(TOKENIZER.encode(tail)[0])
            triple = {"head": "king", "head_pos": [1], "relation": relation, "relation_id": relation_id}
            triples.append(triple | {"tail": tail, "tail_pos": [135 + leaf]})
        graphs.append(
            {"input_ids": ids, "attention_mask": [int(i != 1) for i in ids], "code": code, "triples": triples}
        )
        graphs[-1]["metadata"] = {"file": f"{number // 3}.py"} if number < 9 else {}
        spoil(graphs[-1])
    torch.save({"num_examples": len(graphs), "chain_graphs": graphs}, "dense.pt")


def test_dense_files_keep_their_relation_ids_and_train_directly(litrig):
    write_dense()
    meta = prepare_graphs("dense.pt", "out", tokenizer="tokenizer.json", val_fraction=0.5)
    assert (meta["relations"][0], meta["relations"][3]) == ("returns", "calls")
    assert set(stored_triples("out")) == {("king", "calls", "fool"), ("king", "returns", "now")}
    assert all(len(set(three)) == 1 for three in GraphStore(Path("out")).arrays["graphs"]["split"][:9].reshape(3, 3))
    assert sum(file.stat().st_size for file in Path("out").glob("*.bin")) < 12 * 100
    litrig(
        "fit",
        "--config=graphmert-demo",
        "--data.path=dense.pt",
        "--data.tokenizer=tokenizer.json",
        "--trainer.max_steps=1",
    )
    assert json.loads(next(Path("runs").glob("*/data/*/meta.json")).read_text())["triples"]["tied"] == 24


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda graph: graph["triples"][0].update(relation_id=12), "unknown id 12"),
        (lambda graph: graph["triples"][0].update(relation_id=0), "contradicts"),
        (lambda graph: graph["triples"][0].update(head_pos=[100]), r"head_pos \[100\] is outside"),
        (lambda graph: graph["triples"][0].update(tail_pos=[1024]), r"tail_pos \[1024\] is outside"),
        (lambda graph: graph["input_ids"].__setitem__(1, 50_000), "outside the vocabulary"),
        (lambda graph: graph["input_ids"].__setitem__(1, 77), "do not spell its code"),
        (lambda graph: graph.pop("triples"), "it has no 'triples'"),
        (lambda graph: graph.update(metadata=TOKENIZER.__class__), "runs no code"),
    ],
)
def test_faults_in_dense_files_are_errors(spoil, message):
    write_dense(spoil)
    with pytest.raises(UserError, match=message):
        prepare_graphs("dense.pt", "out", tokenizer="tokenizer.json")
    assert not Path("out").exists()
