"""Gradient reduction as data.

Each part of the buffer is summed along a tree towards one device, and the sum goes back down the same tree, so that
all members end with the same bits. A pattern lists the edges of the way up, round by round. Three are timed on the
given links, and the quickest is taken:

- one tree, for few rounds;
- a ring, which is one chain for each part, for few bytes on each link;
- rings within sites and then between them, so that each byte crosses a slow link once in each direction.

Two members need no way down. They exchange their buffers and both add, which gives the same bits in either order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable, Literal, NamedTuple, Optional, Tuple

import numpy as np

from planner.compat import zip_strict
from planner.errors import ConfigError
from planner.schedule.topology import TIER, Floats, Ints, find_sites, tour

BUCKET_BYTES = 8 * 2**20
"""Large enough to fill a link between two latencies, small enough to start early in the last backward."""

LinkLookup = Callable[[str, str], Optional[Tuple[float, float]]]
"""From source and target to latency and bytes for each second, or None where they cannot connect."""


class Step(NamedTuple):
    """A device's move with one part. `send` does not block; the others wait for the peer's next message of the part.

    `add` and `copy` write the part. `join` leaves it alone, as it may still be on its way, and the sum takes its place.
    """

    kind: Literal["send", "add", "copy", "join"]
    peer: str
    part: int


@dataclass(frozen=True)
class Reduction:
    """Each device's steps in a sum. No part is written while a send of it may be on its way, so sends need no copy."""

    parts: int
    steps: dict[str, tuple[Step, ...]]
    shape: str = "tree"
    seconds: float = 0.0


class _Pattern(NamedTuple):
    shape: str
    parts: int
    rounds: list[Ints]
    """Each has three rows: sources, targets and parts."""


def plan_reduction(devices: Sequence[str], nbytes: int, link: LinkLookup) -> Reduction:
    """Choose the quickest way to sum a buffer. The same arguments give the same steps on every machine."""
    latency_s, byte_s = np.zeros((2, len(devices), len(devices)))
    for row, source in enumerate(devices):
        for column, target in enumerate(devices):
            if row != column:
                figures = link(source, target)
                latency_s[row, column], byte_s[row, column] = (figures[0], 1 / figures[1]) if figures else (np.inf, 0)
    seconds, pattern = _choose(latency_s, byte_s, nbytes)
    if math.isinf(seconds):
        raise ConfigError(
            f"{', '.join(devices)} must sum their gradients, but the links among them do not join them all. "
            "Let them connect, or solve again so that the plan avoids those links."
        )
    if pattern.shape == "exchange":
        pairs = zip_strict(devices, reversed(devices))
        both: dict[str, tuple[Step, ...]] = {
            name: (Step("send", peer, 0), Step("join", peer, 0)) for name, peer in pairs
        }
        return Reduction(1, both, pattern.shape, seconds)
    steps: list[list[Step]] = [[] for _ in devices]
    up = [edges.T.tolist() for edges in pattern.rounds]
    down = [[[target, source, part] for source, target, part in edges] for edges in reversed(up)]
    for index, edges in enumerate(up + down):
        for sender, receiver, part in edges:
            steps[sender].append(Step("send", devices[receiver], part))
        for sender, receiver, part in edges:
            steps[receiver].append(Step("add" if index < len(up) else "copy", devices[sender], part))
    return Reduction(pattern.parts, dict(zip_strict(devices, map(tuple, steps))), pattern.shape, seconds)


def reduction_seconds(latency_s: Floats, byte_s: Floats, nbytes: float) -> float:
    """The time of what `plan_reduction` chooses on these links; infinite where they do not join the members."""
    return _choose(latency_s, byte_s, nbytes)[0]


def _choose(latency_s: Floats, byte_s: Floats, nbytes: float) -> tuple[float, _Pattern]:
    count = len(latency_s)
    if count < 2:
        return 0.0, _Pattern("tree", 1, [])
    # Every edge is used in both directions.
    latency_s, byte_s = (latency_s + latency_s.T) / 2, (byte_s + byte_s.T) / 2
    cost = latency_s + max(nbytes, 1) * byte_s
    site, worst = find_sites(cost)
    if math.isinf(worst):
        return math.inf, _Pattern("tree", 1, [])
    if count == 2:
        # A ring carries as many bytes each way, and waits for the link twice.
        return float(latency_s[0, 1] + nbytes * byte_s[0, 1]), _Pattern("exchange", 1, [])
    everyone = np.arange(count)
    patterns = [_tree(cost, site, worst), _rings("ring", [tour(cost, everyone)])]
    if 0 < site.max() < count - 1:
        rings = [tour(cost, everyone[site == index]) for index in range(site.max() + 1)]
        order = tour(cost, np.array([ring[0] for ring in rings]))
        patterns.append(_rings("rings by site", [rings[index] for index in site[order]]))
    timed = [(_seconds(pattern, latency_s, byte_s, site, nbytes), pattern) for pattern in patterns]
    return min(timed, key=lambda pair: pair[0])


def _tree(cost: Floats, site: Ints, worst: float) -> _Pattern:
    """Grow a broadcast in which every device that has the sum passes it on, and each site is entered once."""
    count = len(cost)
    near = (site[:, None] == site) & (cost <= worst / TIER)
    far = cost <= worst * TIER
    root = int(np.minimum(cost, worst * TIER).sum(axis=1).argmin())
    waiting, unentered = np.arange(count) != root, site != site[root]
    informed, rounds = [root], []
    while waiting.any():
        edges = []
        for parent in informed:
            # Slow transfers start first.
            choices = np.flatnonzero(far[parent] & unentered)
            if not len(choices):
                choices = np.flatnonzero(near[parent] & waiting)
            if len(choices):
                child = int(choices[cost[parent, choices].argmin()])
                waiting[child] = False
                unentered &= site != site[child]
                edges.append((child, parent, 0))
        informed += [child for child, _, _ in edges]
        rounds.append(np.array(edges).T)
    return _Pattern("tree", 1, rounds[::-1])


def _rings(shape: str, rings: list[Ints]) -> _Pattern:
    """Sum each part round every ring, then round the devices at which those sums end."""
    longest = max(map(len, rings))
    parts = math.ceil(longest / len(rings)) * len(rings)
    part = np.arange(parts)
    rounds = []
    for step in range(1, longest):
        edges = [
            np.stack([ring[(part + step) % len(ring)], ring[(part + step + 1) % len(ring)], part])
            for ring in rings
            if step < len(ring)
        ]
        rounds.append(np.concatenate(edges, axis=1))
    ends = np.stack([ring[part % len(ring)] for ring in rings])
    for step in range(1, len(rings)):
        sources, targets = (part + step) % len(rings), (part + step + 1) % len(rings)
        rounds.append(np.stack([ends[sources, part], ends[targets, part], part]))
    return _Pattern(shape, parts, rounds)


def _seconds(pattern: _Pattern, latency_s: Floats, byte_s: Floats, site: Ints, nbytes: float) -> float:
    count, total = len(site), 0.0
    for source, target, _ in pattern.rounds:
        wire_s = byte_s[source, target] * (nbytes / pattern.parts)
        # Transfers that leave a site share its uplink; the others share only their device's.
        crosses = site[source] != site[target]
        leaving = np.where(crosses, count + site[source], source)
        entering = np.where(crosses, count + site[target], target)
        busy_s = np.maximum(np.bincount(leaving, wire_s)[leaving], np.bincount(entering, wire_s)[entering])
        total += float((latency_s[source, target] + busy_s).max())
    return 2 * total
