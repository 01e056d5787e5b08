"""A real SLURM cluster of one node, which lives in a folder and listens on loopback."""

import os
import re
import socket
import subprocess

import psutil
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.processes import wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "scancel")
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge,cred_expire=10
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "slurm.conf"
        self._daemons = []

    def start(self):
        folder = self.folder
        host = socket.gethostname().partition(".")[0]
        # The daemons bind to whatever the machine's name stands for.
        assert socket.gethostbyname(host).startswith("127."), f"{host} must resolve to loopback."
        ports = find_free_network_port(), find_free_network_port()
        self.config.write_text(_CONFIG.format(folder=folder, host=host, ports=ports))
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        files = (f"--{name}-file={folder / name}" for name in ("key", "pid", "seed"))
        # Without --force it wants a socket that every user can reach.
        self._start("munged", "--foreground", "--force", f"--socket={folder / 'munge'}", *files)
        wait_for((folder / "munge").exists)
        self._start("slurmctld", "-D")
        self._start("slurmd", "-D", "-N", "localhost")
        wait_for(lambda: "State=IDLE " in self.run("scontrol", "show", "node", check=False), pause=0.5)
        sockets = [one for daemon in self._daemons for one in psutil.Process(daemon.pid).net_connections()]
        assert {one.laddr.ip[:4] for one in sockets if one.status == psutil.CONN_LISTEN} == {"127."}

    def _start(self, *command):
        with (self.folder / f"{command[0]}.log").open("w") as log:
            self._daemons.append(subprocess.Popen(command, env=self._environment(), stdout=log, stderr=log))

    def _environment(self):
        inherited = {name: value for name, value in os.environ.items() if not re.match("SLURM|SBATCH|SCANCEL", name)}
        return inherited | {"SLURM_CONF": str(self.config)}

    def run(self, *command, check=True):
        done = subprocess.run(command, env=self._environment(), capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def job(self, job):
        """Returns the job's fields, such as JobState."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def stop(self):
        try:
            self.run("scancel", "--partition=all", check=False)
            wait_for(lambda: not self.run("squeue", "--noheader", check=False), 90, pause=0.5)
        finally:
            for daemon in reversed(self._daemons):
                daemon.terminate()
                daemon.wait(60)
