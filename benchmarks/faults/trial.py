"""One run: draws its faults, types its command until it has finished, and lists what went wrong."""

import contextlib
import os
import random
import shutil
import signal
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch
from filelock import FileLock

from benchmarks.faults.launchers import FORK, LAUNCHERS, launch, session_members
from benchmarks.faults.plan import FAULTS_A_RUN, KINDS, draw_faults, events, faults_met, note, write_faults
from benchmarks.faults.saboteur import flip_a_bit, kill, send
from benchmarks.faults.subjects import PREPARED, SUBJECTS
from litrig.callbacks.resume import writer
from litrig.core.run.folder import RunFolder
from litrig.core.run.restarts import read_restarts
from tests.kills import same_weights
from tests.processes import Command, wait_for

#: A command that records no event for this long has hung.
HANG_SECONDS = 150
_LONGEST_START_UP = 1.0
_ROTA = [name for name, launcher in LAUNCHERS.items() for _ in range(launcher.share)]


def choose(seed):
    """Any 20 seeds in a row give each launcher its share, and each launcher takes its subjects in turn."""
    name = _ROTA[seed * 7 % len(_ROTA)]
    needs = LAUNCHERS[name].has & {"litrig fit"}
    subjects = [subject for subject, one in SUBJECTS.items() if needs <= one.has]
    turn = sum(_ROTA[earlier * 7 % len(_ROTA)] == name for earlier in range(seed))
    return subjects[(turn + 3 * list(LAUNCHERS).index(name)) % len(subjects)], name


class Trial:
    def __init__(self, folder, subject, launcher, faults):
        self.subject, self.launcher, self.faults = subject, launcher, faults
        self.has = LAUNCHERS[launcher].has
        self.problems = []
        #: The indices of the faults whose full disk ended a start.
        self.fatal_disks = set()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        os.chdir(folder)
        write_faults(faults)
        self._put_data_back()

    def _put_data_back(self):
        if name := SUBJECTS[self.subject].data:
            shutil.copytree(PREPARED / name, "data", dirs_exist_ok=True)

    def run(self):
        """Returns the final weights, or None if the run did not get there."""
        for attempt in range(FAULTS_A_RUN + 3):
            before = faults_met()
            restarts = len(read_restarts(RunFolder("run")))
            status, output = self._type_command(attempt)
            met = self.faults[before : faults_met()]
            if _needed_the_disk(output):
                self.fatal_disks |= {index for index, one in enumerate(met, before) if one.kind == "full disk"}
            if status is not None:
                self._judge(met, before, status, output, restarts)
            if any(fault.kind == "token file changed" for fault in met):
                self._put_data_back()
            if status == 0:
                saved = torch.load("run/checkpoints/last.ckpt", weights_only=True)
                averaged = {f"ema.{name}": one for name, one in saved.get("ema_state_dict", {}).items()}
                return saved["state_dict"] | averaged
            if not met:
                break
        self.note_problem("could not resume", output[-600:])
        return None

    def note_problem(self, what, detail):
        self.problems.append({"what": what, "after fault": faults_met() - 1, "detail": detail})

    def _next_fault(self, phase):
        return next((fault for fault in self.faults[faults_met() :][:1] if fault.phase == phase), None)

    def _type_command(self, attempt):
        while fault := self._next_fault("between starts"):
            if not (files := sorted(Path("run/shard-cache").glob("*/features"))):
                del self.faults[faults_met()]  # nothing has been cached yet
                write_faults(self.faults)
                continue
            note("fault", faults_met())
            file = files[int(fault.chance * len(files))]
            flip_a_bit(file) if fault.after_hooks % 2 and file.stat().st_size else os.truncate(file, 8)
        typed = events().count(("typed", 0))
        fault = self._next_fault("start-up")
        command = Command([self.subject, self.launcher], f"output-{attempt}.txt", target=launch, forks=FORK)
        if fault:
            wait_for(lambda: events().count(("typed", 0)) > typed or not command.is_running(), HANG_SECONDS, 0.01)
            time.sleep(fault.chance * _LONGEST_START_UP)
            if command.is_running():
                note("fault", faults_met())
                with contextlib.suppress(ProcessLookupError):
                    send(fault, command.pid)
        return self._wait(command), command.text

    def _wait(self, command):
        """Returns the exit status, or None after a hang."""
        status = None
        began = time.time()
        while command.is_running():
            last_event = max(began, Path("events").stat().st_mtime)
            if time.time() - last_event > HANG_SECONDS:
                self.note_problem("hang", command.text[-600:])
                break
            time.sleep(0.05)
        else:
            status = command.wait()
            try:
                wait_for(lambda: not session_members(command.pid), 30, pause=0.1)
            except TimeoutError:
                self.note_problem("process left", command.text[-600:])
        for pid in session_members(command.pid):
            kill(pid)
        return status

    def _judge(self, met, first_index, status, output, restarts_before):
        """Checks the exit status, and that the run's log and its list of restarts name what happened."""
        if status not in self._right_statuses(met, output):
            self.note_problem("wrong status", f"{status} after {[fault.kind for fault in met]}: {output[-600:]}")
        if any(fault.kind == "run folder deleted" for fault in met):
            if Path("run/checkpoints/last.ckpt").exists():
                self.note_problem("wrong status", "It went on in a folder that had been deleted.")
            return
        if not met or (_has_full_disk(met) and _needed_the_disk(output)):
            return
        log = Path("run/train.log").read_text() if Path("run/train.log").exists() else ""
        for index, fault in enumerate(met, first_index):
            said = {"exception": f"synthetic fault {index}", "out of memory": "Out of memory"}.get(fault.kind, "")
            said = "time.sleep(3600)" if fault.kind.startswith("hang") else said
            if said not in log:
                self.note_problem("cause not logged", f"{fault.kind}: {output[-600:]}")
        if "litrig fit" in self.has:
            crashes = sum(fault.effect == "crash" for fault in (met if status == 0 else met[:-1]))
            if (listed := len(read_restarts(RunFolder("run"))) - restarts_before) != crashes:
                self.note_problem("cause not logged", f"{listed} restarts are listed for {crashes} crashes")

    def _right_statuses(self, met, output):
        right = {1} if _needed_the_disk(output) and _has_full_disk(met) else set()
        if not met or met[-1].effect == "none":
            return right | {0}
        fault = met[-1]
        signum = KINDS[fault.kind].signum
        if "`max_" in output or "inished at step" in output or "already finished" in output:
            right.add(0)  # it came too late
        is_restarted = fault.effect == "crash" and fault.to == "rank" and "restarts" in self.has
        if is_restarted:
            return right | {0} | ({1} if "in the same way before" in output else set())
        if "torchrun" in self.has:
            return right | {1, 128 + signum, signum}
        if fault.effect == "mistake":
            return right | {1 if fault.kind == "run folder deleted" else 2}
        if fault.effect == "stop":
            return right | {128 + signum}
        has_survivor = LAUNCHERS[self.launcher].ranks > 1 and fault.to == "rank"
        return right | {128 + signum if signum else 1} | ({1, 128 + signal.SIGKILL} if has_survivor else set())


def _needed_the_disk(output):
    """A full disk may end a run through its checkpoint, or through the semaphore of a new loader worker's queue."""
    return "Cannot write a checkpoint" in output or "SemLock" in output


def _has_full_disk(faults):
    return any(fault.kind == "full disk" for fault in faults)


def steps_lost(history):
    """Returns, by the index of the last fault before each start, the finished steps which that start did again."""
    lost = {}
    finished = 0
    culprits = []
    for what, number in history:
        if what == "fault":
            culprits.append(number)
        elif what == "finished":
            finished = number
        elif what == "began":
            lost[tuple(culprits)] = max(0, finished - number)
            finished, culprits = number, []
    return lost


def _reference(scratch, subject, launcher):
    """Returns the weights of the run with no faults, and with no agent. One worker makes them for all."""
    launcher = {"one process, --restarts": "one process", "ddp, --restarts": "ddp", "ddp_fork": "ddp"}.get(
        launcher, launcher.removesuffix(" --max-restarts")
    )
    folder = scratch / f"unbroken {subject}, {launcher}"
    file = scratch / f"{folder.name}.pt"
    with FileLock(f"{file}.lock"):
        if not file.exists():
            trial = Trial(folder, subject, launcher, [])
            weights = trial.run()
            assert not trial.problems, (folder, trial.problems)
            torch.save(weights, file)
    return torch.load(file)


def run_trial(seed, scratch):
    """Returns the run's row of results. Its folder is kept if anything went wrong."""
    subject, name = choose(seed)
    launcher = LAUNCHERS[name]
    os.environ.pop("TWO_NODES", None)
    if "torchrun" in launcher.has:
        os.environ["TWO_NODES"] = "1"
    expected = _reference(scratch, subject, name)
    # Checkpoints this small are otherwise all written in the foreground.
    writer.SMALLEST_IN_BACKGROUND = 0 if seed // len(_ROTA) % 2 else sys.maxsize
    faults = draw_faults(random.Random(seed), launcher.has | SUBJECTS[subject].has, launcher.ranks)
    trial = Trial(scratch / f"seed-{seed}", subject, name, faults)
    weights = trial.run()
    if weights is not None and not same_weights(weights, expected):
        trial.note_problem("different", "")
    met = [asdict(fault) | {"steps lost": 0} for fault in faults[: faults_met()]]
    for culprits, count in steps_lost(events()).items():
        if count and culprits:
            # The first that ended a start is to blame. Any later one struck before the next start had trained.
            ends = [index for index in culprits if faults[index].effect != "none" or index in trial.fatal_disks]
            blamed = (ends or culprits)[0]
            met[blamed]["steps lost"] += count
            if faults[blamed].kind.startswith(("SIG", "stop file")) and faults[blamed].effect == "stop":
                trial.problems.append({"what": "step lost", "after fault": blamed, "detail": str(count)})
    log = Path("run/train.log").read_text() if weights is not None else ""
    for kind, said in SUBJECTS[subject].built_in.items():
        met.append({"kind": kind, "phase": "step", "steps lost": 0})
        if said not in log:
            trial.note_problem("cause not logged", kind)
    os.chdir(scratch)
    if not trial.problems:
        shutil.rmtree(f"seed-{seed}")
    return {"seed": seed, "subject": subject, "launcher": name, "faults": met, "problems": trial.problems}
