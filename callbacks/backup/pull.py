"""Before the first step: checks the store, and brings the run back if the store has more of it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ...core import stop
from ...core.errors import RunError, Stopped, UserError, require
from ...core.files import PARTIAL, atomic_copy
from ...core.messages import say, warn
from ...core.run.checkpoint import Checkpoint, run_state
from ...core.run.folder import RunFolder
from ...core.run.reading import read_checkpoint
from ...core.stores.errors import CannotKeep, Damaged, is_refusal, reason
from ...core.stores.store import BEST, LAST, Generation, Manifest, Store, generations
from ..resume import checkpoint_files as files

T = TypeVar("T")
#: A file that arrives damaged this many times is damaged in the store, and not on the way.
_TRIES = 3


class Unreachable(RunError):
    pass


def position(checkpoint: Checkpoint) -> list[int]:
    """Orders a run's checkpoints. One made after a deliberate change is later, even if the run went back for it."""
    return [len(run_state(checkpoint).get("changes", [])), checkpoint["global_step"]]


def patiently(store: Store, call: Callable[[], T], seconds: float, progress: Callable[[], int] = int) -> T:
    """Retries through an outage of up to ``seconds``, counted anew at each record of ``progress()``."""
    deadline = None
    furthest = progress()
    pause = 0.25
    while True:
        try:
            return call()
        except (UserError, CannotKeep):
            raise
        except Exception as error:
            if is_refusal(error):
                raise UserError(f"{store.home} refused the backup ({reason(error)}). {store.advice}") from error
            if deadline is None:
                say(f"Trouble with {store} ({reason(error)}). Trying again for {seconds:g} s.")
            if deadline is None or progress() > furthest:
                deadline = time.monotonic() + seconds
                furthest = progress()
            if time.monotonic() >= deadline:
                raise Unreachable(
                    f"Cannot get the run from {store} ({reason(error)}), and there is no checkpoint here. litrig will "
                    "not start afresh when a backup may exist. Run the same command again later."
                ) from error
        if stop.received:
            raise Stopped(128 + stop.received)
        time.sleep(pause)
        pause = min(2 * pause, 4)


def open_store(store: Store, allow_public: bool) -> Manifest | None:
    """Checks that this run may be written to the store, and returns the manifest there."""
    store.open(allow_public)
    manifest = store.manifest()
    if manifest is None and not store.is_empty():
        late = "" if store.is_atomic else " If they are, the store may still be syncing: try again later."
        raise UserError(
            f"{store} has files that are not this run's. Give --run_dir another name, or use another "
            f"{store.option}.{late}"
        )
    return manifest


def require_same_run(store: Store, run: RunFolder, manifest: Manifest) -> None:
    require(
        manifest["run_id"] == run.run_id(),
        f"{store} belongs to another run (id {manifest['run_id']}; the one in {run} is {run.run_id()}). "
        f"Rename the run folder, or use another {store.option}.",
    )


def bytes_pulled(run: RunFolder) -> int:
    return sum(path.stat().st_size for path in run.checkpoints.glob(f".pulled-*{PARTIAL}"))


class Pull:
    """Brings a later generation into the run folder. After an outage, the next try goes on with its downloads."""

    def __init__(self, store: Store, run: RunFolder) -> None:
        self.store = store
        self.run = run
        #: By hash: the file that has arrived, or why it cannot.
        self._fetched: dict[str, Path | Damaged] = {}

    def if_later(self, manifest: Manifest) -> None:
        if not self.run.all_checkpoints():
            self.run.set_run_id(manifest["run_id"])
        require_same_run(self.store, self.run, manifest)
        offered = generations(manifest)
        if not offered:
            return
        local = self._local_position()
        later = [generation for generation in offered if local is None or generation["position"] > local]
        if not later:
            return
        say(f"Pulling step {later[0]['position'][1]} from {self.store}.")
        # Not config.yaml, which counts as the user's own command and may name classes to import. A fit writes it anew.
        names = [LAST, BEST, self.run.telemetry.name, *([self.run.log.name] if local is None else [])]
        chosen = self._choose(later, names)
        if chosen is None and len(later) == len(offered):
            raise Damaged(self._problem(later[0], [LAST]))
        if chosen is not later[0]:
            step = chosen["position"][1] if chosen else local and local[1]
            warn(f"{self._problem(later[0], names)}; it may not have been synced. Falling back to step {step}.")
            self.store.damaged.add(later[0]["files"][LAST])
        if chosen:
            self._install(chosen, names, local)
        self.store.damaged.update(sha256 for sha256, found in self._fetched.items() if isinstance(found, Damaged))

    def _local_position(self) -> list[int] | None:
        try:
            files.repair_last(self.run)
        except UserError:  # none opens: the store's is then the only one
            return None
        return position(read_checkpoint(self.run.last)) if self.run.last.exists() else None

    def _choose(self, offered: list[Generation], names: list[str]) -> Generation | None:
        """Prefers a whole generation. But a run can go on without any file except its last checkpoint."""
        whole = (generation for generation in offered if not self._problem(generation, names))
        usable = (generation for generation in offered if not self._problem(generation, [LAST]))
        return next(whole, None) or next(usable, None)

    def _problem(self, generation: Generation, names: list[str]) -> Damaged | None:
        """Downloads those of the files that the generation has, up to the first that is damaged."""
        found = (self._fetch(name, generation["files"][name]) for name in names if name in generation["files"])
        return next((outcome for outcome in found if isinstance(outcome, Damaged)), None)

    def _fetch(self, name: str, sha256: str) -> Path | Damaged:
        if sha256 not in self._fetched:
            path = self.run.checkpoints / f".pulled-{sha256[:16]}{PARTIAL}"
            for _ in range(_TRIES):
                try:
                    self.store.download(name, sha256, path)
                    self._fetched[sha256] = path
                    break
                except Damaged as error:
                    self._fetched[sha256] = error
        return self._fetched[sha256]

    def _install(self, generation: Generation, names: list[str], local: list[int] | None) -> None:
        run = self.run
        step = generation["position"][1]
        # By our own list of names, so that a manifest cannot name a path outside the run folder.
        found = {name: self._fetch(name, generation["files"][name]) for name in names if name in generation["files"]}
        arrived = {name: path for name, path in found.items() if isinstance(path, Path)}
        for name in found.keys() - arrived.keys():
            warn(f"{self.store}/{name} is missing or has changed since it was uploaded. The run goes on without it.")
        last = arrived.pop(LAST)
        if local is None and run.last.exists():
            warn(f"{run.last.name} in {run} is damaged. The one from {self.store.title} takes its place.")
            files.set_damaged_aside(run)
        if local is not None and local[1] > step:
            files.abandon_after(run, step)
        if run.log.name in arrived and run.log.exists():
            with arrived[run.log.name].open("ab") as log:
                log.write(run.log.read_bytes())
        for name, path in arrived.items():
            if path == last:
                atomic_copy(path, run.root / name)
            else:
                path.replace(run.root / name)
        # Last of all: a kill before this line leaves a folder that pulls again.
        files.install(run, last, local[1] if local else None)
