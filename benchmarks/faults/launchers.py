"""The ways in which a run is started. Where Lightning or torchrun would start Python anew, the rank is forked.

That saves its imports, which take many times as long as all else in an attempt. Their launchers are otherwise real.
"""

import atexit
import contextlib
import errno
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import torch.distributed.run
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.strategies.launchers import subprocess_script
from lightning.pytorch.utilities import rank_zero_only
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from benchmarks.faults.plan import note, read_faults
from benchmarks.faults.subjects import SUBJECTS
from litrig.core.stop import STOP_SIGNALS

FORK = multiprocessing.get_context("fork")
_RESTARTS = 20


@dataclass(frozen=True)
class Launcher:
    row: str
    ranks: int
    #: How many of 20 runs it gets.
    share: int
    has: frozenset[str] = frozenset({"stops from within"})


_OWN_AGENT = frozenset({"stops from within", "restarts", "litrig fit"})
LAUNCHERS = {
    "one process": Launcher("one process", 1, 10),
    "one process, --restarts": Launcher("one process", 1, 4, _OWN_AGENT),
    "ddp": Launcher("three ranks", 3, 2),
    "ddp, --restarts": Launcher("three ranks", 3, 1, _OWN_AGENT),
    "ddp_fork": Launcher("three ranks", 3, 1),
    "torchrun": Launcher("two nodes", 2, 1, frozenset({"torchrun", "stops from within"})),
    "torchrun --max-restarts": Launcher("two nodes", 2, 1, frozenset({"torchrun", "restarts"})),
}


def session_members(leader):
    """Returns the live processes of a command. torchrun's ranks leave its process group."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(pid) == leader and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                members.append(pid)
    return members


class Forked:
    """Runs a function in a child process, behind the interface of ``subprocess.Popen``."""

    def __init__(self, function):
        self._process = FORK.Process(target=lambda: sys.exit(_as_a_program(function)))
        self._process.start()
        multiprocessing.process._children.discard(self._process)  # or it would be taken for a loader worker
        self.pid = self._process.pid
        self.returncode = None

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        deadline = time.monotonic() + (timeout or 1e9)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("rank", timeout)
            time.sleep(0.05)
        return self.returncode

    def send_signal(self, signum):
        if self.poll() is None:
            os.kill(self.pid, signum)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _as_a_program(function):
    atexit._clear()
    try:
        return function()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        atexit._run_exitfuncs()


def _become_rank(environment):
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)  # drops one that came before this rank was to exist
        signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.environ.update(environment)
    rank_zero_only.rank = int(environment.get("RANK", environment["LOCAL_RANK"]))


def _under_lightnings_launcher(fit, ranks):
    """Forks the other ranks now, while this process is fresh. Each waits until Lightning launches it."""
    parent = os.getpid()

    def wait_then_fit(pipe):
        while not pipe.poll(0.2):
            if os.getppid() != parent:
                return 0
        _become_rank(pipe.recv())
        return fit()

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    pipes = [FORK.Pipe(duplex=False) for _ in range(1, ranks)]
    waiting = [(Forked(lambda reader=reader: wait_then_fit(reader)), writer) for reader, writer in pipes]
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def popen(_command, env, cwd):
        process, pipe = waiting.pop()
        pipe.send(env)
        return process

    subprocess_script.subprocess = SimpleNamespace(Popen=popen)
    return fit()


def _under_torchrun(fit, restarts):
    """Two agents on loopback, with one rank each. With restarts, they meet as docs/restarts.md says."""

    def popen(_handler, _command, environment):
        rank = Forked(lambda: (_become_rank(environment), fit())[1])
        os.setpgid(rank.pid, rank.pid)
        return rank

    SubprocessHandler._popen = popen
    # For its log, the rendezvous searches all loaded modules. Among ours that is so slow that agents miss their beats.
    dynamic_rendezvous.get_method_name = lambda depth=2: ""
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    port = find_free_network_port()

    def agent(node):
        _become_rank({"LOCAL_RANK": "0"})
        meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--node-rank={node}"]
        if restarts:
            meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--max-restarts={_RESTARTS}"]
        torch.distributed.run.main(["--nnodes=2", "--nproc-per-node=1", "--local-addr=127.0.0.1", *meeting, "fit.py"])

    # This process stands for no part of the run.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    agents = [Forked(lambda node=node: agent(node)) for node in range(2)]
    time.sleep(0.2)
    note("typed")
    return max(abs(one.wait()) for one in agents)


def _refuse_flock(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def launch(args):
    """Is one typing of the command, in the run's working folder."""
    subject, name = args
    launcher = LAUNCHERS[name]
    if any("no flock" in fault.kind for fault in read_faults()):
        fcntl.flock = _refuse_flock
    options = {} if "torchrun" in launcher.has else {"devices": launcher.ranks}
    options |= {"strategy": "ddp_fork"} if name == "ddp_fork" else {}

    def fit():
        return SUBJECTS[subject].fit(options, [f"--restarts={_RESTARTS}"] if "litrig fit" in launcher.has else [])

    if "torchrun" in launcher.has:
        return _under_torchrun(fit, "restarts" in launcher.has)
    note("typed")
    return _as_a_program((lambda: _under_lightnings_launcher(fit, launcher.ranks)) if name == "ddp" else fit)
