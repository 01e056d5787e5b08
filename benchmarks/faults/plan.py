"""The kinds of fault, the draw of a run's faults, and the record of what happened to it."""

import json
import random
import signal
import time
from dataclasses import asdict, dataclass
from pathlib import Path

STEPS = 25
FAULTS_A_RUN = 10
IN_TRAINING = ("step", "update", "validation", "save", "epoch boundary")
ANY_TIME = ("start-up", *IN_TRAINING)
IN_A_BATCH = ("step", "validation")


@dataclass(frozen=True)
class Kind:
    #: "stop" and "mistake" end the command, a "crash" ends it or is restarted, and after "none" training goes on.
    effect: str
    phases: tuple[str, ...]
    weight: float = 1
    signum: int = 0
    #: What the subject or the launcher must have.
    needs: str = ""


STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
KINDS = {
    **{name: Kind("stop", ANY_TIME, 1, getattr(signal, name)) for name in STOP_SIGNALS},
    "stop file": Kind("stop", IN_TRAINING, 0.5, signal.SIGTERM, "stops from within"),
    "SIGKILL": Kind("crash", ANY_TIME, 2, signal.SIGKILL),
    "SIGKILL with no flock": Kind("crash", IN_TRAINING, 0.4, signal.SIGKILL),
    "segfault": Kind("crash", IN_TRAINING, 1, signal.SIGSEGV),
    "exception": Kind("crash", IN_TRAINING, 2),
    "out of memory": Kind("crash", IN_A_BATCH),
    "dead loader worker": Kind("crash", ("step",), 1.5, needs="workers"),
    "hang": Kind("crash", IN_A_BATCH, needs="restarts"),
    "hang, then SIGTERM": Kind("stop", IN_A_BATCH, 0.5, signal.SIGTERM),
    "full disk": Kind("none", IN_TRAINING),
    "tensorboard removed": Kind("none", IN_TRAINING, 0.5),
    "token file changed": Kind("mistake", ("step",), 1.5, needs="tokens"),
    "shard cache damaged": Kind("none", ("between starts",), 8, needs="shards"),
    "run folder deleted": Kind("mistake", ("step",), 0.3, needs="stops from within"),
}


@dataclass
class Fault:
    kind: str
    phase: str
    #: The rank in which it strikes.
    rank: int
    #: Whether a signal goes to that "rank", to the command's first process, its "leader", or to the whole "group".
    to: str
    #: How many hooks go by, after a start or the fault before, until it waits for its phase.
    after_hooks: int
    #: From 0 to 1; picks a delay or a variant.
    chance: float

    @property
    def effect(self):
        return KINDS[self.kind].effect


def draw_faults(draw: random.Random, has: set[str], ranks: int) -> list[Fault]:
    """``has`` is what the subject and the launcher have between them."""
    faults = []
    is_typed_next = True
    while len(faults) < FAULTS_A_RUN:
        (name,) = draw.choices(list(KINDS), [kind.weight for kind in KINDS.values()])
        kind = KINDS[name]
        to = draw.choice(["rank", "leader", "group"]) if kind.signum and name != "segfault" else "rank"
        fault = Fault(name, draw.choice(kind.phases), draw.randrange(ranks), to, draw.randrange(12), draw.random())
        if _is_possible(fault, has, is_typed_next, is_first=not faults):
            faults.append(fault)
            goes_on = fault.effect == "none" or (fault.effect == "crash" and "restarts" in has and to == "rank")
            is_typed_next = fault.phase == "between starts" or not goes_on
    return faults


def _is_possible(fault, has, is_typed_next, is_first):
    kind = KINDS[fault.kind]
    if kind.needs and kind.needs not in has:
        return False
    if fault.phase in ("start-up", "between starts") and ((fault.to == "rank" and kind.signum) or not is_typed_next):
        return False
    if fault.phase == "between starts" and is_first:
        return False
    if "torchrun" not in has:
        return True
    # What docs/restarts.md says of torchrun: it restarts whatever ends from within. It also dies of SIGUSR1 and 2.
    if fault.effect == "mistake" or (fault.effect == "stop" and fault.to == "rank"):
        return "stops from within" in has
    return fault.kind not in ("SIGUSR1", "SIGUSR2")


def write_faults(faults):
    Path("faults.json").write_text(json.dumps([asdict(fault) for fault in faults]))
    Path("events").mkdir(exist_ok=True)


def read_faults():
    return [Fault(**fields) for fields in json.loads(Path("faults.json").read_text())]


def note(what, number=0):
    """Records an event as the name of an empty file, which works from any process and on a full disk."""
    Path(f"events/{time.monotonic_ns()},{what},{number}").touch()


def events():
    """Returns, in order: "typed"; "began" and "finished", with a step; and "fault", with its index."""
    rows = (path.name.split(",") for path in Path("events").iterdir())
    return [(what, int(number)) for _, what, number in sorted(rows, key=lambda row: int(row[0]))]


def faults_met():
    return sum(what == "fault" for what, _ in events())
