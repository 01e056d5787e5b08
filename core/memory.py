"""Says how much memory this process may still take, and keeps it from holding what it has freed."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_M_MMAP_THRESHOLD = -3
#: For cgroups v2 and v1: the folder, the limit's file, and the counters of memory that the system cannot take back.
_LAYOUTS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def available_bytes() -> int:
    """psutil sees the whole machine. A container or a SLURM job is killed at its own limit, which may be far lower."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller not in _LAYOUTS:
            continue
        limit, counters = _LAYOUTS[controller]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = _CGROUPS / controller / group
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                used = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - sum(int(used.get(counter, 0)) for counter in counters)


def return_large_blocks_when_freed() -> None:
    """Has glibc give each large tensor a mapping of its own, for the rest of the process.

    By itself it puts those under 32 MiB on its heap. Short-lived ones between long-lived ones leave holes there that it
    neither reuses nor gives back.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
