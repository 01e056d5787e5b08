"""The status verb for several runs: a line for each. It imports no torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import RunError, UserError
from ...core.files import natural_key
from ...core.messages import duration, figure
from ...core.run.folder import RunFolder
from ...core.stores.addresses import is_remote
from .run_status import status

#: Sweeps nest their runs, as in runs/sweep/lr-3/seed-0.
_DEEPEST = 3
_COLUMNS = ("run", "state", "step", "loss", "time left", "restarts", "note")


def find_runs(paths: Sequence[str]) -> list[str]:
    """Returns the paths, with each folder that is no run and holds some replaced by those."""
    runs: list[str] = []
    for path in paths:
        folder = Path(path).expanduser()
        inside = [] if _is_run(folder) else [str(run) for run in _runs_in(folder, _DEEPEST)]
        runs += inside or [path]
    return runs


def _is_run(folder: Path) -> bool:
    run = RunFolder(folder)
    return run.heartbeat.exists() or run.identity.exists() or run.preparing.exists() or is_remote(folder)


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    for child in sorted(folder.glob("[!.]*/"), key=natural_key) if depth else ():
        try:
            yield from [child] if _is_run(child) else _runs_in(child, depth - 1)
        except PermissionError:
            continue


def statuses(runs: Sequence[str]) -> list[dict[str, Any]]:
    """Returns each run's status. One that cannot be read is ``unknown``, and does not hide the others."""
    found = []
    for run in runs:
        try:
            found.append(status(run))
        except (UserError, RunError, OSError) as error:
            found.append({"run": run, "state": "unknown", "healthy": False, "error": str(error)})
    return found


def worst_status(found: Sequence[dict[str, Any]]) -> int:
    """Returns the exit status: 2 if any run is unknown, else 1 if any is unhealthy, else 0."""
    return max(2 if run["state"] == "unknown" else int(not run["healthy"]) for run in found)


def table(found: Sequence[dict[str, Any]]) -> str:
    rows = [_COLUMNS, *map(_cells, found)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def _cells(run: dict[str, Any]) -> tuple[str, ...]:
    if run["state"] == "unknown":
        return run["run"], run["state"], "", "", "", "", run["error"]
    backup_error = run["backup"] and run["backup"]["error"] and f"BACKUP FAILED: {run['backup']['error']}"
    last_restart = run["restarts"] and f"last restart: {run['restarts'][-1]['cause']}"
    return (
        run["run"],
        run["state"],
        f"{run['step']:,}" + (f"/{run['total_steps']:,}" if run["total_steps"] else ""),
        "" if run["loss"] is None else figure(run["loss"]),
        duration(run["seconds_left"]) if run["seconds_left"] else "",
        str(len(run["restarts"]) or ""),
        run["error"] or backup_error or run["reason"] or last_restart or "",
    )
