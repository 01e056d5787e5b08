"""GraphMERT's extraction: its queries, its metrics, and the way from sentences to a graph."""

import json
from pathlib import Path

import pytest
import torch

from litrig import workflows
from litrig.core import UserError
from litrig.core.triples import Extracted, Passage, Triple, head_id, name_key
from litrig.core.triples.lexicon import Lexicon
from litrig.lit_models import GraphMERT
from litrig.lit_models.graph.triple_metrics import TripleMetrics
from litrig.lit_models.nets.extraction_heads import query_batch
from litrig.lit_models.nets.graphmert import HGAT, SharedHGAT, take_rows
from tests.inputs import synthetic_code, synthetic_sentences


def test_a_query_changes_neither_the_text_nor_another_query():
    net = GraphMERT(vocab_size=20, relations=["a"], mnm="both", layers=2, heads=2, width=8, extraction=True).net.eval()
    for weight in net.parameters():
        weight.data += 0.2 * torch.randn_like(weight)

    def states(tokens, mentions):
        batch = query_batch(torch.tensor(tokens), torch.tensor(mentions), mask_token=4, masked_relation=1)
        return take_rows(net(batch), batch["grid"])

    alone = states([[0, 7, 8, 9, 2]], [[[1, 2]]])[0]
    padded = states([[0, 5, 6, 7, 8, 9, 2], [0, 7, 8, 9, 2, -1, -1]], [[[1, 5], [-1, -1]], [[1, 1], [1, 2]]])[1]
    torch.testing.assert_close(padded[[0, 1, 2, 3, 4, 8]], alone)
    assert not torch.allclose(padded[7], padded[8], atol=1e-2)


def test_shared_hgat_is_hgat_with_scaled_copies_of_one_matrix():
    shared, plain = SharedHGAT(3, 4, 0.0), HGAT(3, 4, 0.0)
    for weight in shared.parameters():
        torch.nn.init.normal_(weight)
    plain.load_state_dict({"maps": (1 + shared.scales)[..., None] * shared.map.weight, "scorers": shared.scorers})
    inputs = torch.randn(5, 4), torch.randn(5, 2, 4), torch.ones(5, 2).tril().bool(), torch.tensor([2, 0, 1, 2, 0])
    torch.testing.assert_close(shared(*inputs), plain(*inputs))


def test_whole_triples_are_counted_by_group_and_the_threshold_suits_held_out_heads():
    lexicon = Lexicon.learn([], ["livesIn", "knows"], [head_id("Ann")], is_code=False)
    truth = [("Ann", 0, "Oslo"), ("Bob_Lee", 0, "Rome"), ("Bob_Lee", 1, "Eve")]
    passage = Passage("Ann lives in Oslo, and Bob Lee in Rome.", [Triple(*triple, [], []) for triple in truth])
    guesses = [
        ("Ann", "livesIn", "Oslo", 0.9),
        ("Ann", "livesIn", "Rome", 0.6),
        ("bob lee", "livesIn", "Rome", 0.32),
        ("Bob Lee", "knows", "Rome", 0.27),
    ]
    metrics = TripleMetrics()
    metrics.update([passage], [[Extracted(*guess, (0, 1), (0, 1)) for guess in guesses]], lexicon)
    metrics.choose_threshold()
    values = {name: float(value) for name, value in metrics.compute().items()}
    expected = {"threshold": 0.3, "triples": 3, "triple_precision": 2 / 3, "triple_recall": 2 / 3}
    expected |= {"held_out_heads/triple_precision": 1, "held_out_heads/triple_recall": 0.5}
    expected |= {"seen_heads/triple_precision": 0.5, "seen_heads/triple_f1": 2 / 3}
    expected |= {"tail_in_text/triple_f1": 0.8, "tail_not_in_text/triple_f1": 0, "tail_not_in_text/triples": 1}
    assert {name: values[name] for name in expected} == pytest.approx(expected)


def as_set(triples):
    return {tuple(map(name_key, triple)) for triple in triples}


@pytest.mark.slow
def test_from_sentences_to_the_graph_of_new_text(litrig):
    synthetic_sentences("sentences.jsonl", 400)
    options = [
        "--data.path=sentences.jsonl",
        "--data.extract=true",
        "--data.vocab_size=330",
        "--data.test_fraction=0.1",
    ]
    options += ["--trainer.max_steps=150", "--checkpoint.monitor=val/triple_f1", "--checkpoint.mode=max"]
    assert "val/triple_f1" in litrig("fit", "--config=graphmert-demo", "--run_dir=run", *options)
    printed = litrig("test", "--run_dir=run")
    assert "held out heads" in printed and "tail not in text" in printed and "triple_recall" in printed
    tested = json.loads(Path("run/metrics/test.json").read_text())
    assert tested["test/held_out_heads/triple_f1"] > 0.85
    assert tested["test/threshold"] == pytest.approx(workflows.load("run").threshold)

    records = synthetic_sentences("new.jsonl", 40, seed=1)
    Path("new.txt").write_text("\n".join(record["text"] for record in records))
    rows = workflows.extract("run", "new.txt")
    found = as_set((str(row["line"]), row["head"], row["relation"], row["tail"]) for row in rows)
    true = as_set((str(line), *triple) for line, one in enumerate(records, start=1) for triple in one["triples"])
    assert 2 * len(found & true) / (len(found) + len(true)) > 0.85
    assert any(row["tail"].endswith(" language") for row in rows) and "birthPlace" in {row["relation"] for row in rows}
    assert all(row["evidence"] == records[row["line"] - 1]["text"] for row in rows)
    as_written = workflows.extract("run", "new.txt", as_written=True)
    assert len(as_written) >= len(rows) and all(row["tail"] in row["evidence"] for row in as_written)
    assert workflows.extract(workflows.export("run", "export"), "new.txt") == rows
    with pytest.raises(UserError, match="more than 126 tokens"):
        workflows.load("run").extract(["It rained. " * 100])
    with pytest.raises(UserError, match="not one string"):
        workflows.load("run").extract("It rained.")

    # A whole file is scored, and a relation that the model does not know is missed.
    stranger = {"text": "It rained.", "triples": [["It", "fell", "rained"], ["It", "poured", "rained"]]}
    Path("new.jsonl").write_text("\n".join(map(json.dumps, [*records, stranger])))
    whole = workflows.test("run", data={"path": "new.jsonl", "test_fraction": 1})
    assert whole["test/triples"] == len(true) + 2
    assert whole["test/triple_recall"] == pytest.approx(len(found & true) / (len(true) + 2))


def test_a_model_that_only_completes_can_go_on_to_learn_extraction(litrig):
    synthetic_sentences("sentences.jsonl", 40)
    fit = ["fit", "--config=graphmert-demo", "--data.path=sentences.jsonl", "--trainer.max_steps=1"]
    litrig(*fit, "--run_dir=plain")
    assert "start anew" in litrig(*fit, "--run_dir=run", "--init_from=plain", "--data.extract=true", "--model.lr=1e-20")
    before, after = workflows.load("plain"), workflows.load("run")
    assert after.can_extract and not before.can_extract
    torch.testing.assert_close(after.net.encoder.state_dict(), before.net.encoder.state_dict())


@pytest.mark.slow
def test_a_tail_of_more_than_seven_tokens_is_extracted_whole():
    records = synthetic_sentences("sentences.jsonl", 400)
    for number, record in enumerate(records[:150]):
        head, motto = f"Ka{number}", " ".join(str(number * 7919 + 10**8)[: 7 + number % 3]) + " go"
        record.update(text=f"{head} says {motto} daily.", triples=[[head, "motto", motto]])
    Path("sentences.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = {"path": "sentences.jsonl", "extract": True, "vocab_size": 330}
    workflows.fit("graphmert-demo", "run", data=data, trainer={"max_steps": 200})
    (triples,) = workflows.load("run").extract(["Ka77 says 1 0 0 4 4 9 2 7 3 go daily."])
    assert triples[0][:3] == ("Ka77", "motto", "1 0 0 4 4 9 2 7 3 go")


@pytest.mark.slow
def test_a_code_model_extracts_from_python_source(litrig):
    synthetic_code(Path("code"), 30)
    data = {"path": "code", "extract": True, "vocab_size": 330, "batch_size": 4}
    workflows.fit("graphmert-demo", "run", data=data, trainer={"max_steps": 300})
    (source,) = synthetic_code(Path("new"), 1, seed=1)
    lines = source.read_text().splitlines()
    rows = workflows.extract("run", "new", relations="inherits")
    assert len(rows) >= 3
    assert all(lines[row["line"] - 1] == row["evidence"] == f"class {row['head']}({row['tail']}):" for row in rows)
    Path("a.txt").write_text("Text.")
    assert "trained on Python source" in litrig("extract", "run", "a.txt", status=2)
