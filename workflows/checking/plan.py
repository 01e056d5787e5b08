"""What ``litrig check`` and the command that it starts tell each other, through files. It imports no torch."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ...core.files import read_json, write_json

#: Names the folder of one start of the command, which holds its plan, and gets its output and its records.
PLAN_VARIABLE = "LITRIG_CHECK"
#: In a start's first record, the kind that lists the objects whose insides no checkpoint holds. It is not compared.
CLOSED_OBJECTS = "closed objects"

BreakKind = Literal["stop", "validation", "epoch", "kill"]
Moment = Literal["before", "after", "validation", "end"]
#: Why a start waits to be ended: it has done what was planned, its last fit is over, or a break has come.
HaltReason = Literal["done", "finished", "broken"]
#: The number of a run folder, in the order in which the script names them, and a count of that run's batches.
Place = tuple[int, int]


@dataclass(frozen=True)
class Break:
    """A SIGTERM in a batch, in the validation after it or at the epoch's end after it; or a SIGKILL in a batch."""

    kind: BreakKind
    place: Place
    step: int
    #: For a kill, the batch after which the periodic save comes.
    saved_at: int = 0
    is_mid_accumulation: bool = False

    def __str__(self) -> str:
        return {
            "stop": f"a stop at step {self.step}",
            "validation": f"a stop in the validation after step {self.step}",
            "epoch": f"a stop at the epoch's end after step {self.step}",
            "kill": f"a kill in step {self.step}" + (", in mid-accumulation" if self.is_mid_accumulation else ""),
        }[self.kind]


@dataclass
class Plan:
    #: Stands in for every folder that the command would write its run to.
    scratch: str
    steps: int
    fits: int
    #: The last batch to train. The first start has none, and counts ``steps``.
    end: Place | None = None
    #: The start meets at most one of these.
    breaks: list[Break] = field(default_factory=list)
    checker_pid: int = field(default_factory=os.getpid)

    def write(self, folder: Path) -> None:
        write_json(folder / "plan.json", dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        saved = read_json(folder / "plan.json")
        saved["breaks"] = [Break(**one | {"place": tuple(one["place"])}) for one in saved["breaks"]]
        saved["end"] = saved["end"] and tuple(saved["end"])
        return cls(**saved)


@dataclass
class Record:
    """What one rank saw at one moment."""

    run: int
    batch: int
    moment: Moment
    step: int
    epoch: int
    #: Whether the batch is the last of its optimizer step.
    closes_step: bool
    #: Numbers and digests, by kind (such as ``weights``) and then by name.
    seen: dict[str, dict[str, str]]
    rank: int = 0

    @property
    def place(self) -> Place:
        return self.run, self.batch

    @property
    def key(self) -> tuple[int, int, int, int]:
        """Is the same in every start, and sorts in the order of time."""
        return self.run, self.batch, ("before", "after", "validation", "end").index(self.moment), self.rank

    def append_to(self, folder: Path) -> None:
        with (folder / f"records-{self.rank}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(vars(self)) + "\n")


def read_records(folder: Path, rank: int | None = None) -> list[Record]:
    """Returns one rank's records or all ranks', in the order of time. A line that a kill cut short is left out."""
    files = folder.glob(f"records-{'*' if rank is None else rank}.jsonl")
    lines = [line for file in files for line in file.read_text(encoding="utf-8").split("\n")[:-1]]
    return sorted((Record(**json.loads(line)) for line in lines), key=lambda record: record.key)


@dataclass
class Halt:
    """A rank's word that it waits to be killed. Ending by itself would run the rest of the user's script."""

    reason: HaltReason
    ranks: int
    #: Which of the plan's breaks has come.
    break_number: int | None
    #: The run folders that the script asked for.
    run_dirs: list[str]

    def write(self, folder: Path, rank: int) -> None:
        write_json(folder / f"halt-{rank}.json", vars(self))

    @classmethod
    def of_all_ranks(cls, folder: Path) -> "Halt | None":
        """Returns rank 0's, once every rank has written one."""
        first = read_json(folder / "halt-0.json")
        is_complete = first and all((folder / f"halt-{rank}.json").exists() for rank in range(first["ranks"]))
        return cls(**first) if is_complete else None
