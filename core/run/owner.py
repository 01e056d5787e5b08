"""Says which fit a run folder belongs to, by a file with a name of that fit's own.

A lock cannot say it: once the folder has been deleted, another fit can make it anew and lock that one. Some file
systems have no locks at all.
"""

import uuid
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..files import read_json, write_json
from ..messages import end_log
from .folder import RunFolder
from .health import is_alive, this_process

#: The owner files of the fits in this process, by run folder.
_claims: dict[Path, Path] = {}


def owners(run: RunFolder) -> list[dict[str, Any]]:
    """Returns the processes that have claimed the folder and not given it up, whether or not they still run."""
    # A copy of a live run's folder has its owner's file too. Another machine may know the folder by another path.
    claims = filter(None, map(read_json, run.root.glob(".owner-*")))
    return [claim for claim in claims if claim["folder"] == str(run.root.resolve()) or is_alive(claim) is None]


def claim(run: RunFolder) -> None:
    """Takes the folder. An earlier owner that is still alive notices, and ends."""
    for earlier in run.root.glob(".owner-*"):
        earlier.unlink(missing_ok=True)
    file = run.root / f".owner-{uuid.uuid4().hex[:12]}"
    write_json(file, this_process() | {"folder": str(run.root.resolve())}, durable=False)
    _claims[run.root] = file


def give_up(run: RunFolder) -> None:
    if file := _claims.pop(run.root, None):
        file.unlink(missing_ok=True)


def is_lost(run: RunFolder) -> bool:
    """Returns whether this process has claimed the folder, and it has since been deleted, moved or taken."""
    file = _claims.get(run.root)
    try:
        if file:
            file.stat()
    except FileNotFoundError:
        end_log(run.log)
        return True
    except OSError:
        pass  # a network file system that does not answer says nothing about the owner
    return False


def lost_error(run: RunFolder) -> RunError:
    return RunError(
        f"The run folder {run} has been deleted, moved or taken by another fit, so this fit ends and writes nothing "
        "more there. If you moved it, give its new place as --run_dir to go on."
    )
