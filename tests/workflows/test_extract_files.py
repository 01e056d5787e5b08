"""What the extract verb reads and writes, with a model that finds triples by a pattern."""

import csv
import gzip
import json
import re
import signal
from collections import Counter
from functools import cache
from pathlib import Path

import fsspec
import networkx as nx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import rdflib

from litrig import workflows
from litrig.core.errors import UserError
from litrig.core.tokenizer import Tokenizer
from litrig.core.triples import Extracted
from litrig.workflows.extraction import extracting, graph_plot, passages, prose
from litrig.workflows.extraction.merged_graph import MergedGraph, write_graphml, write_turtle

#: Each relation's pattern, with the head and the tail as its groups, and its probability.
PATTERNS = {
    "birthPlace": (r"((?:Dr\. |J\. )?\w+) was born in ((?:St\. )?\w+)", 0.9),
    "height": (r"(\S+) measures (\S*\w)", 0.6),
    "employer": (r"(\w+) is a pilot\. She works for (\w+)", 0.7),
    "knows": (r"(\w+) may know (\w+)", 0.3),
    "calls": (r"def (\w+)\(\):\n(?:.*\n)*?\s+(\w+)\(\)", 0.8),
}
ODD_NAMES = [
    "a b",
    "a_b",
    "A_b",
    "50% <x> #1/2?",
    'say "hi"\n"',
    "D.C.",
    "-3.5",
    "\\",
    "\x01\x0c",
    "Zürich 東京",
    "$x^$",
]


@cache
def tokenizer():
    return Tokenizer.train_words(["Ann Bob was born in Oslo Rome. It rained. def pass x = 1\n"] * 3, 400)


class PatternModel:
    can_extract = True
    reads_code = False
    threshold = 0.5

    def __init__(self):
        self.tokenizer = tokenizer()
        self.relations = [name.lower() for name in PATTERNS]
        self.batches = []

    def extract(self, texts, threshold=None, as_written=False):
        assert all(0 < len(self.tokenizer.encode(text)) <= 126 for text in texts)
        self.batches.append(texts)
        return [
            [
                Extracted(match[1], relation, match[2], probability, match.span(1), match.span(2))
                for relation, (pattern, probability) in PATTERNS.items()
                for match in re.finditer(pattern, text)
                if probability >= threshold
            ]
            for text in texts
        ]


@pytest.fixture
def model(monkeypatch):
    model = PatternModel()
    monkeypatch.setattr(extracting, "load_for", lambda *_: model)
    return model


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def found(inputs, *columns, **options):
    return [tuple(row[column] for column in columns) for row in workflows.extract("run", inputs, **options)]


def graph_of(triples, exact=False):
    graph = MergedGraph(exact)
    for line, (head, relation, tail, probability) in enumerate(triples, start=1):
        about = {"source": "a.txt", "line": line, "probability": probability, "evidence": f"{head} and {tail}"}
        graph.add({"head": head, "relation": relation, "tail": tail, **about})
    return graph


def test_the_screen_the_files_and_python_get_the_same_rows(model, litrig):
    write("texts/a.txt", "It rained.\nAnn was born in Zürich.\n")
    row = {
        "source": "texts/a.txt",
        "line": 2,
        "head": "Ann",
        "relation": "birthPlace",
        "tail": "Zürich",
        "probability": 0.9,
        "evidence": "Ann was born in Zürich.",
    }
    assert workflows.extract("run", "texts") == [row]
    printed, summary = litrig("extract", "run", "texts").splitlines()
    assert json.loads(printed) == row
    assert summary == "Found 1 triple in 2 passages of 1 file, at threshold 0.5."
    assert litrig("extract", "run", "texts", "--out", "g.jsonl") == f"{summary} Wrote g.jsonl.\n"
    assert Path("g.jsonl").read_text("utf-8") == printed + "\n"
    assert workflows.extract("run", "texts", "g.CSV") == extracting.Summary(0.5, triples=1, passages=2, files=1)
    assert Path("g.CSV").read_text("utf-8").splitlines() == [",".join(row), ",".join(map(str, row.values()))]


def test_prose_is_joined_and_each_row_has_the_line_where_its_evidence_begins(model):
    lines = [
        "# Eve was born in",
        "Nowhere is a heading's tail",
        "",
        "It rained. Then, e.g. on Monday, Dr.",
        "Ann was born",
        "   in St. Louis with J. Doe. It",
        "rained. Kim is a pilot. She works for Acme! It rained.",
        '"Bob was born in Rome."',
        "A list, in which Joe was born in",
        "- Cy was born in",
        "  Oslo",
        "2. Di was born in Bern",
    ]
    write("a.md", "\r\n".join(lines))
    assert found("a.md", "line", "tail", "evidence") == [
        (4, "St. Louis", "Then, e.g. on Monday, Dr. Ann was born in St. Louis with J. Doe."),
        (7, "Acme", "Kim is a pilot. She works for Acme!"),
        (8, "Rome", '"Bob was born in Rome."'),
        (10, "Oslo", "Cy was born in Oslo"),
        (12, "Bern", "Di was born in Bern"),
    ]


def test_a_name_is_not_cut_at_an_initial(model):
    assert found(write("a.txt", "J.\nAnn was born in St.\nLouis.\n"), "head", "tail") == [("J. Ann", "St. Louis")]
    for filler in range(36, 42):
        text = "It rained. " * filler + "Then J. Ann was born in Oslo" + " and Rome" * 4
        assert found(write("b.txt", text), "head", "tail") == [("J. Ann", "Oslo")]


def test_markdown_is_read_without_its_marks_and_its_code(model):
    lines = ["```", "Eve was born in Rome", "```", "* **Ann_Lee** was born in [_Oslo_](https://a.example/O_(town))."]
    assert found(write("a.md", "\n".join(lines)), "line", "evidence") == [(4, "Ann_Lee was born in Oslo.")]


def test_it_stops_when_the_reader_closes_the_pipe(model, litrig, monkeypatch):
    monkeypatch.setattr("litrig.cli.show", lambda _: False)
    litrig("extract", "run", write("a.txt", "Ann was born in Oslo.\n" * 100))
    assert len(model.batches) == 1


@pytest.mark.parametrize("wrap", [" ", "\n"])
def test_a_paragraph_with_no_end_is_cut_between_sentences(model, wrap):
    write("a.txt", f"Ann was{wrap}born in Oslo. " * 4000)
    lines = range(1, 4001) if wrap == "\n" else [1] * 4000
    assert found("a.txt", "line", "evidence") == [(line, "Ann was born in Oslo.") for line in lines]
    assert max(map(len, model.batches)) == 32


@pytest.mark.parametrize("piece", ["x" * 1000, "no stop\n" * 125, "Oslo. " * 170])
def test_paragraphs_are_bounded_and_lose_nothing(piece):
    texts = [text for _, text in prose.paragraphs([piece] * 200)]
    assert max(map(len, texts)) < 2 * prose.MAX_PARAGRAPH_CHARACTERS
    assert "".join("".join(texts).split()) == "".join(piece.split()) * 200


def test_records_are_numbered_as_in_their_file(model):
    short, long = "It rained. Ann was born in Oslo.", "It rained. " * 100 + "\nBob was born in Rome. It rained."
    records = [json.dumps(record) for record in ({"text": None}, {"sent": short}, {"Sentence": long})]
    Path("a.jsonl.gz").write_bytes(gzip.compress("\n\n".join(records).encode()))
    pq.write_table(pa.table({"sentence": [""] * 300 + [None, short], "body": [long] + [None] * 301}), "b.parquet")
    assert found(".", "source", "line", "evidence") == [
        ("a.jsonl.gz", 3, short),
        ("a.jsonl.gz", 5, "Bob was born in Rome."),
        ("b.parquet", 302, short),
    ]
    assert found("b.parquet", "line", "head", text_field="body") == [(1, "Bob")]
    with pytest.raises(UserError, match="has no field 'text', only 'sentence', 'body'"):
        found("b.parquet", text_field="text")


def test_code_rows_have_the_tails_line_and_unusable_files_are_listed(model, capsys, monkeypatch):
    model.reads_code = True
    monkeypatch.setattr(passages, "MAX_SOURCE_BYTES", 2000)
    write("src/large.py", "x = 1\n" * 400)
    write("src/notes.txt", "def a():\n    b()\n")
    Path("src/bad.py").write_bytes(b"x = '\xff'\n")
    source = "# coding: latin-1\n" + "x = 1\n" * 100 + "def main():\n    pass\n    run()  # é\n"
    Path("src/good.py").write_bytes(source.encode("latin-1"))
    assert found("src", "source", "line", "tail", "evidence") == [("src/good.py", 104, "run", "run()  # é")]
    said = capsys.readouterr().err
    assert re.search(r"Skipped 2 of 3 files:\n  src/bad.py: it does not decode.*\n  src/large.py: it is larger", said)
    assert "passages of 1 file," in said


@pytest.mark.parametrize(
    ("reads_code", "given", "message"),
    [
        (True, "texts", "texts has no .py files. The model was trained on Python source"),
        (True, "texts/a.txt", "texts/a.txt is not Python source"),
        (False, "src", "src has no .txt, .md, .jsonl or .parquet files. The model was trained on text"),
        (False, "src/a.py", "src/a.py is Python source"),
    ],
)
def test_the_other_kind_of_input_is_refused(model, litrig, reads_code, given, message):
    model.reads_code = reads_code
    write("texts/a.txt", "Words.")
    write("src/a.py", "pass")
    assert message in litrig("extract", "run", given, status=2)


def test_sources_are_distinct_and_have_no_credentials(model):
    for name in ("one/a.txt", "two/a.txt"):
        write(name, "Ann was born in Oslo.")
    with fsspec.open("memory://extract/a.txt", "w") as file:
        file.write("Ann was born in Oslo.")
    sources = found(["one", Path("two").absolute(), "memory://extract"], "source")
    fsspec.filesystem("memory").rm("extract", recursive=True)
    assert sources == [("one/a.txt",), ("two/a.txt",), ("memory:///extract/a.txt",)]
    urls = [f"https://me:secret@example.com/a.txt?token={token}" for token in "AB"]
    assert list(passages._source_names(urls)) == ["https://example.com/a.txt", "https://example.com/a.txt (2)"]


def test_the_threshold_and_the_relations_filter(model, litrig, capsys):
    write("a.txt", "Ann was born in Oslo and may know Bob.")
    assert found("a.txt", "relation") == [("birthPlace",)]
    assert found("a.txt", "relation", "probability", threshold=0) == [("birthPlace", 0.9), ("knows", 0.3)]
    assert found("a.txt", "probability", threshold=0, relations=["KNOWS"]) == [(0.3,)]
    assert found("a.txt", "probability", threshold=0, relations="birthplace, age,Size") == [(0.9,)]
    assert re.findall("WARNING.*: (.*)", capsys.readouterr().err) == ["age, Size."]
    assert "Found no triples in 1 passage of 1 file, at threshold 1." in litrig(
        "extract", "run", "a.txt", "--threshold=1"
    )
    model.relations = [f"r{number}" for number in range(500)]
    assert litrig("extract", "run", "a.txt", "--relations", "age", status=2).endswith("r18, r19 and 480 more.\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run a.txt --out taken.csv", "taken.csv already exists"),
        ("run a.txt --out taken.ttl --plot", "taken.png already exists"),
        ("run a.txt --out g.xml", "must end in .jsonl, .csv, .ttl, .graphml"),
        ("run a.txt --plot g.gif", "must end in .png"),
        ("run a.txt --plot a.txt/g.png", "is no folder"),
        ("run a.txt --threshold 50", "from 0 to 1"),
        ("run a.txt --threshold nan", "from 0 to 1"),
        ("run a.txt --relations ,", "names none"),
        ("run a.txt --encoding klingon", "no text encoding"),
        ("run b.txt", "b.txt does not exist"),
        ("a.txt run", "Give the run first"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_read(litrig, args, message):
    for name in ("a.txt", "taken.csv", "taken.png"):
        write(name, "Words.")
    assert message in litrig("extract", *args.split(), status=2)


def test_a_model_that_cannot_extract_is_refused(model, litrig):
    model.can_extract = False
    assert "--config graphmert-extract" in litrig("extract", "run", write("a.txt", "Words."), status=2)


def test_an_error_or_a_signal_leaves_no_file(model, litrig):
    write("in/a.txt", "Ann was born in Oslo.\n" * 40)
    Path("in/b.txt").write_bytes("Bob was born in Köln.".encode("cp1252"))
    assert litrig("extract", "run", "in", "--out", "out/g.jsonl", status=2).endswith("with --encoding.\n")
    assert found("in/b.txt", "tail", encoding="cp1252") == [("Köln",)]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    model.extract = lambda *_: signal.raise_signal(signal.SIGTERM)
    litrig("extract", "run", "in", "--out", "out/g.jsonl", status=128 + signal.SIGTERM)
    assert list(Path("out").iterdir()) == []


def test_a_file_that_appears_meanwhile_is_kept(model):
    write("a.txt", "Ann was born in Oslo.")
    with pytest.raises(UserError, match="already exists"):
        workflows.extract("run", "a.txt", "g.csv", on_row=lambda _: write("g.csv", "theirs"))
    assert Path("g.csv").read_text() == "theirs"


def test_rows_come_before_the_rest_is_read(model):
    batches_read = []
    write("a.txt", "Ann was born in Oslo.\n" * 70)
    workflows.extract("run", "a.txt", on_row=lambda _: batches_read.append(len(model.batches)))
    assert Counter(batches_read) == {1: 32, 2: 32, 3: 6}


def test_csv_cells_run_no_formula_and_numbers_stay_numbers(model):
    workflows.extract("run", write("a.txt", "=A1 measures -3.5\n\n@x measures -1+A1"), "g.csv")
    rows = csv.DictReader(Path("g.csv").read_text().splitlines())
    assert [(row["head"], row["tail"], row["evidence"][:2]) for row in rows] == [
        ("'=A1", "-3.5", "'="),
        ("'@x", "'-1+A1", "'@"),
    ]


def test_equal_triples_merge_and_keep_their_best_evidence():
    triples = [("Alan Bean", "r", "US", 0.6), ("alan_bean", "r", "us", 0.9), ("AlanBean", "r", "US", 0.7)]
    (edge,) = graph_of(triples).edges
    assert (edge.head, edge.tail, edge.count, edge.best["probability"], edge.best["line"]) == (
        *triples[0][::2],
        3,
        0.9,
        2,
    )
    assert len(graph_of(triples, exact=True).edges) == 3


def test_the_graph_files_can_be_queried(model, litrig):
    write("a.txt", "It rained.\nJ. Ann was born in Oslo.\nBob was born in OSLO.\nBob was born in oslo.")
    assert "Found 3 triples (2 distinct)" in litrig("extract", "run", "a.txt", "--out", "g.ttl")
    rdf = rdflib.Graph().parse("g.ttl")
    born = rdf.query("SELECT ?name { ?who relation:birthPlace entity:Oslo; rdfs:label ?name } ORDER BY ?name")
    assert [str(name) for (name,) in born] == ["Bob", "J. Ann"]
    about = "SELECT ?p ?n ?l { [] rdf:subject entity:Bob; litrig:probability ?p; litrig:count ?n; litrig:line ?l }"
    assert [tuple(map(float, row)) for row in rdf.query(about)] == [(0.9, 2, 3)]

    litrig("extract", "run", "a.txt", "--out", "g.graphml")
    network = nx.read_graphml("g.graphml", force_multigraph=True)
    assert list(network.edges()) == [("J. Ann", "Oslo"), ("Bob", "Oslo")]
    assert network["Bob"]["Oslo"]["e2"] == {
        "label": "birthPlace",
        "relation": "birthPlace",
        "probability": 0.9,
        "count": 2,
        "evidence": "Bob was born in OSLO.",
        "source": "a.txt",
        "line": 3,
    }


def test_any_name_survives_the_graph_files():
    triples = [(name, relation, "x", 0.000001) for name in ODD_NAMES for relation in (name, "r")]
    graph = graph_of(triples, exact=True)
    with Path("g.ttl").open("wb") as turtle, Path("g.graphml").open("wb") as graphml:
        write_turtle(graph, turtle)
        write_graphml(graph, graphml)
    rdf = rdflib.Graph().parse("g.ttl")
    named = rdf.query("SELECT ?a ?b ?c { ?h ?r ?t. ?h rdfs:label ?a. ?r rdfs:label ?b. ?t rdfs:label ?c }")
    assert sorted(tuple(map(str, row)) for row in named) == sorted(triple[:3] for triple in triples)
    assert all(re.fullmatch(r"[\w:%.~-]+", iri, re.ASCII) for iri in rdf.subjects())
    network = nx.read_graphml("g.graphml")
    assert isinstance(network, nx.MultiDiGraph)
    assert dict(network.out_degree) == {name.replace("\x01\x0c", r"\x01\x0c"): 2 for name in ODD_NAMES} | {"x": 0}


def test_the_plot_takes_the_best_connected_part():
    lone = [(f"a{number}", "r", f"b{number}", 0.99) for number in range(50)]
    ladder = [(f"n{number}", "r", f"n{number + step}", 0.5) for number in range(30) for step in (1, 2)]
    chosen = graph_plot.best_connected(graph_of(lone + ladder).edges)
    assert len(chosen) == graph_plot.MAX_EDGES
    assert nx.is_connected(nx.Graph([(edge.head, edge.tail) for edge in chosen]))


@pytest.mark.parametrize("text", ["It rained.", "Ann was born in Ann.", "$x^$ measures $\\bad$y"])
def test_any_graph_is_drawn(model, litrig, text):
    litrig("extract", "run", write("a.txt", text), "--out", "g.ttl", "--plot")
    assert Path("g.png").read_bytes().startswith(b"\x89PNG")
