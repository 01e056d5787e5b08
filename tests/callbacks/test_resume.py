import shutil
import signal
import threading
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

from litrig import workflows
from litrig.core import Stopped, UserError
from tests.inputs import prepared_text
from tests.projects import (
    At,
    TheirData,
    TheirModule,
    assert_same_weights,
    crash,
    fit_theirs,
    gpt_args,
    history,
    last_checkpoint,
    signal_at,
)
from tests.stock import Crash

# The stranger's epoch is 5 steps of 2 micro-batches.
SETUPS = {
    "epochs": {},
    "steps": {"max_steps": 13, "val_check_interval": 3},
    "half epochs": {"val_check_interval": 0.5, "model": {"scheduler": "plateau"}},
    "every other epoch": {"check_val_every_n_epoch": 2, "accumulate_grad_batches": 1, "data": {"batch_size": 8}},
    "workers": {"max_steps": 10, "data": {"num_workers": 1}},
}


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert_same_weights(first, second, "best.ckpt")
    names = ("epoch", "their_loss", "val_loss", "lr", "grad_norm")
    assert history(first, *names) == history(second, *names)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(
    "hook",
    [pytest.param("on_train_batch_start", marks=pytest.mark.slow), "on_train_batch_end", "on_validation_batch_start"],
)
def test_a_signal_at_every_step_changes_nothing(setup, hook):
    whole, _ = fit_theirs("whole", **SETUPS[setup])
    steps = history("whole", "val_loss")
    if hook == "on_validation_batch_start":
        stops = [step for step, val_loss in steps if val_loss is not None]
    else:
        stops = [step - (hook == "on_train_batch_start") for step, _ in steps[:-1]]
    for step in stops:
        assert fit_theirs("broken", At(hook, step), **SETUPS[setup])[1] == 128 + signal.SIGTERM
    module, status = fit_theirs("broken", **SETUPS[setup])
    assert status == 0
    assert module.seen == whole.seen
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("setup", SETUPS)
def test_a_crash_goes_back_to_the_last_checkpoint_and_changes_nothing(setup):
    options = {"checkpoint": {"every_n_steps": 3}, **SETUPS[setup]}
    fit_theirs("whole", **options)
    for step in (1, 4, 5, 8):
        with pytest.raises(Crash):
            fit_theirs("broken", At("on_after_backward", step, action=crash), **options)
    fit_theirs("broken", **options)
    assert_same_run("whole", "broken")


def test_no_finished_step_is_lost_and_no_sample_repeats():
    whole, _ = fit_theirs("whole")
    first, status = fit_theirs("broken", At("on_after_backward", 6, signal.SIGINT))
    assert status == 130
    assert last_checkpoint("broken")["global_step"] == 7
    assert len(first.seen) == 7 * 8 and fit_theirs("broken")[0].seen == whole.seen


def test_a_validation_is_given_up_and_done_again():
    batches = []

    class Counter(lightning.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            batches.append((trainer.global_step, batch_idx))

    options = {"max_steps": 5, "num_sanity_val_steps": 0}
    assert fit_theirs("run", Counter(), At("on_validation_batch_start", 5), **options)[1] == 143
    assert not Path("run/checkpoints/best.ckpt").exists()
    fit_theirs("run", Counter(), **options)
    assert batches == [(5, 0), (5, 0), (5, 1), (5, 2)]
    assert last_checkpoint("run", "best.ckpt")["global_step"] == last_checkpoint("run")["global_step"] == 5


@pytest.mark.parametrize("interval", [1.0, 2])
def test_early_stopping_comes_at_the_same_step_and_stays(interval, capsys):
    def fit(run_dir, *callbacks):
        stopping = EarlyStopping("val_loss", min_delta=100, patience=3)
        return fit_theirs(run_dir, stopping, *callbacks, max_epochs=50, val_check_interval=interval)

    fit("whole")
    assert last_checkpoint("whole")["global_step"] == (20 if interval == 1.0 else 8)
    fit("broken", At("on_train_batch_end", 3))
    fit("broken", At("on_validation_batch_start", 10 if interval == 1.0 else 6))
    fit("broken")
    assert fit("broken")[0].trained_here() == 0
    printed = capsys.readouterr().err
    assert "already finished" in printed
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "muon"])
def test_gpt_resumes_exactly_after_its_folders_move(litrig, tokens, optimizer):
    flag = f"--model.optimizer={optimizer}"
    litrig(*gpt_args(tokens, "whole", flag))
    litrig(*gpt_args(tokens, "broken", flag, signal_at("on_after_backward", 2)), status=143)
    litrig(*gpt_args(tokens, "broken", flag, signal_at("on_validation_batch_start", 10)), status=143)
    shutil.move("broken", "moved")
    assert "Resuming at step 10" in litrig(*gpt_args(shutil.copytree(tokens, "copy"), "moved", flag))
    assert_same_weights("whole", "moved")
    assert history("whole", "train/loss", "val/loss", "lr") == history("moved", "train/loss", "val/loss", "lr")


@pytest.mark.parametrize("steps", [5, 8])
def test_a_finished_run_says_so_and_can_be_extended_at_the_floor(litrig, tokens, steps):
    litrig(*gpt_args(tokens, "run", steps=steps))
    before = Path("run/checkpoints/last.ckpt").stat().st_mtime_ns
    assert f"already finished, at step {steps}" in litrig(*gpt_args(tokens, "run", steps=steps))
    assert Path("run/checkpoints/last.ckpt").stat().st_mtime_ns == before
    litrig(*gpt_args(tokens, "run", steps=12))
    litrig(*gpt_args(tokens, "whole", f"--model.schedule_steps={steps}", steps=12))
    assert_same_weights("run", "whole")
    assert [lr for _, lr in history("run", "lr")[steps - 1 :]] == pytest.approx([0.01 * 0.02] * (13 - steps))


def test_more_epochs_extend_a_run():
    fit_theirs("whole")
    fit_theirs("run", max_epochs=1)
    fit_theirs("run")
    assert_same_run("whole", "run")


@pytest.mark.parametrize(
    ("change", "shown", "is_allowed"),
    [
        (["--model.lr=0.005"], "model.lr: 0.01 -> 0.005", True),
        (["--data.batch_size=4", "--trainer.accumulate_grad_batches=4"], "batch.micro: 8 -> 4", True),
        (["--data.batch_size=4"], "batch.global: 16 -> 8", False),
        (["--model.heads=4"], "model.heads: 2 -> 4", False),
        (["--model.layers=2"], "model.layers: 1 -> 2", False),
        (["--model.optimizer=adamw"], "model.optimizer: muon -> adamw", False),
        (["--seed_everything=5"], "seed_everything: 0 -> 5", False),
        (["--data.path=other"], "data.fingerprint", False),
    ],
)
def test_a_change_is_refused_with_the_way_forward(litrig, tokens, tmp_path, change, shown, is_allowed):
    prepared_text(tmp_path / "other", 2400, seed=1, test_fraction=0.1)
    litrig(*gpt_args(tokens, "run", signal_at("on_train_batch_end", 4)), status=143)
    kept = ("config.yaml", "telemetry.jsonl", "heartbeat.json", "checkpoints/last.ckpt")
    before = [Path("run", name).read_bytes() for name in kept]
    printed = litrig(*gpt_args(tokens, "run", *change), status=2)
    assert shown in printed
    assert ("add --allow_changes" if is_allowed else "--init_from run") in printed
    assert [Path("run", name).read_bytes() for name in kept] == before
    litrig(*gpt_args(tokens, "run", *change, "--allow_changes"), status=0 if is_allowed else 2)
    if is_allowed:
        (record,) = last_checkpoint("run")["callbacks"]["litrig.Checkpointing"]["changes"]
        assert record["step"] == 4
        assert shown.split(":")[0] in record["settings"]


def test_a_strangers_changed_dataset_is_refused():
    fit_theirs("run", At("on_train_batch_end", 4))
    for data, name in (({"size": 38}, "data.samples: 37 -> 38"), ({"seed": 1}, "data.probed_samples")):
        with pytest.raises(UserError, match=name):
            fit_theirs("run", data=data)


@pytest.mark.parametrize("stop", [("on_train_batch_end", 7), ("on_validation_batch_start", 5)])
def test_another_micro_batch_repeats_and_skips_nothing(stop):
    whole, _ = fit_theirs("whole")
    fit_theirs("run", At(*stop))
    second, _ = fit_theirs("run", data={"batch_size": 2}, accumulate_grad_batches=4, allow_changes=True)
    assert second.seen == whole.seen
    steps_and_validations = [
        [(s, e, v is None) for s, e, v in history(r, "epoch", "val_loss")] for r in ("whole", "run")
    ]
    assert steps_and_validations[0] == steps_and_validations[1]
    assert int(last_checkpoint("run")["optimizer_states"][0]["state"][0]["step"]) == 15


def test_a_new_learning_rate_is_the_one_in_force(litrig, tokens):
    fit_theirs("theirs", At("on_train_batch_end", 7))
    fit_theirs("theirs", model={"lr": 0.001}, allow_changes=True)
    expected = [0.01] * 5 + [0.008] * 2 + [0.0008] * 3 + [0.00064] * 5
    assert [lr for _, lr in history("theirs", "lr")] == pytest.approx(expected)

    lower = ["--model.lr=0.001", "--model.beta2=0.5"]
    litrig(*gpt_args(tokens, "ours", signal_at("on_train_batch_end", 4)), status=143)
    litrig(*gpt_args(tokens, "ours", *lower, "--allow_changes"))
    litrig(*gpt_args(tokens, "low", *lower))
    assert history("ours", "lr")[4:] == history("low", "lr")[4:]
    assert last_checkpoint("ours")["optimizer_states"][0]["param_groups"][0]["betas"] == (0.9, 0.5)


def test_going_back_to_a_kept_checkpoint_happens_once(litrig, tokens):
    keep = ["--checkpoint.every_n_steps=2", "--checkpoint.keep_last=-1"]
    litrig(*gpt_args(tokens, "run", *keep, signal_at("on_train_batch_end", 9)), status=143)
    cure = ["--allow_changes", "--model.lr=0.001", "--ckpt_path=run/checkpoints/step-00000004.ckpt"]
    printed = litrig(*gpt_args(tokens, "run", *cure, signal_at("on_train_batch_end", 7)), status=143)
    assert "Resuming at step 4" in printed
    assert last_checkpoint("run", "abandoned-1/last.ckpt")["global_step"] == 9
    smaller = ["--data.batch_size=4", "--trainer.accumulate_grad_batches=4"]
    assert "Resuming at step 7" in litrig(*gpt_args(tokens, "run", *cure, *smaller))
    assert history("run") == [(step,) for step in range(1, 13)]


def test_init_from_takes_the_weights_alone(litrig, tokens):
    litrig(*gpt_args(tokens, "source"))
    tuning = ["--init_from=source", "--model.lr=1e-20"]
    litrig(*gpt_args(tokens, "tuned", *tuning, signal_at("on_train_batch_end", 1), steps=2), status=143)
    assert last_checkpoint("tuned")["global_step"] == 1
    torch.testing.assert_close(
        last_checkpoint("tuned")["state_dict"], last_checkpoint("source", "best.ckpt")["state_dict"]
    )
    misfit = litrig(*gpt_args(tokens, "wide", *tuning, "--model.inner=32"), status=2)
    assert "net.blocks.0.up.weight: (64, 64) -> (32, 64)" in misfit
    assert "--model.heads 2, not 4" in litrig(*gpt_args(tokens, "heads", *tuning, "--model.heads=4"), status=2)
    shutil.rmtree("source")
    assert "Resuming at step 1" in litrig(*gpt_args(tokens, "tuned", *tuning, steps=2))


def test_the_stop_file_stops_once():
    assert fit_theirs("run", At("on_train_batch_end", 3, action=lambda _: Path("run/STOP").touch()))[1] == 143
    assert last_checkpoint("run")["global_step"] == 3
    Path("run/STOP").touch()
    threading.Event().wait(0.02)
    assert fit_theirs("run")[1] == 0


def test_the_same_trainer_resumes_and_handlers_come_back():
    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    fit_theirs("whole")
    lightning.seed_everything(0)
    model, stops = TheirModule(), [At("on_train_batch_end", 7, signal.SIGINT), At("on_validation_batch_start", 10)]
    trainer = workflows.trainer("run", max_epochs=3, accumulate_grad_batches=2, callbacks=stops, accelerator="cpu")
    for _ in stops:
        with pytest.raises(Stopped):
            trainer.fit(model, TheirData())
        assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    trainer.fit(model, TheirData())
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before
    assert_same_weights("whole", "run")


def test_training_runs_in_a_thread():
    thread = threading.Thread(target=fit_theirs, args=("run",))
    thread.start()
    thread.join()
    assert last_checkpoint("run")["global_step"] == 15


def test_another_runs_checkpoint_is_not_spliced_in():
    fit_theirs("other")
    fit_theirs("run", At("on_train_batch_end", 3))
    with pytest.raises(UserError, match="is of another run"):
        fit_theirs("run", ckpt_path="other/checkpoints/last.ckpt")


def test_a_mean_over_the_epoch_is_logged():
    class WithEpochMean(TheirModule):
        def training_step(self, batch, batch_idx):
            self.log("place", float(batch_idx), on_step=False, on_epoch=True)
            return super().training_step(batch, batch_idx)

    workflows.trainer("run", max_epochs=2, callbacks=[EarlyStopping("place")]).fit(WithEpochMean(), TheirData())
    assert history("run", "epoch", "place") == [(10, 0, 4.5), (20, 1, 4.5)]
