"""Runs a command twice unbroken and once with breaks, and gives the verdict."""

import dataclasses
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ...core.errors import UserError, require, require_positive
from ...core.messages import counted, say
from ...core.options import respell
from ...core.run.folder import RunFolder, StrPath
from .breaks import choose_breaks
from .comparison import Difference, differences, explanation, first_missing
from .plan import CLOSED_OBJECTS, Break, Plan, Record
from .starts import Start, start

Outcome = Literal["exact", "not repeatable", "not resumable"]
_LOGGED_WARNING = re.compile(r"^[\d-]+ [\d:]+ WARNING: (.*(?:\n[ \t].*)*)", re.MULTILINE)
_ONE_LINE = "Make the Trainer with litrig.workflows.trainer(run_dir, ...)"


@dataclass
class Verdict:
    """What :func:`check` found. It is true if the resume was exact, and prints as the command's report."""

    outcome: Outcome
    #: The headline, and then the details.
    lines: list[str]
    warnings: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.outcome == "exact"

    def __str__(self) -> str:
        details = [f"  {line}" for line in self.lines[1:]]
        return "\n".join([*(f"WARNING: {warning}" for warning in self.warnings), self.lines[0], *details])


def check(command: str | Sequence[StrPath], steps: int = 30, fits: int = 1, timeout: float = 600) -> Verdict:
    """Finds out whether a training command resumes exactly, without touching its real run.

    Args:
        command: Such as ``"python train.py"``. It must call :func:`trainer` or :func:`fit`, or be ``litrig fit``.
        steps: How many optimizer steps to compare; up to twice as many, to reach an epoch's end or a validation.
        fits: How many calls of ``fit`` the script may make. Nothing after the last of them runs.
        timeout: Give up after this many seconds without a batch.
    """
    words = [command] if isinstance(command, str) else [os.fspath(word) for word in command]
    if len(words) == 1 and not os.path.isfile(words[0]):  # noqa: PTH113, as a Path raises on a long name
        words = _split(words[0])
    require(words, "Give the command to check, such as: litrig check -- python train.py")
    require(steps >= 2, f"--steps must be at least 2, not {steps}.")
    require_positive("", fits=fits, timeout=timeout)
    with tempfile.TemporaryDirectory(prefix="litrig-check-") as name:
        folder = Path(name).resolve()
        trial = _Trial(words, Plan(str(folder / "scratch"), steps, fits), folder, timeout)
        verdict = trial.run()
        verdict.warnings = list(dict.fromkeys(trial.warnings))
        return verdict


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise UserError(f"Cannot split the command into words: {error}. Check its quotes.") from error


class _Trial:
    def __init__(self, command: list[str], plan: Plan, folder: Path, timeout: float) -> None:
        self.warnings: list[str] = []
        self._command = command
        self._plan = plan
        self._folder = folder
        self._timeout = timeout
        self._starts = 0

    def run(self) -> Verdict:
        first = self._unbroken("unbroken")
        assert first.halt
        reference = first.records
        breaks = choose_breaks(reference)
        require(breaks, f"The command trained {counted(_steps(reference), 'step')}, too few to resume. Train longer.")
        if first.halt.reason == "done":
            self._plan.end = reference[-1].place

        second = self._unbroken("unbroken again")
        assert second.halt
        unrepeatable = differences(reference, second.records) + first_missing(reference, second.records)
        if lines := explanation(unrepeatable, is_resumed=False, closed=_closed_objects(reference)):
            return Verdict("not repeatable", ["Not repeatable even unbroken: two runs with no stop differ.", *lines])
        if first.halt.run_dirs != second.halt.run_dirs:
            return _not_resumable(
                "the same command names another run folder each time, and so would start over.",
                f"First {', '.join(first.halt.run_dirs)}, then {', '.join(second.halt.run_dirs)}.",
                "Likely cure: Give a run_dir with no date, time or random part in it.",
            )

        noise = {(one.kind, name) for one in unrepeatable for name in one.values}
        verdict = self._broken(reference, breaks, noise)
        if verdict and first.halt.reason == "finished":
            more = respell("If the script fits again, raise --fits.")
            verdict.lines.append(f"The fit ended within these steps, and the code after it was not run. {more}")
        return verdict

    def _start(self, label: str, breaks: Sequence[Break] = ()) -> Start:
        self._starts += 1
        say(f"Start {self._starts}: {label}.")
        plan = dataclasses.replace(self._plan, breaks=list(breaks))
        result = start(self._command, plan, self._folder / f"start-{self._starts}", self._timeout)
        for log in sorted(RunFolder(run).log for run in Path(plan.scratch).glob("run-*")):
            self.warnings += _LOGGED_WARNING.findall(log.read_text(encoding="utf-8")) if log.exists() else []
        return result

    def _clear_scratch(self) -> None:
        """Every run gets the same path, so that no path differs between them."""
        shutil.rmtree(self._plan.scratch, ignore_errors=True)
        Path(self._plan.scratch).mkdir()

    def _unbroken(self, label: str) -> Start:
        self._clear_scratch()
        result = self._start(label)
        require(not result.is_stock_fit, f"The command fits with a stock Trainer, and was ended first. {_ONE_LINE}.")
        if result.halt:
            return result
        if result.exit_status != 0:
            raise UserError(f"Nothing was compared: even unbroken, the command {self._failure(result)}")
        require(result.records, f"The command ended without a fit, so nothing was compared. {_ONE_LINE}, and call fit.")
        raise UserError(f"The command ended before the end of fit {self._plan.fits}. Give a lower --fits or --steps.")

    def _failure(self, result: Start) -> str:
        if result.exit_status is not None:
            how = f"ended with status {result.exit_status}."
        else:
            hint = "" if result.records else f"{_ONE_LINE}. "
            how = f"trained no batch for {self._timeout:g} s, and was ended. {hint}If it is just slow, raise --timeout."
        return f"{how} Its output ends:\n{result.tail}" if result.tail else how

    def _broken(self, reference: list[Record], breaks: list[Break], noise: set[tuple[str, str]]) -> Verdict:
        self._clear_scratch()
        made: list[Break] = []
        records: list[Record] = []
        hints: list[Difference] = []
        while True:
            result = self._start(f"resuming after {made[-1]}" if made else "to be stopped and killed", breaks)
            after = f"after {made[-1]}" if made else "before the first resume"
            if made and (lost := _lost_work(made[-1], result.records)):
                cure = "Likely cure: On start the script must neither delete the run's files nor change ckpt_path."
                return _not_resumable(f"{after} it went back to step {lost.step}.", cure)
            records += result.records
            found = differences(reference, result.records, noise)
            is_over = result.halt is not None and result.halt.reason != "broken"
            missing = first_missing(reference, records) if is_over else []
            if lines := explanation(found + missing, is_resumed=bool(made), closed=_closed_objects(reference)):
                if not made:
                    headline = "Not repeatable even unbroken: a third run differs before any resume."
                    return Verdict("not repeatable", [headline, *lines])
                earlier = [f"Earlier, {one.when}: {one.what}." for one in hints[:1]]
                return _not_resumable(f"{after} the run differs from the unbroken one.", *lines, *earlier)
            if result.halt is None:
                return _not_resumable(f"{after} the command {self._failure(result)}")
            hints += found
            if is_over:
                break
            assert result.halt.break_number is not None
            made.append(breaks.pop(result.halt.break_number))
        require(made, "The run ended before it could be stopped, so no resume was compared. Train longer.")
        self._warn_of(hints)
        return _exact(reference, made)

    def _warn_of(self, hints: list[Difference]) -> None:
        for kind in dict.fromkeys(one.kind for one in hints):
            first = next(one for one in hints if one.kind == kind)
            self.warnings.append(
                f"A resume left a difference {first.when}: {first.what}. It changed no weight in these steps; "
                "if it steers training later, save it."
            )


def _steps(records: Sequence[Record]) -> int:
    return sum(record.rank == 0 and record.closes_step for record in records)


def _closed_objects(records: Sequence[Record]) -> dict[str, str]:
    return {path: kind for record in records for path, kind in record.seen.get(CLOSED_OBJECTS, {}).items()}


def _lost_work(last_break: Break, records: Sequence[Record]) -> Record | None:
    """Returns a batch that was trained again though it had been saved. A run that starts over would end alike, too."""
    saved = (last_break.place[0], last_break.saved_at) if last_break.kind == "kill" else last_break.place
    return next((record for record in records if record.moment == "before" and record.place <= saved), None)


def _not_resumable(headline: str, *details: str) -> Verdict:
    return Verdict("not resumable", [f"Not resumable: {headline}", *details])


def _exact(reference: Sequence[Record], made: Sequence[Break]) -> Verdict:
    ranks = len({record.rank for record in reference})
    extent = counted(_steps(reference), "step") + (f" on {ranks} ranks" if ranks > 1 else "")
    lines = [
        f"Resumes exactly: the same batches, learning rates, losses, weights and optimizer state for {extent}.",
        f"Resumed after {'; '.join(map(str, made))}.",
    ]
    kinds = {one.kind for one in made}
    places = {"epoch": "at an epoch's end", "validation": "in a validation"}
    if untried := [place for kind, place in places.items() if kind not in kinds]:
        lines.append(f"Not tried: a stop {' or '.join(untried)}, as there is none between these steps.")
    return Verdict("exact", lines)
