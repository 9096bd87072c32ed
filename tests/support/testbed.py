"""Unequal hosts on one machine: network namespaces on a bridge, with shaped links and CPU quotas.

    with Testbed([Host("desk"), Host("orin", bits_per_s=100e6, delay_s=0.01, cpus=0.5)]) as bed:
        cluster = bed.start_workers()
        bed.run("desk", [sys.executable, "train.py", str(cluster)])

The bed has no route to or from the machine's own network, so the driver runs on one of its hosts too. It needs root,
and Debian's iproute2 and util-linux.
"""

import contextlib
import functools
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

from planner.protocol.credentials import Credentials
from tests.support.workers import ROOT, Worker, until

PORT = 7070
CGROUPS = Path("/sys/fs/cgroup")
_MEMORY_V1 = CGROUPS / "memory"


@dataclass(frozen=True)
class Host:
    name: str
    bits_per_s: float | None = None
    """Of the host's link to the switch, in each direction."""
    delay_s: float = 0.0
    """Of that link, one way. Between two hosts both delays add up."""
    cpus: float | None = None
    """A quota, in cores, for all that runs on the host."""
    memory_bytes: int | None = None
    """A limit for all that runs on the host, its page cache included."""
    loopback_name: bool = False
    """Whether the host resolves its own name to 127.0.1.1, as Debian does."""


def _run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise RuntimeError(f"`{shlex.join(done.args)}` failed: {done.stderr}")
    return done.stdout


def _cpu_root():
    if (CGROUPS / "cpu/cpu.cfs_quota_us").exists():
        return CGROUPS / "cpu"
    control = CGROUPS / "cgroup.subtree_control"
    return CGROUPS if control.exists() and "cpu" in control.read_text().split() else None


@functools.cache
def unavailable():
    """Why no bed can be built here, or None. For `pytest.mark.skipif`."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the test bed needs root on Linux"
    if missing := [tool for tool in ("ip", "tc", "nsenter", "unshare") if not shutil.which(tool)]:
        return f"the test bed needs {', '.join(missing)}, from iproute2 and util-linux"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, timeout=30).returncode:
        return "the test bed needs the right to make namespaces"
    if _cpu_root() is None or not os.access(_cpu_root(), os.W_OK):
        return "the test bed needs a writable cgroup controller for the CPU"
    return None


class Testbed:
    __test__ = False

    def __init__(self, hosts):
        self.hosts = {host.name: host for host in hosts}
        self.workers = {}
        self._id = f"planner-{uuid.uuid4().hex[:8]}"
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        if reason := unavailable():
            raise RuntimeError(reason)
        try:
            self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix=self._id)))
            self.key = self.folder / "cluster.key"
            Credentials.generate().save(self.key)
            self._add_namespace(None)
            self._ip(None, "link add switch up type bridge")
            for host in self.hosts.values():
                self._add_host(host)
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def at_the_end(self, callback):
        self._cleanup.callback(callback)

    def ip(self, name):
        return f"10.77.0.{list(self.hosts).index(name) + 1}"

    def prefix(self, name):
        """The words that make a command run on a host. The command keeps the id of the process."""
        steps = [
            f"mount --bind {shlex.quote(str(self.folder / name))} /etc/hosts",
            f"echo {name} > /proc/sys/kernel/hostname",
            *([f"echo $$ > {self._cgroup(name)}/cgroup.procs"] if self.hosts[name].cpus else []),
            *([f"echo $$ > {self._memory_cgroup(name)}/cgroup.procs"] if self.hosts[name].memory_bytes else []),
            'exec "$@"',
        ]
        network = f"--net=/run/netns/{self._namespace(name)}"
        return ["nsenter", network, "unshare", "--mount", "--uts", "sh", "-c", " && ".join(steps), "sh"]

    def popen(self, name, command, *, env=None, **options):
        """Start a command on a host. It ends with the bed at the latest."""
        process = subprocess.Popen(
            [*self.prefix(name), *map(str, command)],
            env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
            start_new_session=True,
            **options,
        )
        self._cleanup.callback(_end, process)
        return process

    def run(self, name, command, *, timeout_s=240, **options):
        """Run a command on a host, and return its output. Raises with its error output if it fails."""
        process = self.popen(name, command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        try:
            output, errors = process.communicate(timeout=timeout_s)
        finally:
            _end(process)
        if process.returncode:
            raise RuntimeError(f"The command on {name} exited with {process.returncode}:\n{output}{errors}")
        return output

    def processes(self, name):
        """All that run on a host."""
        found = []
        for pid in _run("ip", "netns", "pids", self._namespace(name)).split():
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def _end_processes(self, name):
        """What torchrun and Slurm start has a session of its own, and would outlive them."""
        for process in self.processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def start_workers(self, names=None, *, options=(), **device_fields):
        """Start a worker on each host, listening on the host's name. Returns the path of their cluster.json."""
        names = list(names or self.hosts)
        for name in names:
            flags = ("--cache-dir", str(self.folder / f"{name}.cache"), *options)
            place = {"prefix": self.prefix(name), "env": {"PLANNER_CACHE_DIR": str(self.folder / f"{name}.cache")}}
            self.workers[name] = Worker(self.key, host=name, port=PORT, options=flags, **place)
            self._cleanup.callback(self.workers[name].kill)
        with self.unthrottled():
            for name in names:
                self.workers[name].start(wait=False)
            for name in names:
                self.workers[name].wait_until_ready()
        devices = [{"name": name, "address": f"{name}:{PORT}", **device_fields} for name in self.workers]
        path = self.folder / "cluster.json"
        path.write_text(json.dumps({"key": self.key.name, "devices": devices}))
        return path

    @contextlib.contextmanager
    def unthrottled(self):
        """Lift the CPU quotas, for work that is not measured, such as importing torch."""
        limited = [host for host in self.hosts.values() if host.cpus]
        for host in limited:
            self.throttle(host.name, None)
        try:
            yield
        finally:
            for host in limited:
                self.throttle(host.name, host.cpus)

    def throttle(self, name, cpus):
        """Change the quota of a host that has one. Slices of 2 ms make it steadily slow, and not fast in fits.

        The kernel grants less than the quota where the period is near its tick, so whole cores get a long one.
        """
        period_us = round(2000 / cpus) if cpus and cpus < 1 else 100_000
        quota_us = cpus and round(cpus * period_us)
        group = self._cgroup(name)
        if (group / "cpu.max").exists():
            (group / "cpu.max").write_text(f"{quota_us or 'max'} {period_us}")
        else:
            (group / "cpu.cfs_period_us").write_text(str(period_us))
            (group / "cpu.cfs_quota_us").write_text(str(quota_us or -1))

    def anonymous_bytes(self, name):
        """The memory of a host with a limit that no file backs, and that the kernel therefore cannot take back."""
        return self._memory_count(name, "memory.stat", "rss", "anon")

    def memory_kills(self, name):
        """How many processes of a host the kernel has ended at its limit."""
        return self._memory_count(name, "memory.oom_control" if _MEMORY_V1.exists() else "memory.events", "oom_kill")

    def _memory_count(self, name, file, *keys):
        counts = dict(map(str.split, (self._memory_cgroup(name) / file).read_text().splitlines()))
        return next(int(counts[key]) for key in keys if key in counts)

    def _memory_cgroup(self, name):
        """Under cgroups v1 it lies within this process's own, whose limit so still holds."""
        if not _MEMORY_V1.exists():
            return self._cgroup(name)
        own = Path("/proc/self/cgroup").read_text().partition(":memory:/")[2].partition("\n")[0]
        return _MEMORY_V1 / own / self._namespace(name)

    def shape(self, name, bits_per_s):
        """Set the speed of a host's link."""
        burst = max(2**14, round(bits_per_s / 4000)) if bits_per_s > 100e6 else 2**14
        for where, interface in ((name, "eth0"), (None, self._port(name))):
            rule = f"qdisc replace dev {interface} root tbf rate {round(bits_per_s)}bit burst {burst} latency 100ms"
            _run("tc", "-n", self._namespace(where), *rule.split())

    def cut(self, name, other=None):
        """Silently cut a host off, or only its way to one other host."""
        if other is None:
            self._ip(None, f"link set {self._port(name)} nomaster")
        else:
            # Packets leave as ever, for a hardware address that nobody has.
            for source, target in ((name, other), (other, name)):
                self._ip(source, f"neighbour replace {self.ip(target)} lladdr 02:00:00:00:00:00 dev eth0")

    def mend(self, name, other=None):
        if other is None:
            self._ip(None, f"link set {self._port(name)} master switch")
        else:
            for source, target in ((name, other), (other, name)):
                self._ip(source, f"neighbour delete {self.ip(target)} dev eth0")

    def forbid_calls(self, caller, called):
        """Leave the calls of one host to another's worker unanswered, as NAT does. The other way stays open."""
        self._ip(called, f"rule add to {self.ip(caller)} ipproto tcp sport {PORT} blackhole")

    def _namespace(self, name):
        """None is the switch."""
        return self._id if name is None else f"{self._id}-{name}"

    def _port(self, name):
        return f"port{list(self.hosts).index(name)}"

    def _cgroup(self, name):
        return _cpu_root() / self._namespace(name)

    def _ip(self, name, command):
        _run("ip", "-n", self._namespace(name), *command.split())

    def _add_namespace(self, name):
        _run("ip", "netns", "add", self._namespace(name))
        self._cleanup.callback(_run, "ip", "netns", "delete", self._namespace(name))
        self._ip(name, "link set lo up")

    def _add_host(self, host):
        name, port = host.name, self._port(host.name)
        self._add_namespace(name)
        self._cleanup.callback(self._end_processes, name)
        if host.delay_s:
            self._lay_long_wire(port, host.delay_s)
        else:
            self._ip(None, f"link add {port} type veth peer name eth0")
        self._ip(None, f"link set eth0 netns {self._namespace(name)}")
        self._ip(None, f"link set {port} master switch up")
        self._ip(name, f"address add {self.ip(name)}/24 dev eth0")
        self._ip(name, "link set eth0 up")
        if host.bits_per_s:
            self.shape(name, host.bits_per_s)
        if host.cpus:
            self._cgroup(name).mkdir()
            self._cleanup.callback(_remove_cgroup, self._cgroup(name))
            self.throttle(name, host.cpus)
        if host.memory_bytes:
            if not (group := self._memory_cgroup(name)).exists():
                group.mkdir()
                self._cleanup.callback(_remove_cgroup, group)
            (group / ("memory.limit_in_bytes" if _MEMORY_V1.exists() else "memory.max")).write_text(
                str(host.memory_bytes)
            )
        addresses = {other: self.ip(other) for other in self.hosts} | (
            {name: "127.0.1.1"} if host.loopback_name else {}
        )
        lines = ["127.0.0.1 localhost", *(f"{address} {other}" for other, address in addresses.items())]
        (self.folder / name).write_text("\n".join(lines) + "\n")

    def _lay_long_wire(self, port, delay_s):
        command = [sys.executable, str(Path(__file__).with_name("delay.py")), port, "eth0", str(delay_s)]
        wire = subprocess.Popen(
            ["nsenter", f"--net=/run/netns/{self._id}", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._cleanup.callback(_end, wire)
        if not (select.select([wire.stdout], [], [], 30)[0] and wire.stdout.readline()):
            raise RuntimeError("A link with delay needs /dev/net/tun.")


def _end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait(30)
    for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
        with contextlib.suppress(OSError):
            pipe.close()


def _remove_cgroup(group):
    def removed():
        # It is busy until the last of its killed processes is gone.
        with contextlib.suppress(OSError):
            group.rmdir()
        return not group.exists()

    until(removed, what=f"{group} to empty")
