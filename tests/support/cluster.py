"""A real Slurm cluster of one node, on loopback.

It needs Debian's slurmctld, slurmd, slurm-client and munge.
"""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import require, wait_until
from tests.support.servers import HOST, free_port

_SETTINGS = """
ClusterName=tests
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MaxArraySize=3
NodeName={host} NodeAddr={address} CPUs=4 RealMemory=4096 State=UNKNOWN
PartitionName=short Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=long Nodes=ALL MaxTime=INFINITE State=UP
PartitionName=hour Nodes=ALL MaxTime=60 State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""


class Cluster:
    def __init__(self, settings):
        self.env = {"SLURM_CONF": str(settings)}

    def run(self, *command):
        """What one of Slurm's commands prints."""
        return subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True).stdout

    def jobs(self, columns, states="all"):
        return self.run(
            "squeue", "--noheader", "--array", f"--states={states}", f"--format={columns}"
        ).splitlines()

    def drain(self):
        self.run("scancel", "--me")
        wait_until(lambda: not self.run("squeue", "--noheader"))


@contextmanager
def local_cluster():
    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = [shutil.which(name, path=path) for name in ("munged", "slurmctld", "slurmd", "sbatch")]
    require(all(programs), "Slurm and munge")
    munged, slurmctld, slurmd, _ = programs
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (key := folder / "munge.key").touch(0o600)
        key.write_bytes(os.urandom(128))
        names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser(), "address": HOST}
        ports = {"controller_port": free_port(), "node_port": free_port()}
        (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder, **names, **ports))
        cluster, log = Cluster(folder / "slurm.conf"), running.enter_context((folder / "log").open("w"))
        daemons = []

        def launch(*command):
            daemon = subprocess.Popen(command, env=os.environ | cluster.env, stdout=log, stderr=log)
            running.enter_context(daemon)
            running.callback(daemon.terminate)
            daemons.append(daemon)

        def once(condition):
            wait_until(lambda: condition() or any(daemon.poll() is not None for daemon in daemons))
            assert condition(), (folder / "log").read_text()

        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        launch(munged, "--foreground", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        once((folder / "munge.sock").exists)
        launch(slurmctld, "-D")
        launch(slurmd, "-D")
        once(lambda: cluster.run("sinfo", "--noheader", "--format=%t").split() == ["idle"])
        running.callback(cluster.drain)
        yield cluster
