"""The queues in which a simulated step's messages wait for links and network interfaces."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from planner.cost.links import Network
from planner.errors import ConfigError


class _Route(NamedTuple):
    """One direction between two ends."""

    latency_s: float
    byte_s: float
    cpu_message_s: float
    cpu_byte_s: float
    queues: dict[object, float]


class Traffic:
    """A transfer holds each queue on its way, first come first served. Ends are the network's."""

    def __init__(self, network: Network) -> None:
        self._net = network
        self._routes: dict[tuple[int, int], _Route] = {}
        self._taken_s: dict[object, float] = defaultdict(float)
        self.wire_s: dict[tuple[int, int], float] = defaultdict(float)
        """The time for which each direction of each link carries bytes."""
        self.queue_s: dict[object, float] = defaultdict(float)
        """The same for each of the network's queues."""

    def send(self, source: int, target: int, nbytes: float, sent_s: float) -> float:
        """Queue a message, and return the time of its arrival. Each end must send in the order of time."""
        if source == target:
            return sent_s
        route = self._routes.get((source, target)) or self._route(source, target)
        done_s = sent_s
        self.wire_s[source, target] += nbytes * route.byte_s
        for queue, byte_s in route.queues.items():
            passed_s = self._taken_s[queue] = max(self._taken_s[queue], sent_s) + nbytes * byte_s
            self.queue_s[queue] += nbytes * byte_s
            done_s = max(done_s, passed_s)
        return done_s + route.latency_s

    def cpu_s(self, source: int, target: int, nbytes: float) -> float:
        """The processor time that a message takes at each end."""
        route = self._routes.get((source, target)) or self._route(source, target)
        return route.cpu_message_s + nbytes * route.cpu_byte_s

    def latency_s(self, source: int, target: int) -> float:
        """The time of a message too small to queue."""
        return (self._routes.get((source, target)) or self._route(source, target)).latency_s

    def _route(self, source: int, target: int) -> _Route:
        net, pair = self._net, (source, target)
        if math.isnan(net.byte_s[pair]):
            net.require([source], [target])
        if math.isinf(net.latency_s[pair]):
            one, other = ([*net.names, "the driver"][end] for end in pair)
            raise ConfigError(f"The plan sends from {one} to {other}, which cannot connect. Solve it again.")
        self._routes[pair] = _Route(
            float(net.latency_s[pair]),
            float(net.byte_s[pair]),
            float(net.cpu_message_s[pair]),
            float(net.cpu_byte_s[pair]),
            net.queues(source, target),
        )
        return self._routes[pair]
