"""A real Slurm on the hosts of a test bed, with its configuration, state and munge key in the bed's folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.workers import until

_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
INSTALLED = all(shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch"))

_CONFIGURATION = """
ClusterName=bed
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
JobFileAppend=1
KillWait=60
NodeName={nodes} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, bed, controller, nodes):
        """The daemons end with the bed, and so does all that their jobs have started."""
        self._bed, self._controller, self.folder = bed, controller, bed.folder / "slurm"
        (self.folder / "state").mkdir(parents=True)
        configuration = self.folder / "slurm.conf"
        configuration.write_text(
            _CONFIGURATION.format(folder=self.folder, controller=controller, nodes=",".join(nodes))
        )
        self._environment = {"SLURM_CONF": str(configuration), "PATH": _PATH}
        (key := self.folder / "munge.key").touch(mode=0o600)
        key.write_bytes(os.urandom(128))
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={self.folder}/munge.{suffix}" for flag, suffix in files.items()]
        self._start(controller, "munged", "--foreground", "--force", *flags)
        until((self.folder / "munge.pid").exists, what="munged")
        self._start(controller, "slurmctld", "-D")
        for node in nodes:
            self._start(node, "slurmd", "-D", "-N", node)
        until(lambda: self.run("sinfo", "--noheader", "--format=%t") == "idle", 60, "Slurm's nodes")

    def run(self, *command, **options):
        """Run one of Slurm's commands, and return its output."""
        return self._bed.run(self._controller, command, env=self._environment, **options).strip()

    def _start(self, host, *command):
        self._bed.popen(host, command, env=self._environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
