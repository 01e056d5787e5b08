"""Runs commands in processes of their own, forked from a server that has Lightning imported, which saves 6 s each."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import socket
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
_FORKS = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Has effect only before the first command."""
    ours = ["litrig.cli", "litrig.workflows.command.lightning_verbs", "litrig.lit_models"]
    _FORKS.set_forkserver_preload([*ours, "torch._dynamo", *modules])


preload()


def point_hub_client_at(url, setattr=setattr, xet=False):
    """The client reads HF_ENDPOINT once, when it is imported."""
    from huggingface_hub import constants

    setattr(constants, "ENDPOINT", url)
    setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    setattr(constants, "HF_HUB_DISABLE_XET", not xet)
    setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


def _child(target, args, env, output):
    import torch

    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.clear()
    os.environ.update(env)
    # Under nohup or in the background, the tests' own process ignores these.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    if "HF_ENDPOINT" in env:
        point_hub_client_at(env["HF_ENDPOINT"], xet=env.get("HF_HUB_DISABLE_XET") == "0")
    # What Lightning's launcher runs for the other ranks.
    sys.argv = [str(ROOT / "cli.py"), *args]
    sys.modules["__main__"].__spec__ = None
    sys.exit((target if callable(target) else pkgutil.resolve_name(target))(args))


class Command:
    """``litrig ARGS``, or any ``module:function`` that takes them, as the leader of a new process group."""

    def __init__(self, args, output, env=None, target="litrig.cli:main", forks=_FORKS):
        self.output = Path(output)
        self.output.write_text("")
        env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), **(env or {})}
        self._process = forks.Process(target=_child, args=(target, [str(arg) for arg in args], env, str(output)))
        self._process.start()
        self.pid = self._process.pid
        wait_for(lambda: not self.is_running() or os.getpgid(self.pid) == self.pid)

    @property
    def text(self):
        return self.output.read_text()

    def is_running(self):
        return self._process.is_alive()

    def send(self, signum, group=False):
        with contextlib.suppress(ProcessLookupError):
            (os.killpg if group else os.kill)(self.pid, signum)

    def wait(self, timeout=120):
        """The exit status as a shell shows it. A command that hangs is killed, and raises TimeoutError."""
        try:
            wait_for(lambda: not self.is_running(), timeout)
        except TimeoutError:
            self.send(signal.SIGKILL, group=True)
            raise TimeoutError(f"The command hung. It printed:\n{self.text}") from None
        code = self._process.exitcode
        return 128 - code if code < 0 else code

    def group(self):
        """The live processes of this command: ranks and loader workers."""
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members


def on_ranks(function, ranks, *args, timeout=240):
    """Calls a test module's function on each rank, where it may make many fits. Returns what rank 0 printed."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    name = f"{function.__module__}:{function.__name__}"
    commands = [
        Command([name, *args], f"rank{number}.txt", group | {"LOCAL_RANK": str(number)}, f"{__name__}:_call")
        for number in range(ranks)
    ]
    statuses = [command.wait(timeout) for command in commands]
    assert statuses == [0] * ranks, "\n".join(command.text[-2000:] for command in commands)
    return commands[0].text


def run_in_this_rank(*args, status=0):
    """Runs the command line and checks its exit status. Only rank 0's tells of a stop."""
    from litrig import cli

    try:
        actual = cli.main([str(arg) for arg in args])
    except SystemExit as exit:
        actual = exit.code
    assert actual == status or (actual == 0 and os.environ["LOCAL_RANK"] != "0")


def _call(args):
    pkgutil.resolve_name(args[0])(*args[1:])


def wait_for(condition, timeout=60, pause=0.005):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still not true after {timeout} s: {condition}")
        time.sleep(pause)
    return value
