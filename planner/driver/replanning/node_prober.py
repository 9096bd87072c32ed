"""Looks, in the background, for machines that have come back or were added to the cluster's file."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from planner.driver.joining import reachable, usable
from planner.errors import ConfigError, PlannerError, warn
from planner.protocol.timeouts import start_thread
from planner.spec.cluster import Cluster

LOOK_EVERY_S = 4.0
_ANSWER_S = 2.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 30.0, 1800.0


class NodeProber:
    """Calls the devices that it is told to miss, until they answer."""

    def __init__(self, cluster: Cluster, file: Path | None) -> None:
        self.cluster, self.file = cluster, file
        """The cluster, which gains the devices that are added to its file."""
        self.missing: Collection[str] = ()
        self._complaint: str | None = None
        """Why the file could not be used, the last time that it changed."""
        self._answered: set[str] = set()
        self._found = Counter[str]()
        self._paused_until_s: dict[str, float] = {}
        self._read: object = None
        self._stopped = threading.Event()
        start_thread("node prober", self._watch)

    def take(self, missing: Collection[str]) -> set[str]:
        """Look for these devices from now on, and give those that have answered. One that was found before is not
        looked for again at once."""
        self.missing, complaint, self._complaint = missing, self._complaint, None
        if complaint:
            warn(complaint)
        found, self._answered = self._answered.intersection(self.missing), set()
        for name in found:
            pause_s = min(_FIRST_PAUSE_S * math.ldexp(1, min(self._found[name], 20)), _LONGEST_PAUSE_S)
            self._paused_until_s[name] = time.monotonic() + pause_s
        self._found.update(found)
        return found

    def stop(self) -> None:
        """Look no more."""
        self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(LOOK_EVERY_S):
            self._read_file()
            cluster, now_s = self.cluster, time.monotonic()
            if sought := {name for name in self.missing if self._paused_until_s.get(name, 0) < now_s}:
                with contextlib.suppress(PlannerError):
                    self._answered = reachable(usable(cluster, (), sought), _ANSWER_S)

    def _read_file(self) -> None:
        try:
            if self.file is not None and (changed_at := self.file.stat().st_mtime_ns) != self._read:
                self._read = changed_at
                self.cluster = _grown(self.cluster, Cluster.load(self.file))
        except OSError:
            pass
        except ConfigError as error:
            self._complaint = f"The job goes on with the cluster as it was. {error}"


def _grown(old: Cluster, new: Cluster) -> Cluster:
    """The old cluster with the new one's additions. A file that has lost a device may be meant for another job."""
    known = {device.name for device in old.devices}
    added = tuple(device for device in new.devices if device.name not in known)
    if not added or not known <= {device.name for device in new.devices}:
        return old
    if old.key not in (None, new.key) or old.listen not in (None, new.listen):
        raise ConfigError("Its file has a new device, but also another `key` or `listen`. Call `pipe.replan(cluster)`.")
    links = (link for link in new.links if not known.issuperset(link.between))
    return new.model_copy(update={"devices": (*old.devices, *added), "links": (*old.links, *links)})
