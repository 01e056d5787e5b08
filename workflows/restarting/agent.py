"""torch's elastic agent, taught which ends of a run deserve a restart.

``SimpleElasticAgent`` has the loop, the ranks' numbers and the count of restarts, and leaves four methods to its
subclasses. torchrun's own subclass will not do: it restarts after a mistake or a stop too, reports either as status 1,
and kills a rank that needs over 30 seconds to save.
"""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch.distributed.elastic.agent.server import RunResult, SimpleElasticAgent, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from ...core import stop
from ...core.files import write_json
from ...core.messages import counted, end_log, say, start_log
from ...core.run.folder import RunFolder
from ...core.run.health import this_process
from ...core.run.restarts import AGENT_RUN_ID, at_step, record_restart
from ...core.secrets import redact
from .attempt import Attempt, Outcome
from .rank import Rank


class _OneMachine(RendezvousHandler):
    """A rendezvous with no other agent to meet. Each start gets a new port, so it finds nothing of the one before."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(dist.HashStore(), 0, 1, RendezvousStoreInfo("127.0.0.1", find_free_network_port()))

    def get_backend(self) -> str:
        return "local"

    def get_run_id(self) -> str:
        return AGENT_RUN_ID

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class Agent(SimpleElasticAgent):
    """Runs ``command`` in each of ``ranks`` processes, and again after a failure, up to ``restarts`` times."""

    def __init__(self, command: Callable[[], int], run: RunFolder, ranks: int, restarts: int) -> None:
        super().__init__(WorkerSpec("fit", ranks, _OneMachine(), entrypoint="litrig", max_restarts=restarts))
        self._command = command
        self._folder = run
        self._attempt: Attempt | None = None
        self._failures: list[tuple[int | None, str]] = []
        #: The command's exit status, once ``run`` has returned.
        self.status = 1

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        spec = worker_group.spec
        common = {
            "WORLD_SIZE": spec.local_world_size,
            "LOCAL_WORLD_SIZE": spec.local_world_size,
            "GROUP_RANK": 0,
            "MASTER_ADDR": worker_group.master_addr,
            "MASTER_PORT": worker_group.master_port,
            "TORCHELASTIC_RUN_ID": AGENT_RUN_ID,
            "TORCHELASTIC_RESTART_COUNT": len(self._failures),
            "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
            stop.LAUNCHER_VARIABLE: os.getpid(),
        }
        ranks = []
        for worker in worker_group.workers:
            environment = common | {"RANK": worker.global_rank, "LOCAL_RANK": worker.local_rank}
            ranks.append(Rank(self._command, {name: str(value) for name, value in environment.items()}))
        self._attempt = Attempt(self._folder, ranks)
        return {number: rank.pid for number, rank in enumerate(ranks)}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Reports as failed only what should be restarted. Any other end is final, and ``status`` says which it was."""
        assert self._attempt
        outcome = self._attempt.poll()
        if outcome is None:
            return RunResult(WorkerState.HEALTHY)
        self._attempt.kill()
        self.status = outcome.status
        if outcome.status == 1 and self._decide_on_restart(outcome, self._attempt.heartbeat()):
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(range(len(worker_group.workers))))

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        if self._attempt:
            self._attempt.kill()

    def _decide_on_restart(self, outcome: Outcome, beat: dict[str, Any]) -> bool:
        """Returns whether to restart, and tells the user, the log and ``litrig status``."""
        cause = redact(outcome.cause).rstrip(".")
        # Sizes, addresses and durations differ between two failures of one kind.
        failure = (outcome.step, re.sub(r"0x\w+|\d+", "", cause))
        obstacle = self._obstacle(failure)
        self._failures.append(failure)
        if not obstacle:
            record_restart(self._folder, outcome.step, cause)
        if beat:
            self._write_heartbeat(beat, outcome.step, cause if obstacle else None)
        allowed = self.get_worker_group().spec.max_restarts
        decision = obstacle or f"Restart {len(self._failures)} of {allowed}."
        start_log(self._folder.log)
        say(f"Failed {at_step(outcome.step)}: {cause}. {decision}")
        end_log(self._folder.log)
        return not obstacle

    def _obstacle(self, failure: tuple[int | None, str]) -> str | None:
        """Returns why this failure gets no restart, if there is a reason."""
        step, _ = failure
        allowed = self.get_worker_group().spec.max_restarts
        if stop.received:
            return "It is not restarted, since it was asked to stop."
        if step is not None and not self._folder.identity.exists():
            return f"It is not restarted, since {self._folder} was removed."
        if failure in self._failures:
            return "It failed there in the same way before, so another restart would not help."
        if len(self._failures) == allowed:
            return f"It has used up its {counted(allowed, 'restart')}. Run it again to go on."
        return None

    def _write_heartbeat(self, beat: dict[str, Any], step: int | None, error: str | None) -> None:
        """Beats once for the rank that is gone: the run has failed for good with ``error``, or else starts again."""
        beat = beat | {"time": time.time(), "step": beat["step"] if step is None else step, "error": error}
        if error:
            beat["state"] = "failed"
        else:
            beat |= {"state": "starting", "phase": "starting", "last_progress": time.time(), "process": this_process()}
            beat["steps_per_second"] = None
        with contextlib.suppress(OSError):
            write_json(self._folder.heartbeat, beat, durable=False)
