"""Before the first step: check the repository, and bring the run back if the Hub has more of it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ...core import stop
from ...core.errors import RunError, Stopped, UserError, require
from ...core.files import PARTIAL
from ...core.hub import BEST, LAST, CorruptDownload, HubFolder, is_refusal, reason, status_code
from ...core.messages import say, warn
from ...core.run.checkpoint import run_state
from ...core.run.folder import RunFolder
from ...core.run.reading import read_checkpoint
from ..resume import checkpoint_files as files

T = TypeVar("T")
_TRIES = 4


class Unreachable(RunError):
    pass


def position(checkpoint: dict[str, Any]) -> list[int]:
    """Orders a run's checkpoints. One made after a deliberate change is later, even if the run went back for it."""
    return [len(run_state(checkpoint).get("changes", [])), checkpoint["global_step"]]


def patiently(hub: HubFolder, call: Callable[[], T], seconds: float) -> T:
    """Retry through an outage of up to ``seconds``. A refusal is the user's to mend."""
    deadline, pause = None, 0.25
    while True:
        try:
            return call()
        except UserError:
            raise
        except Exception as error:
            if is_refusal(error):
                raise UserError(
                    f"The Hub refused {hub.repo_id} ({reason(error)}). Check --hub.repo_id, and that HF_TOKEN "
                    "is a token that may write to it."
                ) from error
            if deadline is None:
                deadline = time.monotonic() + seconds
                say(f"Trouble with {hub} ({reason(error)}). Trying again for {seconds:g} s.")
            if time.monotonic() >= deadline:
                raise Unreachable(
                    f"Cannot get the run from {hub} ({reason(error)}), and there is no checkpoint here. litrig will "
                    "not start afresh when a backup may exist. Run the same command again later."
                ) from error
        if stop.received:
            raise Stopped(128 + stop.received)
        time.sleep(pause)
        pause = min(2 * pause, 4)


def read_remote(hub: HubFolder) -> tuple[str | None, dict[str, Any] | None]:
    """The repository's commit and the run's manifest there; None for what the Hub says does not exist."""
    try:
        revision = hub.head().sha
    except Exception as error:
        if status_code(error) == 404 and type(error).__name__ == "RepositoryNotFoundError":
            return None, None
        raise
    return revision, hub.manifest(revision)


def open_repository(hub: HubFolder, allow_public: bool) -> tuple[str, dict[str, Any] | None]:
    """Make the repository if need be, and check that this run may be written to it."""
    hub.api.create_repo(hub.repo_id, private=True, exist_ok=True)
    hub.api.auth_check(hub.repo_id, write=True)
    head = hub.head()
    require(
        head.private or allow_public,
        f"{hub.repo_id} is public, so anyone could read this run's weights, config and log. "
        "Give --hub.allow_public true if you mean that, or name a private or new repository.",
    )
    manifest = hub.manifest(head.sha)
    require(
        manifest or not hub.exists(head.sha),
        f"{hub} has files that are not this run's. Give --run_dir another name, or use another --hub.repo_id.",
    )
    return head.sha, manifest


def require_same_run(hub: HubFolder, run: RunFolder, manifest: dict[str, Any]) -> None:
    require(
        manifest["run_id"] == run.run_id(),
        f"{hub} belongs to another run (id {manifest['run_id']}; the one in {run} is {run.run_id()}). "
        "Rename the run folder, or use another --hub.repo_id.",
    )


def pull_if_later(hub: HubFolder, run: RunFolder, revision: str, manifest: dict[str, Any]) -> None:
    if not run.all_checkpoints():
        run.set_run_id(manifest["run_id"])
    require_same_run(hub, run, manifest)
    remote = manifest["files"]
    if LAST not in remote:
        return
    try:
        files.repair_last(run)
        has_whole = run.last.exists()
    except UserError:  # none opens: the Hub's is then the only one
        has_whole = False
    local = position(read_checkpoint(run.last)) if has_whole else None
    if local is not None and local >= manifest["position"]:
        return
    step = manifest["position"][1]
    say(f"Pulling step {step} from {hub}.")
    incoming = run.checkpoints / f".pulled{PARTIAL}"
    hub.download(LAST, revision, remote[LAST], incoming)
    # By our own list of names, so that a manifest cannot name a path outside the run folder.
    # Not config.yaml, which counts as the user's own command and may name classes to import. A fit writes it anew.
    names = [BEST, run.telemetry.name, *([run.log.name] if local is None else [])]
    staged = {name: run.checkpoints / f".pulled-{Path(name).name}{PARTIAL}" for name in names if name in remote}
    staged = {name: path for name, path in staged.items() if _fetched(hub, name, revision, remote[name], path)}

    if local is None and run.last.exists():
        warn(f"{run.last.name} in {run} is damaged. The one from the Hub takes its place.")
        files.set_damaged_aside(run)
    if local is not None and local[1] > step:
        files.abandon_after(run, step)
    if run.log.name in staged and run.log.exists():
        with staged[run.log.name].open("ab") as log:
            log.write(run.log.read_bytes())
    for name, path in staged.items():
        path.replace(run.root / name)
    # Last of all: a kill before this line leaves a folder that pulls again.
    files.install(run, incoming, local[1] if local else None)


def _fetched(hub: HubFolder, name: str, revision: str, sha256: str, target: Path) -> bool:
    """A run can go on without any file but last.ckpt, so one that was edited or deleted on the Hub is left there."""
    for _ in range(_TRIES):
        try:
            hub.download(name, revision, sha256, target)
            return True
        except Exception as error:
            if not isinstance(error, CorruptDownload) and status_code(error) != 404:
                raise
    warn(f"{hub}/{name} is missing or has changed since it was uploaded. The run goes on without it.")
    return False
