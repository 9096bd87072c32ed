"""The queues in which a simulated step's messages wait for links and network interfaces."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from planner.cost.links import Network
from planner.errors import ConfigError


@dataclass(slots=True)
class _Queue:
    """A link or an interface."""

    free_s: float = 0.0


@dataclass(slots=True)
class _Route:
    """One direction between two ends, with the bytes that it has carried."""

    latency_s: float
    cpu_message_s: float
    cpu_byte_s: float
    queues: list[tuple[_Queue, float]]
    nbytes: float | None = None


class Traffic:
    """A transfer holds each queue on its way, first come first served. Ends are the network's."""

    def __init__(self, network: Network) -> None:
        self._net = network
        self._routes: dict[tuple[int, int], _Route] = {}
        self._queues: dict[object, _Queue] = defaultdict(_Queue)

    @property
    def wire_s(self) -> dict[tuple[int, int], float]:
        """The time for which each direction of each link has carried bytes."""
        used = ((pair, route.nbytes) for pair, route in self._routes.items() if route.nbytes is not None)
        return {pair: nbytes * float(self._net.byte_s[pair]) for pair, nbytes in used}

    @property
    def queue_s(self) -> dict[object, float]:
        """The same for each of the network's queues."""
        sums: dict[object, float] = defaultdict(float)
        for pair in self.wire_s:
            for queue, byte_s in self._net.queues(*pair).items():
                sums[queue] += (self._routes[pair].nbytes or 0) * byte_s
        return sums

    def send(self, source: int, target: int, nbytes: float, sent_s: float) -> float:
        """Queue a message, and return the time of its arrival. Each end must send in the order of time."""
        if source == target:
            return sent_s
        route, done_s = self._routes.get((source, target)) or self._route(source, target), sent_s
        route.nbytes = (route.nbytes or 0.0) + nbytes
        for queue, byte_s in route.queues:
            passed_s = queue.free_s = (queue.free_s if queue.free_s > sent_s else sent_s) + nbytes * byte_s
            if passed_s > done_s:
                done_s = passed_s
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
            float(net.cpu_message_s[pair]),
            float(net.cpu_byte_s[pair]),
            [(self._queues[queue], byte_s) for queue, byte_s in net.queues(source, target).items()],
        )
        return self._routes[pair]
