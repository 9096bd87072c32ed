"""Divides the memory of a cluster among several models, so that each has a plan within its part.

Memory is counted by *place*: a worker, whose cap holds for all models together, or a pool of free memory. All models
but the last are squeezed into as little as they can do with, and the last must fit the rest. Several orders and ways to
squeeze are tried, but not every division.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, permutations, product
from typing import NamedTuple

from planner.cost.layout import Layout, Setting
from planner.cost.memory import layout_memory
from planner.cost.ranges import Ranges, Tables
from planner.errors import InfeasibleError
from planner.solve.infeasible import PRECISION, any_plan
from planner.solve.problem import Problem
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Profile

Amounts = Mapping[str, float]
"""Bytes by place. As room, a place that is left out has no limit."""

_MOST_ORDERS = 6


class Places(NamedTuple):
    """Where the memory of one device counts."""

    worker: str
    pool: str


@dataclass(frozen=True)
class Demand:
    """A model that is to be planned, as the solver would see it if it were alone."""

    profile: Profile
    cluster: Cluster
    options: Options
    places: Mapping[str, Places]
    """Where each device's memory counts, by its name."""

    def within(self, room: Amounts) -> Demand:
        """The same on devices that offer only this much. A pool's figure takes the place of the measured one."""
        measured = [
            device.model_copy(update={"free_memory_bytes": max(int(room[places.pool]), 1)})
            if (places := self.places.get(device.name)) and places.pool in room
            else device
            for device in self.profile.devices
        ]
        devices, known = [], {device.name for device in measured}
        for device in self.cluster.devices:
            own = self.places.get(device.name, ())[: 1 if device.name in known else 2]
            cap = min([device.memory_bytes or math.inf, *(room.get(place, math.inf) for place in own)])
            devices.append(device if math.isinf(cap) else device.model_copy(update={"memory_bytes": max(int(cap), 1)}))
        profile = self.profile.model_copy(update={"devices": tuple(measured)})
        return replace(self, profile=profile, cluster=self.cluster.model_copy(update={"devices": tuple(devices)}))

    def use(self, memory_bytes: Mapping[str, int]) -> dict[str, float]:
        """Add up what devices take, by place."""
        return total(dict.fromkeys(self.places[name], nbytes) for name, nbytes in memory_bytes.items())

    def any_use(self, room: Amounts, deadline: float) -> Amounts | None:
        """What some plan within the room takes, if one is found."""
        narrow = self.within(room)
        try:
            problem = Problem.of(narrow.profile, narrow.cluster, narrow.options)
        except InfeasibleError:
            return None
        layout = any_plan(problem, deadline)
        return self.use(layout_memory(problem.setting, layout)) if layout else None

    def least_bytes(self) -> float:
        """What weights, gradients and optimizer state take under any plan."""
        whole = Ranges(Tables(self.profile, None), [0], [len(self.profile.layers)])
        return float(whole.weight_bytes[0] + whole.trainable_bytes[0] * (1 + self.profile.optimizer_state_ratio))


def memory_of(plan: Plan) -> dict[str, int]:
    """The peak bytes of each device of a plan, whatever its file predicts."""
    return layout_memory(Setting(plan.profile, plan.cluster, plan.devices), Layout.of(plan))


def total(uses: Iterable[Amounts]) -> dict[str, float]:
    """Add amounts up, place by place."""
    sums: dict[str, float] = {}
    for use in uses:
        for place, nbytes in use.items():
            sums[place] = sums.get(place, 0) + nbytes
    return sums


def less(room: Amounts, use: Amounts) -> dict[str, float]:
    """What is left of the room. It may be negative."""
    return {place: nbytes - use.get(place, 0) for place, nbytes in room.items()}


def fits(use: Amounts, room: Amounts) -> bool:
    """Whether the room has all that is used."""
    return all(nbytes <= room.get(place, math.inf) for place, nbytes in use.items())


def divide(demands: Sequence[Demand], room: Amounts, deadline: float) -> list[Amounts] | None:
    """A part of the room for each demand, in which it has a plan; or None if no such division is found.

    What none needs is shared out by their sizes.
    """
    everywhere = {places for demand in demands for places in demand.places.values()}
    offered = sum(max(min(room.get(place, math.inf) for place in places), 0) for places in everywhere)
    if sum(demand.least_bytes() for demand in demands) > offered:
        return None
    orders = list(islice(permutations(range(len(demands))), _MOST_ORDERS))
    for way, order in product(_ways([place for place in room if math.isfinite(room[place])]), orders):
        uses: dict[int, Amounts] = {}
        left = room
        for index in order:
            use = _squeezed(demands[index], left, way if index != order[-1] else [], deadline)
            if use is None:
                break
            uses[index], left = use, less(left, use)
        else:
            sizes = {index: sum(use.values()) for index, use in uses.items()}
            return [
                {at: uses[i].get(at, 0) + max(left[at], 0) * sizes[i] / sum(sizes.values()) for at in room}
                for i in range(len(demands))
            ]
        if time.monotonic() > deadline:
            break
    return None


def _ways(places: list[str]) -> Iterator[list[list[str]]]:
    """Each way is a list of the sets of places to squeeze in turn: evenly, or away from one after another."""
    one_by_one = [[place] for place in places]
    yield [places]
    yield [places, *one_by_one]
    yield one_by_one
    yield one_by_one[::-1]


def _squeezed(demand: Demand, room: Amounts, way: list[list[str]], deadline: float) -> Amounts | None:
    """What a plan takes after each set of places was shrunk, by bisection, to the least share that still has one."""
    use = demand.any_use(room, deadline)
    if use is None:
        return None
    for places in way:
        low, middle = 0.0, 0.0
        while (high := _fullest(use, room, places)) - low > PRECISION * high and time.monotonic() < deadline:
            tighter = demand.any_use(_scaled(room, places, middle), deadline)
            use, low = (use, middle) if tighter is None else (tighter, low)
            middle = (low + _fullest(use, room, places)) / 2
        room = _scaled(room, places, high)
    return use


def _fullest(use: Amounts, room: Amounts, places: list[str]) -> float:
    return max((use[place] / max(room[place], 1) for place in places if place in use), default=0.0)


def _scaled(room: Amounts, places: list[str], factor: float) -> Amounts:
    return {**room, **{place: math.ceil(room[place] * factor) for place in places}}
