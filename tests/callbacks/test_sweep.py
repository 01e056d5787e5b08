"""Every callback that Lightning ships and every argument of its Trainer, stopped at every batch of a tiny run.

docs/exceptions.md has the result.
"""

import inspect
from pathlib import Path

import lightning
import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st
from lightning.pytorch import callbacks
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from tests.callbacks.sweep_cases import CASES, NOT_SWEPT, assert_same_outcome, batch_clock
from tests.callbacks.test_their_loaders import LOADERS
from tests.stock import Project, Trace, assert_same_module, new_run_dir

pytestmark = pytest.mark.usefixtures(batch_clock.__name__)
EXCEPTIONS = Path(__file__).parents[2] / "docs" / "exceptions.md"


@pytest.fixture(autouse=True)
def not_left_deterministic():
    yield
    torch.use_deterministic_algorithms(False)


def test_every_callback_and_argument_is_swept_or_has_a_reason():
    shipped = {*callbacks.__all__, *inspect.signature(lightning.Trainer).parameters}
    swept = {name for case in CASES.values() for name in case.names()}
    assert shipped - swept == set(NOT_SWEPT)


def test_the_manual_lists_each_exception():
    page = EXCEPTIONS.read_text(encoding="utf-8")
    assert [name for name in NOT_SWEPT if f"`{name}`" not in page] == []
    for case in CASES.values():
        assert not case.obstacle or any(f"`{name}`" in page for name in case.names()), case.obstacle


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_resumes_exactly_or_says_why_not(name, capsys):
    case = CASES[name]
    project = case.project()
    if case.obstacle:
        project.fit("run", Trace(stop_in="on_train_batch_start", calls_left=1, crashes=True))
        assert f"will not be exact. {case.obstacle}" in capsys.readouterr().err
    expected = Trace()
    whole = project.fit("whole", expected)
    pieces = [project.fit_in_pieces("on_train_batch_end", 1), project.fit_stopped_in_each_validation()]
    assert pieces[0][2] > 1, "It was hardly stopped."
    assert case.obstacle or "WARNING" not in capsys.readouterr().err
    for cut, trace, _ in pieces:
        assert_same_module(whole, cut)
        if case.is_exact:
            assert trace.events == expected.events
            assert_same_outcome(whole, cut)
    if case.is_exact:
        crashed, _, _ = project.fit_in_pieces("on_train_batch_end", 7, crashes=True, checkpoint={"every_n_steps": 2})
        assert_same_outcome(whole, crashed, with_files=False)
    again = Trace()
    assert_same_outcome(whole, project.fit("whole", again))
    assert not again.events


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_unbroken_it_trains_as_under_a_stock_trainer(name):
    case = CASES[name]
    case.project(is_random=False).assert_trains_as_stock(case.has_draws)


def test_a_run_that_stopped_early_stays_finished_though_swa_has_added_an_epoch():
    project = combined([CASES["stopping in an epoch"], CASES["swa linear"]], LOADERS["with replacement"])
    assert project.fit("run").global_step == project.fit("run").global_step == 7


def combined(cases, make_loader):
    def options():
        own = [case.options() for case in cases]
        merged = {name: value for one in own for name, value in one.items()}
        return merged | {"callbacks": [callback for one in own for callback in one.get("callbacks", [])]}

    module = max((case.module for case in cases), key=lambda kind: len(kind.__mro__))
    return Project(type("Net", (module,), {"train_dataloader": lambda self: make_loader()}), options)


def is_accepted_by_a_stock_trainer(project):
    try:
        project.fit(new_run_dir(), stock=True)
    except (MisconfigurationException, ValueError, RuntimeError, KeyError):
        return False
    return True


EXACT = [name for name, case in CASES.items() if not case.obstacle]
#: In which hook, after how many of its calls, and whether nothing is saved then.
STOPS = st.tuples(
    st.sampled_from(["on_train_batch_end", "on_validation_batch_start", "on_train_epoch_end", "on_train_epoch_start"]),
    st.integers(1, 6),
    st.booleans(),
)


@pytest.mark.slow
@seed(0)
@settings(max_examples=25, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(st.randoms(use_true_random=True), st.lists(STOPS, min_size=2, max_size=3))
def test_any_combination_resumes_exactly(choice, stops):
    names, loader = choice.sample(EXACT, 3), choice.choice(list(LOADERS))
    note(f"{names} on the loader {loader}")
    project = combined([CASES[name] for name in names], LOADERS[loader])
    assume(is_accepted_by_a_stock_trainer(project))
    whole = project.fit(new_run_dir())
    run_dir = new_run_dir()
    for hook, calls, crashes in stops:
        calls = calls if "batch" in hook else 1 + calls % 2
        project.fit(run_dir, Trace(stop_in=hook, calls_left=calls, crashes=crashes), checkpoint={"every_n_steps": 2})
    assert_same_module(whole, project.fit(run_dir))
