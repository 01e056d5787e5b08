"""workflows.fit takes what Python has, and an error names what its caller typed."""

import ast
import re
import warnings
from datetime import timedelta
from pathlib import Path

import lightning
import numpy as np
import pytest
import yaml
from lightning.pytorch.callbacks import LearningRateMonitor, Timer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy

from litrig import workflows
from litrig.core import UserError
from litrig.core.options import FLAGS, SECTIONS, respell, spelled_as
from litrig.datamodules import TokenFiles
from litrig.lit_models import GPT
from tests.inputs import synthetic_text
from tests.processes import ROOT
from tests.projects import TheirData, TheirModule, gpt_args


def fit(tokens, **options):
    tiny = {
        "model": {"layers": 1, "width": 64, "inner": 64, "ngram_buckets": 64},
        "data": {"path": tokens, "context": 16},
        "trainer": {"max_steps": 2, "val_check_interval": 2},
    }
    merged = {name: tiny[name] | value if name in tiny else value for name, value in options.items()}
    return workflows.fit("gpt-demo", "run", **tiny | merged)


class Counter(lightning.Callback):
    steps = 0
    validations = 0

    def on_train_batch_end(self, *_):
        self.steps += 1

    def on_validation_end(self, *_):
        self.validations += 1


def test_fit_takes_the_trainers_objects(tokens):
    first, last = Counter(), Counter()
    objects = {"logger": CSVLogger("logs"), "strategy": SingleDeviceStrategy(), "plugins": [Precision()]}
    callbacks = [first, LearningRateMonitor, last]
    limits = {"max_time": timedelta(days=1, seconds=61), "max_steps": np.int64(3)}
    trainer = fit(tokens, trainer={"callbacks": callbacks, **objects, **limits}).trainer

    assert first.steps == last.steps == 3
    start = trainer.callbacks.index(first)
    assert [type(one) for one in trainer.callbacks[start : start + 3]] == [Counter, LearningRateMonitor, Counter]
    assert trainer.logger is objects["logger"]
    assert trainer.strategy is objects["strategy"]
    assert trainer.precision_plugin is objects["plugins"][0]
    (timer,) = [one for one in trainer.callbacks if isinstance(one, Timer)]
    assert timer.time_remaining() == pytest.approx(86_461 - timer.time_elapsed())
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["max_time"] == "01:00:01:01"

    alone = Counter()
    workflows.validate("run", trainer={"callbacks": alone})
    assert alone.validations == 1


def test_fit_takes_classes_and_calls_nothing_deprecated():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = workflows.fit(run_dir="run", model=TheirModule, data=TheirData, trainer={"max_steps": 1})
    assert isinstance(module, TheirModule)
    assert not [str(one.message) for one in caught if "Jsonargparse" in one.category.__name__]
    with pytest.raises(UserError, match=r"^model holds an object.*use workflows\.trainer"):
        workflows.fit(run_dir="other", model=module)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {"heads": 5}}, 'model["width"] 64 must be a multiple of twice model["heads"] 5.'),
        ({"model": {"layers": "two"}}, 'model["layers"] must be a whole number, not two.'),
        ({"model": {"learning_rate": 1}}, 'GPT has no model["learning_rate"]. Did you mean model["lr"]?'),
        ({"lr": 1}, 'There is no lr. Did you mean model["lr"]?'),
        ({"trainer": {"calbacks": [Counter()]}}, 'Did you mean trainer["callbacks"]?'),
        ({"trainer": {"loger": Counter()}}, 'There is no trainer["loger"].'),
        ({"checkpoint": {"keep_last": 0}}, 'checkpoint["keep_last"] must be above 0'),
        ({"data": {"path": "a.txt", "val_fraction": 2}}, 'data["val_fraction"] 2.0 and data["test_fraction"]'),
        ({"ckpt_path": "no.ckpt"}, "ckpt_path "),
    ],
)
def test_an_error_in_fit_names_the_section(tokens, options, message):
    Path("a.txt").write_text(synthetic_text(3000))
    with pytest.raises(UserError) as error:
        fit(tokens, **options)
    assert message in str(error.value)
    assert "--" not in str(error.value).partition("See: litrig")[0]


def test_other_errors_name_the_argument(tokens):
    fit(tokens)
    calls = {
        "lr must be above 0": lambda: GPT(vocab_size=8, context=8, lr=0),
        "batch_size must be above 0": lambda: TokenFiles(tokens, batch_size=0),
        "val_check_interval must not be 0": lambda: workflows.trainer("other", val_check_interval=0),
        "vocab_size applies only to tokenizer bpe": lambda: workflows.prepare(
            "text", "demo:text", "out", tokenizer="char", vocab_size=300
        ),
        "temperature must not be negative": lambda: workflows.generate("run", temperature=-1),
    }
    for message, call in calls.items():
        with pytest.raises(UserError, match=f"^{message}"):
            call()


def test_an_error_in_raw_files_names_what_fit_can_be_given(litrig):
    Path("a.txt").write_text(synthetic_text(3000))
    printed = litrig(*gpt_args("a.txt", "run", "--data.val_fraction=2"), status=2)
    assert "--data.val_fraction 2.0 and" in printed
    assert "litrig prepare" not in printed
    Path("a.jsonl").write_text('{"body": "some text"}\n')
    advice = "These are options of `litrig prepare text`: run that first."
    assert f"--text_field. {advice}" in litrig(*gpt_args("a.jsonl", "run"), status=2)
    with pytest.raises(UserError, match=re.escape(f" text_field. {advice}")):
        fit("a.jsonl")


@pytest.mark.parametrize(
    "text",
    [
        "my --x file.txt",
        "notes --out.txt",
        "/data/a --x b/c.csv",
        "runs/gpt --seed 1 --model.lr 0.1",
        "runs/--out/x",
        "'a row with --out in it'",
        '"it\'s a row with --encoding in it"',
        "`litrig prepare text --out DIR`",
    ],
)
@pytest.mark.parametrize(
    ("spelling", "name"), [("flags", "--data.path"), ("sections", 'data["path"]'), ("arguments", "path")]
)
def test_the_users_own_text_stays(text, spelling, name):
    with spelled_as(spelling):
        once = respell(f"{text} does not exist. Give --data.path.")
        assert once == respell(once) == f"{text} does not exist. Give {name}."


def test_every_flag_in_a_message_is_one_that_is_respelled():
    """A flag that is missing from FLAGS would reach a caller in Python as it is."""
    only_on_the_command_line = {"help", "print_config", "version"}
    for package in ("core", "callbacks", "datamodules", "lit_models", "workflows"):
        for path in (ROOT / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                    flags = set(re.findall(r"(?<![^\s(])--([a-z][a-z0-9_]*)\b(?![-:])", node.value))
                    assert flags <= FLAGS | SECTIONS | only_on_the_command_line, path
