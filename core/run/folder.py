"""Names the files in a run folder."""

import errno
import os
import uuid
from pathlib import Path

from ..errors import UserError, require
from ..files import natural_key, partial_sibling, read_json, write_json

#: The version of all that litrig stores: run folders, checkpoints, exports and prepared data.
FORMAT = 1

StrPath = str | os.PathLike[str]


def check_format(version: int, what: object) -> None:
    """Refuses a file that a later litrig wrote in a newer format."""
    require(
        version <= FORMAT,
        f"{what} has format {version}, and this litrig reads formats up to {FORMAT}. Upgrade litrig.",
    )


class RunFolder:
    """Holds the paths of one run. Constructing it touches no file. docs/formats.md describes each."""

    def __init__(self, root: StrPath) -> None:
        self.root = Path(root).expanduser().absolute()
        self.config = self.root / "config.yaml"
        self.identity = self.root / "run.json"
        self.checkpoints = self.root / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.best = self.checkpoints / "best.ckpt"
        self.telemetry = self.root / "telemetry.jsonl"
        self.heartbeat = self.root / "heartbeat.json"
        self.restarts = self.root / "restarts.jsonl"
        self.backup = self.root / "backup.json"
        self.metrics = self.root / "metrics"
        self.log = self.root / "train.log"
        self.data = self.root / "data"
        self.preparing = self.data / ".preparing.json"
        self.stop_file = self.root / "STOP"
        self.ended = self.root / "ended.json"
        self.lock = self.root / ".lock"

    def __str__(self) -> str:
        return shown(self.root)

    def kept(self, step: int) -> Path:
        """Returns the name that the checkpoint of ``step`` gets when a newer one becomes last.ckpt."""
        return self.checkpoints / f"step-{step:08d}.ckpt"

    def older_checkpoints(self) -> list[Path]:
        """Returns the step-N.ckpt files, oldest first."""
        return sorted(self.checkpoints.glob("step-" + "[0-9]" * 8 + "*.ckpt"), key=natural_key)

    def all_checkpoints(self) -> list[Path]:
        """Returns those that exist: last.ckpt, the older ones from the newest, and best.ckpt."""
        return [path for path in (self.last, *reversed(self.older_checkpoints()), self.best) if path.exists()]

    def write_refusal(self) -> str | None:
        """Returns why the folder cannot be written to or made, or None. It leaves no file behind."""
        try:
            existing = next(folder for folder in (self.root, *self.root.parents) if folder.exists())
            # os.access is often wrong on network and FUSE mounts.
            probe = partial_sibling(existing / "probe")
            probe.touch()
            probe.unlink(missing_ok=True)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                return str(error.strerror).lower()
        return None

    def require_writable(self) -> None:
        refusal = self.write_refusal()
        if refusal is None:
            return
        advice = "Make it writable, or give another --run_dir."
        if os.path.exists(self.identity):  # noqa: PTH110 (Path.exists raises in a folder that cannot be read)
            # An empty folder elsewhere would train from the start.
            advice = "To go on with its run, make it writable, or copy it to a place that is and train in the copy."
        raise UserError(f"Cannot write in {self}: {refusal}. {advice}")

    def run_id(self) -> str | None:
        return read_json(self.identity).get("id")

    def set_run_id(self, run_id: str) -> None:
        write_json(self.identity, {"format": FORMAT, "id": run_id})

    def ensure_run_id(self) -> str:
        """Returns the id that the run keeps across restarts and machines. The first call creates it."""
        run_id = self.run_id()
        if run_id is None:
            run_id = uuid.uuid4().hex[:12]
            self.set_run_id(run_id)
        return run_id


def shown(path: Path) -> str:
    """Formats a path for a message: relative to the working folder if it is inside that."""
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(path)
