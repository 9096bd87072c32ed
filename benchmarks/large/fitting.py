"""Trains models that fit on no host, under memory limits that the kernel enforces, and compares with plain PyTorch."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.large import models
from planner.program.files import TensorFiles
from planner.spec.units import format_bytes
from tests.support.testbed import Host, Testbed

GIB, PATIENCE_S = 2**30, 1200


class Case(NamedTuple):
    trained: str
    length: int
    workers: int
    worker_bytes: int
    driver_bytes: int
    kills: bool = False
    declared: bool = False
    """The workers' figure is only their `memory` in the cluster, which leaves out the process itself."""


CASES = {
    "6GB": Case("lora", 64, 4, int(2.5 * GIB), int(1.5 * GIB), kills=True),
    "1.3GB": Case("lora", 512, 3, 700 * 2**20, int(1.5 * GIB)),
    "declared": Case("lora", 512, 3, 700 * 2**20, int(1.5 * GIB), declared=True),
    "head": Case("all", 32, 6, 950 * 2**20, 4 * GIB),
}
STEPS = 2
COLUMNS = ("Model", "Last plan", "Driver's peak", "Workers' peak", "Out of memory", "Recovery folder", "Error", "Time")


def _folder_bytes(folder):
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return 0


@contextlib.contextmanager
def _peaks(bed):
    """The most memory of each host that the kernel could not have taken back, and the size of the recovery folder."""
    peaks, over = dict.fromkeys([*bed.hosts, "folder"], 0), threading.Event()

    def watch():
        while not over.wait(0.05):
            now = {name: bed.anonymous_bytes(name) for name in bed.hosts}
            now["folder"] = _folder_bytes(bed.folder / "recovery")
            peaks.update({name: max(peaks[name], nbytes) for name, nbytes in now.items()})

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield peaks
    finally:
        over.set()
        thread.join(10)


def _worst_error(folder, trained, plain):
    """Of any trained tensor, over the size of its change; for a weight that LoRA adds, over its own size."""
    start, trained, plain = TensorFiles(folder.glob("*.safetensors")), TensorFiles([trained]), TensorFiles([plain])
    assert trained.shapes == plain.shapes
    sizes = {name: (plain[name] - (start[name] if name in start.shapes else 0)).norm() for name in plain.shapes}
    return max(float((trained[name] - plain[name]).norm() / size) for name, size in sizes.items())


def run(size):
    """The cells of one row."""
    case, names = CASES[size], "abcdef"[: CASES[size].workers]
    limit_bytes, fields = (8 * GIB, {"memory": case.worker_bytes}) if case.declared else (case.worker_bytes, {})
    hosts = [Host("driver", memory_bytes=case.driver_bytes), *(Host(n, memory_bytes=limit_bytes) for n in names)]
    with Testbed(hosts) as bed:
        folder, trained, plain = (Path(bed.folder, name) for name in ("model", "trained", "plain"))
        models.write("1.3GB" if case.declared else size, folder)
        command = [sys.executable, "-m", "benchmarks.large.train", folder, case.trained, case.length, STEPS]
        cluster, began_s = bed.start_workers(names, options=("--cache-limit", "0"), **fields), time.monotonic()
        options = {"stdout": subprocess.PIPE, "text": True, "env": {"PLANNER_CACHE_DIR": str(bed.folder)}}
        with _peaks(bed) as peaks:
            driver, steps = bed.popen("driver", [*command, trained, cluster], **options), []
            (deadline := threading.Timer(PATIENCE_S, driver.kill)).start()
            for line in driver.stdout:
                steps.append(json.loads(line))
                if case.kills and len(steps) == 1:
                    bed.workers[steps[0]["devices"][-1]].kill()
            deadline.cancel()
        took_s, kills = time.monotonic() - began_s, sum(map(bed.memory_kills, bed.hosts))
        if driver.wait(60):
            sys.exit(f"{size} did not train. The kernel ended {kills} processes, and the peaks were {peaks}.")
        subprocess.run([*map(str, command), plain], check=True, stdout=subprocess.DEVNULL, timeout=PATIENCE_S)
        return [
            size,
            f"{len(steps[-1]['devices'])} workers. {steps[-1]['plan']}",
            f"{format_bytes(peaks['driver'])} of {format_bytes(case.driver_bytes)}",
            f"{format_bytes(max(peaks[name] for name in names))} of {format_bytes(case.worker_bytes)}",
            str(kills),
            format_bytes(peaks["folder"]),
            f"{_worst_error(folder, trained, plain):.0e}",
            f"{took_s:.0f} s",
        ]
