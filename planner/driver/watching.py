"""Finds out what a cluster is doing, without disturbing it."""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

from planner.driver.joining import credentials_for, greeting
from planner.driver.publishing import PUBLISH_EVERY_S
from planner.errors import WorkerError
from planner.protocol.dial import dial
from planner.protocol.errors import LinkDown
from planner.protocol.link_messages import Endpoint
from planner.protocol.timeouts import in_thread
from planner.spec.cluster import Cluster, DeviceSpec
from planner.spec.folders import cache_folder
from planner.spec.status import STATUS_FILE, Status

_ANSWER_S = 3.0
_FRESH_S = 10 * PUBLISH_EVERY_S


class ClusterActivity(NamedTuple):
    """The jobs on a cluster, and a few words on each device that none of them has."""

    jobs: list[Status]
    others: dict[str, str]


def look(cluster: Cluster) -> ClusterActivity:
    """Ask each worker that listens, and read what this machine's own drivers have written."""
    listening = [(device, endpoint) for device in cluster.devices if (endpoint := device.endpoint)]
    key = credentials_for(cluster) if listening else None

    def ask(device: DeviceSpec, endpoint: Endpoint) -> tuple[str, tuple[str, ...]]:
        assert key is not None
        try:
            link, welcome = dial(endpoint, key, greeting(device, role="watcher"), _ANSWER_S)
        except LinkDown:
            return "does not answer; `planner doctor` says why", ()
        except WorkerError as error:
            return str(error), ()
        link.close()
        return f"serves {welcome.serving}" if welcome.serving else "idle", welcome.statuses

    asking = {device.name: in_thread("watch", ask, device, endpoint) for device, endpoint in listening}
    answers = {name: answer.result() for name, answer in asking.items()}
    jobs, names = {}, {device.name for device in cluster.devices}
    told: list[str | bytes] = [text for _, statuses in answers.values() for text in statuses]
    for text in told + _written_here():
        with contextlib.suppress(ValueError):  # It is another release's.
            if (job := Status.model_validate_json(text)).series in jobs or names.issuperset(
                d.name for d in job.devices
            ):
                jobs[job.series] = job
    used = {device.name for job in jobs.values() for device in job.devices}
    unseen = {device.name: "not in use" for device in cluster.devices}
    words = unseen | {name: state for name, (state, _) in answers.items()}
    return ClusterActivity(list(jobs.values()), {name: state for name, state in words.items() if name not in used})


def _written_here() -> list[str | bytes]:
    texts: list[str | bytes] = []
    for path in cache_folder("recovery").glob(f"job-*/{STATUS_FILE}"):
        with contextlib.suppress(OSError):
            texts += [path.read_bytes()] * (time.time() - path.stat().st_mtime < _FRESH_S)
    return texts
