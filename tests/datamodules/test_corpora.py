"""Several corpora of text: their splits, weights and losses, and the runs that began before there were any."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from litrig import workflows
from litrig.core import UserError
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules import TokenFiles
from litrig.datamodules.loading.mixture import Mixture
from litrig.datamodules.prepare import prepare_text
from litrig.datamodules.prepare.corpora import find_corpora
from litrig.datamodules.prepare.splits import held_out_ends
from tests.inputs import synthetic_text
from tests.projects import assert_same_weights, history, signal_at
from tests.tiny_models import tiny_tokenizer

LOWER, UPPER = synthetic_text(6000), synthetic_text(2000, seed=1).upper()
SMALL = ["--model.layers=1", "--model.width=16", "--data.context=16", "--data.batch_size=4", "--trainer.max_steps=4"]


@pytest.fixture
def authors():
    Path("authors").mkdir()
    Path("authors/lower.txt").write_text(LOWER)
    Path("authors/upper.txt").write_text(UPPER)
    return "authors"


def decoded(folder, split):
    return Tokenizer.find(folder).decode(np.fromfile(f"{folder}/{split}.bin", "<u2").tolist())


def test_each_author_is_validated(authors):
    assert list(prepare_text(authors, "out", "char")["corpora"]) == ["lower", "upper"]
    assert decoded("out", "val") == f"{LOWER[5400:]}<|endoftext|>{UPPER[1800:]}"
    assert decoded("out", "train") == f"{LOWER[:5400]}<|endoftext|>{UPPER[:1800]}"
    prepare_text(authors, "first", "char", text_rules=1)
    assert decoded("first", "val") == UPPER[1200:]


@pytest.mark.parametrize(
    ("files", "inputs", "expected"),
    [
        (["in/a/1.txt", "in/a/2.txt", "in/b c.txt"], ["in"], {"a": 2, "b_c": 1}),
        (
            ["x/a.txt", "x/b.txt", "y/web/c.txt", "y/web/d.txt"],
            ["x/a.txt", "x/b.txt", "y/web"],
            {"a": 1, "b": 1, "web": 2},
        ),
        (["x/all.txt", "y/all.txt"], ["x/all.txt", "y/all.txt"], {"x": 1, "y": 1}),
        (["c4.00000-of-00002.txt.gz", "c4.00001-of-00002.txt.gz", "2024.txt"], ["*"], {"2024": 1, "c4": 2}),
        ([f"{number}.txt" for number in range(40)], ["."], {"all": 40}),
    ],
)
def test_what_a_corpus_is(files, inputs, expected):
    for path in map(Path, files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert {name: len(own) for name, own in find_corpora(inputs, lambda _: True, "").items()} == expected


@given(st.lists(st.lists(st.integers(1, 50_000), min_size=1, max_size=9), min_size=1, max_size=4))
def test_each_corpus_gives_its_share(lengths):
    parts = held_out_ends(dict(enumerate(lengths)), 0.2, 0.1)
    sizes = np.diff([0, *(part.end for part in parts)])
    assert sizes.min() > 0
    for corpus, own in enumerate(lengths):
        by_split = {
            split: sizes[[part[:2] == (corpus, split) for part in parts]].sum() for split in ("train", "val", "test")
        }
        assert sum(by_split.values()) == sum(own)
        assert abs(by_split["val"] - 0.2 * sum(own)) <= len(own)


@given(st.lists(st.tuples(st.integers(20, 60), st.integers(1, 5)), min_size=2, max_size=4), st.integers(1, 4))
def test_a_mixture_keeps_its_shares_and_is_fair_within_a_corpus(corpora, epochs):
    sizes, weights = (dict(zip("abcd", values, strict=False)) for values in zip(*corpora, strict=True))
    total = sum(sizes.values())
    drawn = [Mixture(sizes, weights).samples(np.arange(total), epoch) for epoch in range(epochs)]
    uses = np.split(np.bincount(np.concatenate(drawn), minlength=total), np.cumsum(list(sizes.values()))[:-1])
    for own, weight in zip(uses, weights.values(), strict=True):
        assert own.max() - own.min() <= 1
        assert abs(own.sum() / epochs - total * weight / sum(weights.values())) <= 1


def test_a_window_lies_within_its_corpus(authors):
    prepare_text(authors, "out", "char")
    data = TokenFiles("out", 32, 1, weights={"lower": 1, "upper": 3}, fit_val_tokens=32)
    loader = data.train_dataloader()
    windows = [data.tokenizer.decode(batch["targets"][0].tolist()) for _ in range(2) for batch in loader]
    assert all(window.isupper() or window.islower() for window in windows)
    assert np.mean([window.isupper() for window in windows]) == pytest.approx(0.75, abs=0.01)
    with pytest.raises(UserError, match="must be finite"):
        TokenFiles("out", weights={"lower": -1, "upper": 3}).windows("train")


def test_a_loss_for_each_corpus_and_a_weighted_run_resumes(litrig, authors):
    fit = ["fit", "--config=gpt-demo", f"--data.path={authors}", *SMALL, "--data.fit_val_tokens=16"]
    fit += ["--data.weights={lower: 1, upper: 2}"]
    litrig(*fit, "--run_dir=whole")
    litrig(*fit, "--run_dir=run", signal_at("on_after_backward", 1), status=143)
    assert "data.fingerprint" in litrig(*fit, "--run_dir=run", "--data.weights.upper=5", status=2)
    litrig(*fit, "--run_dir=run")
    assert_same_weights("whole", "run")
    assert all(map(math.isfinite, history("run", "val/loss/lower", "val/loss/upper")[-1]))

    metrics, model = workflows.validate("run"), workflows.load("run")
    ids = torch.from_numpy(model.tokenizer.encode(f"<|endoftext|>{UPPER[1800:]}", markers=True))
    logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(16)])
    assert metrics["val/loss/upper"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, ids[1:]).item(), rel=1e-5
    )
    assert metrics["val/loss"] == pytest.approx(
        (599 * metrics["val/loss/lower"] + 200 * metrics["val/loss/upper"]) / 799
    )


@pytest.mark.parametrize(("markers", "separators"), [(False, 1), (True, 2)])
def test_a_marker_in_a_text_is_text_unless_it_is_meant(capsys, markers, separators):
    tiny_tokenizer(eos_token="</s>").save_pretrained("model")
    Path("a.jsonl").write_text('{"text": "Now 5, down from <s>9</s>."}\n{"text": "Another page."}')
    prepare_text("a.jsonl", "out", "model", val_fraction=0, markers=markers)
    assert np.fromfile("out/train.bin", "<u2").tolist().count(1) == separators
    assert ("which is read as text" in capsys.readouterr().err) != markers


def without_the_new_options(run_dir):
    """Makes a run of text rules 1 look like one from before they had a number."""
    configs = [yaml.safe_load(Path(run_dir, "config.yaml").read_text())]
    checkpoints = {path: torch.load(path) for path in Path(run_dir, "checkpoints").glob("*.ckpt")}
    configs += [checkpoint["litrig"]["config"] for checkpoint in checkpoints.values()]
    options = [config["data"]["init_args"] for config in configs]
    for recorded in options + [checkpoint["datamodule_hyper_parameters"] for checkpoint in checkpoints.values()]:
        del recorded["text_rules"], recorded["markers"], recorded["weights"]
    Path(run_dir, "config.yaml").write_text(yaml.safe_dump(configs[0]))
    for path, checkpoint in checkpoints.items():
        torch.save(checkpoint, path)


def test_an_older_run_keeps_its_split_here_and_from_a_backup(litrig, authors):
    fit = ["fit", "--config=gpt-demo", f"--data.path={authors}", *SMALL]
    litrig(*fit, "--run_dir=whole", "--data.text_rules=1")
    litrig(*fit, "--run_dir=run", "--data.text_rules=1", signal_at("on_after_backward", 0), status=143)
    without_the_new_options("run")
    # The name that format 1's release gives to these files and settings.
    assert [path.name for path in Path("run/data").glob("[0-9a-f]*")] == ["3675aca6072b"]
    litrig(*fit, "--run_dir=run", "--backup.url=store", signal_at("on_after_backward", 2), status=143)
    shutil.rmtree("run")
    litrig(*fit, "--run_dir=run", "--backup.url=store")
    assert_same_weights("whole", "run")
    assert "corpora" not in json.loads(next(Path("run/data").glob("*/meta.json")).read_text())

    prepare_text(authors, "anew", "char")
    assert "with other parts of it held out" in litrig("validate", "run", "--data.path=anew")
