"""The links between devices, and between each device and the driver."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planner.cost.devices import host_of
from planner.errors import ConfigError
from planner.schedule.reduction import BUCKET_BYTES, LinkLookup, reduction_seconds
from planner.schedule.topology import Floats
from planner.spec.cluster import Cluster
from planner.spec.plan import Plan
from planner.spec.profile import Profile

_COPYING_S = 5e-10
"""The time for a byte to go into a bucket and out again, as measured on a CPU. Where a link takes less, so does
copying."""


class Network:
    """The figures of every link, as matrices `[source, target]` over the cluster's devices, with the driver last.

    A pair that cannot connect has infinite latency. A pair with no figure has a `byte_s` of NaN.
    """

    def __init__(self, profile: Profile, cluster: Cluster) -> None:
        self.names = [device.name for device in cluster.devices]
        self.index = {name: index for index, name in enumerate(self.names)}
        self.driver = len(self.names)
        shape = (self.driver + 1, self.driver + 1)
        self.latency_s, self.byte_s = np.zeros(shape), np.zeros(shape)
        self.cpu_byte_s, self.cpu_message_s = np.zeros(shape), np.zeros(shape)
        self.relayed = np.zeros(shape, dtype=bool)
        """The pairs whose messages pass through the driver."""
        self._fill(profile, cluster)
        measured = {device.name: device for device in profile.devices}
        self.hosts = [host_of(device, measured.get(device.name)) for device in cluster.devices]
        self.host = np.append(np.unique(self.hosts, return_inverse=True)[1], -1)
        self.interface_byte_s = self._interfaces()
        """For each host, its interface, which is taken to be as quick as the host's best link."""
        self.cpu_share = [measured[name].cpu_share if name in measured else 1.0 for name in self.names]
        self.fills = [name not in measured or measured[name].fills_idle_time for name in self.names]
        self.cpu_figures = self._cpu_figures()
        """For each device, processor time for a message and for a byte: the mean over peers, then for the driver."""
        self._lines: dict[int, tuple[float, float]] = {}

    def _fill(self, profile: Profile, cluster: Cluster) -> None:
        default = cluster.default_link
        bandwidth = default.bandwidth_bytes_per_s if default else None
        self.byte_s[:-1, :-1] = 1 / bandwidth if bandwidth else np.nan
        self.latency_s[:-1, :-1] = (default.latency_s or 0) if default else 0
        ends: dict[str | None, int] = {name: index for index, name in enumerate([*self.names, None])}
        known = [link for link in profile.links if link.source in ends and link.target in ends]
        # A direction that was not measured takes the figures of the other.
        for flipped in (True, False):
            for link in known:
                pair = (ends[link.target], ends[link.source]) if flipped else (ends[link.source], ends[link.target])
                self.byte_s[pair] = 1 / link.bandwidth_bytes_per_s if link.bandwidth_bytes_per_s else 0
                self.latency_s[pair] = link.latency_s if link.bandwidth_bytes_per_s else np.inf
                self.cpu_byte_s[pair], self.cpu_message_s[pair] = link.cpu_s_per_byte, link.cpu_s_per_message
                self.relayed[pair] = bool(link.relayed)
        broken = np.isinf(self.latency_s)
        for given in cluster.links:
            if all(name in self.index for name in given.between):
                one, other = (self.index[name] for name in given.between)
                if given.bandwidth_bytes_per_s:
                    self.byte_s[one, other] = self.byte_s[other, one] = 1 / given.bandwidth_bytes_per_s
                if given.latency_s is not None:
                    self.latency_s[one, other] = self.latency_s[other, one] = given.latency_s
        self.latency_s[broken | broken.T], self.byte_s[broken | broken.T] = np.inf, 0
        for matrix in (self.latency_s, self.byte_s):
            np.fill_diagonal(matrix, 0)

    def _interfaces(self) -> Floats:
        host, byte_s = self.host[:-1], self.byte_s[:-1, :-1]
        outward = np.where((host[:, None] != host) & (byte_s > 0), byte_s, np.inf)
        best = np.full(self.driver, np.inf)
        np.minimum.at(best, host, np.minimum(outward.min(axis=0), outward.min(axis=1)))
        return np.where(np.isinf(best), 0, best)

    def _cpu_figures(self) -> list[tuple[float, ...]]:
        matrices = (self.cpu_message_s + self.cpu_message_s.T) / 2, (self.cpu_byte_s + self.cpu_byte_s.T) / 2
        # Sorted, so that like devices get the very same figure.
        rows = [np.sort(matrix[:-1, :-1], axis=1) for matrix in matrices]
        means = [row.sum(axis=1) / np.maximum((row > 0).sum(axis=1), 1) for row in rows]
        figures = np.stack([*means, *(matrix[-1, :-1] for matrix in matrices)]) / self.cpu_share
        return [tuple(row) for row in figures.T.tolist()]

    def require(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Raise unless there is a figure for every pair."""
        unknown = np.argwhere(np.isnan(self.byte_s[np.ix_(sources, targets)]))
        if len(unknown):
            one, other = self.names[sources[unknown[0, 0]]], self.names[targets[unknown[0, 1]]]
            raise ConfigError(
                f"Nothing is known of the link between {one} and {other}. Measure it with `planner profile`, or add "
                '"default_link": {"bandwidth": "1Gbit/s", "latency": "0.2ms"} with your own figures to the cluster.'
            )

    def queues(self, source: int, target: int) -> dict[object, float]:
        """The queues that a message passes, each with its time for a byte: link, interfaces, and the driver's link.

        All that the driver sends or relays is in the queue `out`, and all that it receives in `in`.
        """
        pair, hosts = (source, target), (int(self.host[source]), int(self.host[target]))
        if self.driver in pair:
            return {"out" if source == self.driver else "in": float(self.byte_s[pair])}
        queues: dict[object, float] = {("link", *pair): float(self.byte_s[pair])}
        if hosts[0] != hosts[1]:
            queues |= {(host, host == hosts[0]): float(self.interface_byte_s[host]) for host in hosts}
        if self.relayed[pair]:
            queues |= {"in": float(self.byte_s[source, -1]), "out": float(self.byte_s[-1, target])}
        return queues

    def lookup(self, source: str, target: str) -> tuple[float, float] | None:
        """Return a link's latency and bandwidth; None if it is broken or unknown."""
        pair = self.index[source], self.index[target]
        if np.isinf(self.latency_s[pair]) or np.isnan(self.byte_s[pair]):
            return None
        return float(self.latency_s[pair]), 1 / float(self.byte_s[pair]) if self.byte_s[pair] else np.inf

    def exchanges_s(self, members: Sequence[int], count: Floats, nbytes: Floats) -> Floats:
        """The time of `count` exchanges, in which each member sends each other `nbytes` in all."""
        pairs, others = np.ix_(members, members), len(members) - 1
        latency_s, byte_s = self.latency_s[pairs].max(), self.byte_s[pairs].max()
        if not np.isfinite(latency_s + byte_s):
            return np.where(count > 0, np.inf, 0)
        message_s, end_byte_s = np.max([self.cpu_figures[member][:2] for member in members], axis=0)
        return count * (latency_s + 2 * others * message_s) + nbytes * others * (byte_s + 2 * end_byte_s)

    def reduction_cpu_s(self, members: Sequence[int]) -> float:
        """Processor time for each byte summed: a member sends and receives nearly all of it twice, and copies it."""
        end_s = max(self.cpu_figures[member][1] for member in members)
        return 4 * (1 - 1 / len(members)) * end_s + min(end_s, _COPYING_S)

    def reduction_line(self, members: Sequence[int]) -> tuple[float, float]:
        """The time to sum a bucket, as seconds for the bucket and seconds for each byte in it."""
        pairs = np.ix_(members, members)
        unknown = np.isnan(self.byte_s[pairs])
        latency_s, byte_s = np.where(unknown, np.inf, self.latency_s[pairs]), np.where(unknown, 0, self.byte_s[pairs])
        key = hash((latency_s.tobytes(), byte_s.tobytes()))
        if key not in self._lines:
            empty_s, full_s = (reduction_seconds(latency_s, byte_s, nbytes) for nbytes in (0, BUCKET_BYTES))
            slope = 0.0 if np.isinf(full_s) else max(full_s - empty_s, 0) / BUCKET_BYTES
            self._lines[key] = min(empty_s, full_s), slope
        return self._lines[key]


def link_lookup(plan: Plan) -> LinkLookup:
    """The links of a plan, in the form that `plan_reduction` takes."""
    return Network(plan.profile, plan.cluster).lookup
