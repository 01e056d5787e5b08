"""Files of triples, of queries and of sentences with triples, as people save them."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.datamodules.prepare.graphs.records import HEAD, RELATION, TAIL, Fault, read_records, records_and_faults
from litrig.datamodules.prepare.graphs.sentences import Sentence, has_own_triples, is_sentence_file, read_sentences

FIELDS = (HEAD, RELATION, TAIL)
TRIPLES = [["Bond", "code name", "007"], ["tea", "costs", "1.50"]]
HEADER = "head,relation,tail\n"
BOND, TEA = (",".join(triple) + "\n" for triple in TRIPLES)
OBJECTS = [dict(zip(("head", "relation", "tail"), triple, strict=True)) for triple in TRIPLES]
LINES = "".join(json.dumps(record) + "\n" for record in OBJECTS)


def saved(name, content):
    Path(name).write_bytes(content.encode())
    return name


def triples_in(name, content):
    return [values for _, values in read_records(saved(name, content), FIELDS)]


@pytest.mark.parametrize(
    "content",
    [
        f"My graph,,\n,,\n{BOND}{TEA}",
        f"sep=,\n{BOND}{TEA}",
        f"# Source: me, you\nExported:,2024\n{BOND}# cheap\n{TEA}",
        f"```csv\n{HEADER}{BOND}{TEA}```\n",
        f"{HEADER}{BOND}{TEA}Total,,2\n(2 rows)\n\x1a",
        f"{BOND}{TEA}".replace("\n", ",\n"),
        f",{BOND},{TEA}",
        f"0,{BOND}1,{TEA}",
        f",0,1,2\n0,{BOND}1,{TEA}",
        f"0,1,2\n{BOND}{TEA}",
        f"V1,V2,V3\n{BOND}{TEA}",
        f"{HEADER}1,{BOND}2,{TEA}",
        f'{HEADER}{BOND}\ufeff"Tail",Relation,Head\n1.50,costs,tea\n',
        f"{BOND}\ufeff{TEA}",
        f"{BOND}{TEA}".replace(" ", "\u00a0"),
        f"source,sub,rel,obj\nweb,{BOND}web,{TEA}",
        f"h,r,t,label\n{BOND}{TEA}".replace("7\n", "7,1\n").replace("0\n", "0,1\n"),
        "| head | relation | tail |\n|---|:---|---|\n| Bond | code name | 007 |\n| tea | costs | 1.50 |\n",
        LINES,
    ],
)
def test_what_surrounds_a_table_is_no_triple(content):
    assert triples_in("kg.csv", content) == TRIPLES


@pytest.mark.parametrize(
    "content",
    [
        "#tag,is a,topic\n# of legs,is,4\nTotal,is a,firm\n",
        "sub,is a,boat\nNA,is,Namibia\n",
        "0,1,2\n1,1,3\n",
        "Oslo,type,city\nPeru,type,country\n",
        "Note:,is a,word\n-,is a,-\n",
    ],
)
def test_data_that_looks_like_something_else_is_kept(content):
    assert triples_in("kg.csv", content) == [line.split(",") for line in content.splitlines()]


def test_rows_that_are_left_out_are_named(capsys):
    assert triples_in("kg.csv", f"a,b,c\n{HEADER}{BOND}Total: 1\n") == TRIPLES[:1]
    printed = capsys.readouterr().err
    assert "leaves out 1 full row" in printed and "Line 4 of kg.csv is taken for a footer" in printed


@pytest.mark.parametrize(
    "content",
    [
        LINES.replace('"1.50"', "1.50").replace('"007"', "007"),
        LINES.replace("}", ",}"),
        LINES.replace("\n", ",\r\n\ufeff"),
        f"```json\n// my graph\n{LINES}```",
        json.dumps(OBJECTS),
        json.dumps(TRIPLES, indent=2),
        json.dumps({"count": 2, "graph": {"nodes": [{"id": 1}], "edges": OBJECTS}}, indent=2),
        json.dumps({"triples": TRIPLES}),
        json.dumps([["tail", "relation", "head"], *(triple[::-1] for triple in TRIPLES)]),
        "\n".join(json.dumps(record, indent=2) for record in OBJECTS),
        "\n".join(json.dumps({"id": 1, "triple": record}) for record in OBJECTS),
    ],
)
def test_json_in_any_layout(content):
    assert triples_in("kg.json", content) == TRIPLES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("kg.csv", f"{HEADER}{BOND}tea\n", "Line 3 of kg.csv has no relation"),
        ("kg.csv", "a,b,c,d\ne,f,g,h\n", "no header with head, relation, tail"),
        ("kg.csv", f"subject,object,verb\n{BOND}" * 2, "no header with head, relation, tail"),
        ("kg.jsonl", LINES.replace('"1.50"', "NaN"), "Line 2 of kg.jsonl has no tail"),
        ("kg.json", json.dumps([OBJECTS[0], {"head": "a"}]), "Item 2 of kg.json has no relation"),
        ("kg.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), "Line 1 of kg.json has no head"),
        ("kg.json", '\n[\n{"head": oops}\n]', "Line 3 of kg.json is not JSON"),
    ],
)
def test_what_is_in_doubt_is_refused(name, content, message):
    with pytest.raises(UserError, match=message):
        triples_in(name, content)


@pytest.mark.parametrize(
    ("name", "content", "bad_lines"),
    [
        ("kg.csv", f'{HEADER}a,,c\n{BOND}\na,"b,c\na,b,c,d\n{TEA}', [2, 5, 6]),
        ("kg.csv", f"{BOND}a,b\n{TEA}", [2]),
        ("kg.jsonl", f'{{"head": "a",\n{LINES}7\nwords\n', [1, 4, 5]),
    ],
)
def test_a_bad_record_spoils_no_other(name, content, bad_lines):
    records = list(records_and_faults(saved(name, content), FIELDS))
    assert [values for _, values in records if not isinstance(values, Fault)] == TRIPLES
    assert [at for at, values in records if isinstance(values, Fault)] == [f"Line {n} of {name}" for n in bad_lines]


VALUE = st.text('a0 _,;"|/#\\]}\té\n', max_size=6).map(lambda text: f"x{text}y")
TRIPLE = st.tuples(VALUE, VALUE, VALUE)


@given(rows=st.lists(TRIPLE, min_size=1, max_size=4), delimiter=st.sampled_from(",;\t|"))
def test_a_table_comes_back_as_it_was_written(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("sub", "rel", "obj"), *rows])
    name = str(tmp_path_factory.mktemp("table") / "kg.csv")
    assert triples_in(name, f"# mine\n{text.getvalue()}Total: {len(rows)}") == list(map(list, rows))


@given(sentences=st.lists(st.tuples(VALUE, st.lists(TRIPLE, max_size=3)), min_size=1, max_size=3), whole=st.booleans())
def test_sentences_come_back_as_they_were_written(tmp_path_factory, sentences, whole):
    records = [json.dumps({"text": text, "triples": triples})[:-1] + ",}" for text, triples in sentences]
    content = "[\n" + ",\n".join(records) + "\n]" if whole else "\n".join(records)
    name = saved(str(tmp_path_factory.mktemp("sentences") / "a.json"), content)
    assert list(read_sentences(name)) == [Sentence(n, *sentence) for n, sentence in enumerate(sentences, start=1)]


def test_sentences_in_each_format():
    line = '{"Sent": " Tea costs 1.50. ", "triples": [{"sub": "Green_Tea", "rel": "costs", "obj": 1.50}]}\n'
    Path("a.jsonl.gz").write_bytes(gzip.compress(line.encode()))
    pq.write_table(pa.Table.from_pylist([json.loads(line, parse_float=str)]), "a.parquet")
    for name in ("a.jsonl.gz", "a.parquet"):
        assert is_sentence_file(name) and has_own_triples(name)
        assert list(read_sentences(name)) == [Sentence(1, "Tea costs 1.50.", [("Green_Tea", "costs", "1.50")])]
    assert not is_sentence_file("meta.json") and not has_own_triples(saved("kg.jsonl", LINES))
    name = saved("b.jsonl", '\n{"text": "a", "body": "b", "triples": []}')
    assert list(read_sentences(name, text_field="body")) == [Sentence(2, "b", [])]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a"', " is not JSON"),
        ('{"text": "a"}', " has no list of triples"),
        ('{"text": " ", "triples": []}', " has no text"),
        ('{"body": "a", "triples": []}', " has no field 'text'.*'body'"),
        ('{"text": "a", "triples": [["a", "b"]]}', ": triple 1 does not have three parts"),
        ('{"text": "a", "triples": [["a", "b", "c"], {"sub": "a", "rel": "b"}]}', ": triple 2 has no tail"),
    ],
)
def test_a_bad_sentence_is_named(line, message):
    with pytest.raises(UserError, match=f"Line 2 of a.jsonl{message}"):
        list(read_sentences(saved("a.jsonl", '{"text": "a", "triples": []}\n' + line)))
