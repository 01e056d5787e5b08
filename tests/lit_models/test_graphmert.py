"""GraphMERT's arithmetic, what its masks hide, its metrics, and complete."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from litrig import workflows
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules import ChainGraphs
from litrig.datamodules.graphs.baselines import Baselines
from litrig.datamodules.graphs.masks import Hidden, Masker, shuffled
from litrig.datamodules.graphs.store import Graph, tail_type
from litrig.datamodules.prepare import prepare_graphs
from litrig.datamodules.prepare.graphs.chunks import Chunk
from litrig.lit_models import GraphMERT
from litrig.lit_models.graph.metrics import GraphMetrics, ranking_sums
from litrig.lit_models.graph.tails import likeliest_tails, tail_losses
from litrig.lit_models.nets.graphmert import path_lengths
from litrig.workflows.inference.completion import restore_spacing
from tests.dense_graphmert import dense_mlm_loss, dense_relation_loss, dense_states, densified
from tests.inputs import synthetic_code

TINY = {"layers": 2, "heads": 2, "width": 16, "inner": 24, "dropout": 0.0, "hgat_dropout": 0.0}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    prepare_graphs(synthetic_code(folder / "code", 30), folder / "graphs", vocab_size=330)
    return folder / "graphs"


def model_and_batch(graphs, model=None, **data):
    data = ChainGraphs(graphs, **{"batch_size": 3, **data})
    module = GraphMERT(**data.model_settings, **TINY | (model or {}))
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return module, next(iter(data.train_dataloader()))


def test_live_slots_give_the_loss_and_gradients_of_all_1024(graphs):
    module, batch = model_and_batch(graphs, mnm="relation")
    net, dense, weights = module.net, densified(batch), list(module.parameters())
    states = dense_states(net.encoder, dense)
    expected = 0.6 * dense_mlm_loss(net, states, dense) + 0.4 * dense_relation_loss(net, states, dense)
    loss = module.training_values(batch, False)["loss"]
    assert len(batch["tokens"]) < 0.25 * dense["tokens"].numel()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))


def test_path_lengths():
    slots, tails = torch.tensor([[0, 5, 128, 129, 130, 128 + 7 * 5]]), torch.tensor([[-1, -1, 0, 0, 1, 2]])
    assert path_lengths(slots, tails)[0, [0, 2]].tolist() == [[0, 5, 1, 1, 1, 6], [1, 6, 0, 1, 2, 7]]


@pytest.mark.parametrize("mnm", ["relation", "tail", "both"])
@pytest.mark.parametrize("switch", [True, False])
def test_every_parameter_gets_a_gradient_even_when_nothing_is_masked(graphs, mnm, switch):
    switches = dict.fromkeys(("hgat", "decay", "span_boundary", "copy_from_text"), switch)
    for rate in (0.3, 0.0):
        module, batch = model_and_batch(graphs, switches, mnm=mnm, mlm_rate=rate, mnm_rate=rate)
        values = module.training_values(batch, True)
        values["loss"].backward()
        assert values["loss"].isfinite() and (values["loss"] == 0) == (rate == 0)
        for name, weight in module.named_parameters():
            assert weight.grad.isfinite().all() and weight.grad.any() == (rate > 0), name


def test_a_batch_with_no_leaf_is_finite(graphs):
    data = ChainGraphs(graphs)
    data.store.arrays["graphs"] = data.store.arrays["graphs"].copy()
    data.store.arrays["graphs"]["tails"] = 0
    module, batch = GraphMERT(**data.model_settings, **TINY), next(iter(data.val_dataloader()))
    module.training_values(batch, True)["loss"].backward()
    module.validation_step(batch, 0)
    assert all(weight.grad.isfinite().all() for weight in module.parameters())
    assert all(value.isfinite() for value in module.split_metrics.compute().values())


@given(seed=st.integers(0, 10_000))
def test_what_is_hidden_cannot_affect_the_inputs(graphs, seed):
    data, random = ChainGraphs(graphs, mnm_rate=0.3), np.random.default_rng(seed)
    graph = shuffled(data.store[seed % 30], random)
    other, hidden = Graph(graph.roots, graph.tails.copy()), data.masker.choose(graph, np.random.default_rng(seed))
    other.tails["relation"][hidden.relations] = random.integers(12, size=hidden.relations.sum())
    other.tails["tokens"][hidden.tails] = random.integers(5, 300, (hidden.tails.sum(), 7))
    other.tails["length"][hidden.tails] = random.integers(1, 8, hidden.tails.sum())
    first = data.masker.lay_out(graph, hidden, 12)
    second = data.masker.lay_out(other, data.masker.choose(other, np.random.default_rng(seed)), 12)
    for name in first.keys() - {"relation_targets", "tail_targets"}:
        np.testing.assert_array_equal(first[name], second[name], name)

    leaves, targets = first["tokens"][first["slots"] >= 128], first["mlm_targets"]
    assert not np.isin(targets, leaves).any()
    assert not np.isin([*targets, *first["tail_targets"].ravel()], data.tokenizer.special).any()
    assert len(set(first["slots"])) == len(first["slots"]) and first["span_places"].max(initial=0) < 7


def test_the_rates_of_masking(graphs):
    data, random, counts = ChainGraphs(graphs), np.random.default_rng(0), np.zeros(4)
    for number in range(600):
        graph = data.store[number % 30]
        laid = data.masker.lay_out(graph := shuffled(graph, random), data.masker.choose(graph, random), 12)
        shown = laid["tokens"][laid["mlm_rows"]]
        counts += (
            len(graph.roots) - 2,
            len(shown),
            (shown == data.masker.mask).sum(),
            (shown == laid["mlm_targets"]).sum(),
        )
    assert counts[1] / counts[0] == pytest.approx(0.15, abs=0.005)
    assert counts[2:] / counts[1] == pytest.approx([0.8, 0.1], abs=0.03)


def test_validation_masks_are_fixed_and_training_masks_are_not(graphs):
    data = ChainGraphs(graphs, batch_size=1000)
    torch.testing.assert_close(next(iter(data.val_dataloader())), next(iter(data.val_dataloader())))
    loader = data.train_dataloader()
    first, second = (loader.dataset.make_batch(next(loader.order.draws(epoch, 0, 0))) for epoch in (0, 1))
    assert sorted(first["mlm_targets"].tolist()) != sorted(second["mlm_targets"].tolist())


def test_leaves_of_one_root_get_their_own_relations(graphs):
    module, batch = model_and_batch(graphs, mnm="relation", mnm_rate=0.5)
    rows = batch["relation_rows"]
    roots = (batch["cells"][rows] // batch["grid"].size(1) * 1024 + (batch["slots"][rows] - 128) // 7).tolist()
    first, second = next((a, b) for a, b in itertools.combinations(range(len(roots)), 2) if roots[a] == roots[b])
    logits = module.net.relation_head(module(batch)[rows])
    assert not torch.allclose(logits[first], logits[second], atol=1e-3)


@pytest.mark.parametrize("copy", [True, False])
def test_the_search_finds_the_likeliest_tails_with_the_probabilities_of_the_loss(graphs, copy):
    module, batch = model_and_batch(graphs, {"copy_from_text": copy})
    with torch.no_grad():
        tails = module.net.masked_tails(module(batch), batch)[torch.tensor([0])]
        found, chances = likeliest_tails(module.net, tails, [])
        scored = (-tail_losses(module.net, tails[torch.zeros(10).long()], found[0])).exp()
        singles = torch.full((module.hparams["vocab_size"], 7), -100)
        singles[:, 0] = torch.arange(len(singles))
        all_singles = (-tail_losses(module.net, tails[torch.zeros(len(singles)).long()], singles)).exp()
    torch.testing.assert_close(chances[0], scored)
    assert all_singles.sum() < 1 and chances[0, 0] >= all_singles.max() - 1e-7
    assert chances[0].tolist() == sorted(chances[0].tolist(), reverse=True)


def test_metrics_by_hand():
    metrics = GraphMetrics(4, {"tail_loss": 0.4})
    sums = {**ranking_sums("", torch.tensor([1, 4, 0, 2])), "tail_loss": (torch.tensor(6.0), torch.tensor(4))}
    metrics.update(sums, torch.tensor([0, 0, 1, 2]), {"": torch.tensor([0, 1, 1, 3])})
    expected = {"loss": 0.6, "tail_loss": 1.5, "tail_hits@1": 0.25, "tail_hits@10": 0.75, "tail_mrr": 1.75 / 4}
    assert metrics.compute() == pytest.approx(expected | {"relation_f1": (2 / 3 + 2 / 3 + 0) / 3})


def test_baselines_by_hand(graphs):
    tokenizer = ChainGraphs(graphs).tokenizer
    king, queen, fool, now = (tokenizer.encode(word).tolist() for word in ("king", "queen", "fool", "now"))
    chunk = Chunk([*now, *king, *queen, *fool])
    for tail in (fool, queen, now):
        chunk.hang(range(len(now), len(now) + len(king)), 0, tail)
    graph = Graph(np.array(chunk.roots), np.array(chunk.tails, tail_type("<u2")))
    hidden = Masker(tokenizer).choose(graph, np.random.default_rng(0))
    hidden = Hidden(hidden.roots, hidden.spans, hidden.relations, ~hidden.tails)
    ranks = Baselines({"tails": [{"the": 9, "fool": 2}]}, tokenizer).ranks(graph, hidden)
    assert {name: own.tolist() for name, own in ranks.items()} == {"frequent_ranks": [2, 0, 0], "copy_ranks": [1, 2, 3]}


@pytest.fixture(scope="module")
def trained(graphs):
    run = graphs.parent / "run"
    model = {"width": 32, "inner": 32, "layers": 1, "lr": 0.02}
    workflows.fit(
        "graphmert-demo", run, model=model, data={"path": graphs, "batch_size": 8}, trainer={"max_steps": 150}
    )
    return run


def test_it_learns_and_the_batch_size_changes_no_metric(trained):
    results = workflows.validate(trained)
    assert results["val/tail_hits@1"] > results["val/frequent/tail_hits@1"] + 0.1
    assert results["val/relation_accuracy"] > results["val/frequent/relation_accuracy"] + 0.2
    assert workflows.validate(trained, data={"batch_size": 1}) == pytest.approx(results, abs=1e-5)


def test_telemetry_counts_graphs_and_their_live_slots(trained):
    row = json.loads((trained / "telemetry.jsonl").read_text().splitlines()[0])
    assert 50 < row["tokens_per_second"] / row["samples_per_second"] < 1024


def test_a_validation_that_hides_no_triple_says_so(litrig, trained):
    assert "val/loss is of the text alone" in litrig("validate", trained, "--data.mnm_rate=0")
    assert "WARNING" not in litrig("validate", trained)


def test_predict_embeds_every_graph(trained, graphs):
    table = pq.read_table(workflows.predict(trained)).to_pydict()
    assert table["index"] == list(range(json.loads((graphs / "meta.json").read_text())["records"]["graphs"]))
    assert (table["source"][0], table["line"][0], len(table["embedding"][0])) == ("module0.py", 1, 32)


def test_complete(litrig, trained):
    text = "x = 1\n" * 200 + "class King(Base):\n    def fool_now(self, now: int):\n        return now\n"
    printed = litrig("complete", trained, "--text", text, "--head", "King", "--relation", "Inherits", "--top_k", 3)
    chances, tails = zip(*(line.split(None, 1) for line in printed.splitlines()[:3]), strict=True)
    assert tails[0] == "Base" and float(chances[0]) > 0.5 and sum(map(float, chances)) <= 1.001

    with Path("queries.csv").open("w", newline="") as file:
        rows = [["Head", "Relation", "Text"], ["King", "inherits", text], ["=a", "calls", "f(x =a)"]]
        csv.writer(file, delimiter=";").writerows(rows)
    litrig("complete", trained, "--queries", "queries.csv", "--out", "tails.csv", "--top_k", 3)
    with Path("tails.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["query"], row["head"]) for row in rows] == [("1", "King")] * 3 + [("2", "'=a")] * 3
    assert float(rows[0]["probability"]) == pytest.approx(float(chances[0]), abs=1e-4)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--text=class Kingdom: pass", "--head=King", "--relation=inherits"], "'King' is not in the text"),
        (["--text=class King: pass", "--head=King", "--relation=rules"], "'rules' is unknown. Known: calls"),
        (["--text=class King: pass"], "Give --text, --head and --relation"),
        (["--queries=queries.jsonl"], "Line 2 of queries.jsonl: The head 'b' is not in the text"),
    ],
)
def test_complete_names_what_is_wrong(litrig, trained, args, message):
    Path("queries.jsonl").write_text("\n".join(json.dumps({"text": "a", "head": h, "relation": "calls"}) for h in "cb"))
    assert message in litrig("complete", trained, *args, status=2)


def test_complete_answers_the_good_queries_and_lists_the_bad(trained, capsys):
    rows = ["f(a),f,calls", "f(a),,calls", "f(a),g,calls", "f(a, b),f,calls", "g(a),g,calls", *["f(a),f,rules"] * 30]
    Path("queries.csv").write_text("\n".join(["text,head,relation", *rows]))
    answers = workflows.complete(trained, queries="queries.csv", top_k=2)
    assert {(row["query"], row["head"]) for row in answers} == {(1, "f"), (5, "g")}
    printed = capsys.readouterr().err
    assert "Skipped 33 of 35 queries" in printed and "and 13 more" in printed and printed.count("Known: calls") == 1
    assert "Line 3 of queries.csv has no head" in printed and "Line 4 of queries.csv: The head 'g'" in printed


def test_a_leaf_does_not_give_away_a_masked_word_that_is_spelled_without_its_blank():
    tokenizer = Tokenizer.of_names(["<s>", "</s>", "<mask>", "self", "Ġself", "Ġother"])
    chunk = Chunk([0, 3, 5, 1])
    chunk.hang(range(2, 3), 0, [4, 5])
    graph, none = Graph(np.array(chunk.roots), np.array(chunk.tails, tail_type("<u2"))), np.array([False])
    laid = Masker(tokenizer).lay_out(graph, Hidden(np.array([0, 2, 5, 1]), np.array([[1, 2]]), none, none), 1)
    assert laid["tokens"].tolist() == [0, 2, 5, 1, 2, 5]


def test_a_tail_is_spelled_as_in_the_text_or_without_stray_blanks():
    assert restore_spacing("COVID - 19", "Of COVID-19, a - b") == "COVID-19"
    assert restore_spacing("a - b", "Of COVID-19, a - b") == "a - b"
    assert restore_spacing("os . path", "") == "os.path"
    assert restore_spacing("Crohn ' s disease", "") == "Crohn's disease"


def test_it_trains_and_validates_in_pure_bf16(graphs):
    module, batch = model_and_batch(graphs)
    module.bfloat16().training_values(batch, True)["loss"].backward()
    assert module.likeliest_tails(module(batch), batch)[1].isfinite().all()
