"""A real `sshd` on hosts of a test bed, each with a home of its own, and an `ssh` that is configured to reach them."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.workers import until

SSHD = shutil.which("sshd") or shutil.which("sshd", path="/usr/sbin")


class Logins:
    def __init__(self, bed, names, *, python=sys.executable, variables=()):
        """Each host's `python3` is `python`. Its pip has no index, so only `variables` can give it packages."""
        self._bed, self.folder = bed, bed.folder / "ssh"
        self.folder.mkdir()
        Path("/run/sshd").mkdir(exist_ok=True)
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.folder / key], check=True, timeout=30)
        (self.folder / "known").write_text(f"* {(self.folder / 'host.pub').read_text()}")
        aliases = "".join(f"Host {name}.lan\n  HostName {name}\n" for name in bed.hosts)
        (self.folder / "config").write_text(
            f"{aliases}Host *\n  IdentityFile {self.folder}/user\n  UserKnownHostsFile {self.folder}/known\n"
        )
        self._script("client/ssh", shutil.which("ssh"), "-F", self.folder / "config")
        self._script("server/python3", python)
        self.environment = {"PATH": f"{self.folder / 'client'}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
        for name in names:
            self.start(name, variables)
        bed.at_the_end(self._end_processes)

    def home(self, name):
        return self.folder / f"{name}'s home"

    def processes(self):
        """Those that run in one of the homes."""
        return [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(self.folder))]

    def start(self, name, variables=()):
        self.home(name).mkdir()
        own = {"HOME": self.home(name), "PATH": f"{self.folder / 'server'}:/usr/bin:/bin", "PIP_NO_INDEX": 1}
        settings = " ".join(f'"{variable}={value}"' for variable, value in (own | dict(variables)).items())
        lines = [f"HostKey {self.folder}/host", f"AuthorizedKeysFile {self.folder}/user.pub", f"SetEnv {settings}"]
        lines += ["StrictModes no", "UsePAM no", f"PidFile {self.folder}/{name}.pid"]
        (self.folder / f"{name}.config").write_text("\n".join(lines))
        self._bed.popen(name, [SSHD, "-D", "-f", self.folder / f"{name}.config"])
        until((self.folder / f"{name}.pid").exists, what=f"sshd on {name}")

    def _script(self, name, *command):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
        path.chmod(0o755)

    def _end_processes(self):
        for process in self.processes():
            process.kill()
