"""The status verb. It imports no torch, to answer at once."""

import time
from typing import Any

from ...core.errors import require
from ...core.files import read_json
from ...core.messages import duration, figure
from ...core.run.folder import RunFolder, StrPath
from ...core.run.health import ENDED, UNHEALTHY, verdict
from ...core.run.preparing import latest_heartbeat
from ...core.run.restarts import read_restarts, restart_text
from ...core.stores.addresses import is_remote
from ...core.stores.cache import read_backup

_TIMEOUT_SECONDS = 15
_FROM_HEARTBEAT = ("phase", "step", "total_steps", "shard", "loss", "steps_per_second", "error")


def status(run: StrPath) -> dict[str, Any]:
    """A run's ``state``, ``step``, ``loss``, time left, ``backup`` and ``restarts``, and whether it is ``healthy``.

    Args:
        run: A run folder, or its backup, such as s3://BUCKET/RUN or hf://OWNER/REPO/RUN.
    """
    is_backup = is_remote(run)
    beat, backup = _from_store(run) if is_backup else _from_folder(run)
    state = verdict(beat)
    return {
        "run": str(run),
        "state": state,
        "healthy": state not in UNHEALTHY,
        **{name: beat[name] for name in _FROM_HEARTBEAT},
        "reason": beat.get("reason"),
        "seconds_left": beat["seconds_left"] if state in ("running", "slow") else None,
        "heartbeat_time": beat["time"],
        "last_progress": beat["last_progress"],
        "backup": backup,
        "restarts": [] if is_backup else read_restarts(RunFolder(run)),
    }


def _from_folder(path: StrPath) -> tuple[dict[str, Any], dict[str, Any] | None]:
    run = RunFolder(path)
    require(run.root.is_dir(), f"{path} is no folder. Give a run folder, or a backup's URL.")
    beat = latest_heartbeat(run)
    require(
        "stuck_after" in beat, f"{path} has no heartbeat.json: it is no run folder, or its first fit is still starting."
    )
    return beat, read_json(run.backup) or None


def _from_store(address: StrPath) -> tuple[dict[str, Any], dict[str, Any]]:
    store, manifest = read_backup(address, _TIMEOUT_SECONDS)
    step = manifest["position"] and manifest["position"][1]
    backup = {"address": str(store), "step": step, "time": manifest["backup_time"], "error": manifest["backup_error"]}
    return manifest["heartbeat"], backup


def describe(found: dict[str, Any]) -> str:
    def ago(moment: float) -> str:
        return f"{duration(max(0, time.time() - moment))} ago"

    state, backup = found["state"], found["backup"]
    if state in ENDED or state == "dead":
        state += f", last heard {ago(found['heartbeat_time'])}"
    elif state != "starting":
        state += f", {found['phase']}, last progress {ago(found['last_progress'])}"
    rows = {
        "state": state,
        "reason": found["reason"],
        "error": found["error"],
        "step": f"{found['step']:,}" + (f" of {found['total_steps']:,}" if found["total_steps"] else ""),
        "shard": found["shard"],
        "loss": found["loss"] is not None and figure(found["loss"]),
        "rate": found["steps_per_second"] and f"{found['steps_per_second']:.3g} steps a second",
        "time left": found["seconds_left"] and duration(found["seconds_left"]),
        "backup": "none",
    }
    if backup:
        held = "none yet" if backup["step"] is None else f"step {backup['step']:,}, {ago(backup['time'])}"
        rows["backup"] = f"{held}, at {backup['address']}"
        rows["WARNING"] = backup["error"] and f"BACKUP FAILED: {backup['error']}"
    rows["restarts"] = ("\n" + " " * 10).join(map(restart_text, found["restarts"]))
    return "\n".join(f"{name:<10}{value}" for name, value in rows.items() if value)
