"""A plan without its predictions, which is what the cost model scores."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property

from planner.cost.devices import ResolvedDevice, resolve_devices
from planner.cost.links import Network
from planner.cost.ranges import Ranges, Tables, wire_bytes
from planner.spec.cluster import Cluster
from planner.spec.compression import Compression
from planner.spec.options import ScheduleName
from planner.spec.plan import Plan, PlannedStage
from planner.spec.profile import Profile


@dataclass(frozen=True)
class Layout:
    """The choices of a plan: its stages, micro-batch size and schedule."""

    stages: tuple[PlannedStage, ...]
    microbatch_size: int
    schedule: ScheduleName = "1f1b"

    @classmethod
    def of(cls, plan: Plan) -> Layout:
        """Take the choices out of a plan."""
        return cls(plan.stages, plan.microbatch_size, plan.schedule)

    def changed(self, index: int, **fields: object) -> Layout:
        """Copy the layout with other fields in one stage."""
        stage = self.stages[index].model_copy(update=fields)
        return replace(self, stages=(*self.stages[:index], stage, *self.stages[index + 1 :]))

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for stage in self.stages for name in stage.devices))

    @property
    def stacks(self) -> dict[str, list[int]]:
        """The stages of each device."""
        stacks: dict[str, list[int]] = {}
        for index, stage in enumerate(self.stages):
            for name in stage.devices:
                stacks.setdefault(name, []).append(index)
        return stacks

    @property
    def folded(self) -> bool:
        """Whether some device runs several stages. Otherwise the layout is a chain."""
        return len(self.devices) < sum(len(stage.devices) for stage in self.stages)


class Setting:
    """A model on the named devices of a cluster, with what is worth deriving only once."""

    def __init__(
        self,
        profile: Profile,
        cluster: Cluster,
        names: tuple[str, ...] | None = None,
        compress: Compression | None = None,
    ) -> None:
        """The formula takes every cut to be compressed in that way; the simulator asks each stage."""
        self.profile, self.cluster = profile, cluster
        self.machines: dict[str, ResolvedDevice] = resolve_devices(profile, cluster, names)
        self.tables = Tables(profile, compress)
        self._last: tuple[list[tuple[int, int]], Ranges] | None = None

    @cached_property
    def network(self) -> Network:
        return Network(self.profile, self.cluster)

    def with_loop(self, **changes: object) -> Setting:
        """Copy the setting with other calls: fields of the profile that leave its layers, and training, as they are."""
        other = copy.copy(self)
        other.profile = self.profile.model_copy(update=changes)
        return other

    def sent_bytes(self, layout: Layout) -> list[float]:
        """For each stage, what the link to the next carries for one sample."""
        return [wire_bytes(self.profile.layers[stage.layers[1] - 1], stage.compress) for stage in layout.stages[:-1]]

    def recomputing_s(self, stage: PlannedStage, kind: str, size: int) -> float:
        """What the forwards that run again add to a stage's backward."""
        if not stage.recompute or self.profile.mode == "inference":
            return 0.0
        table, layers = self.tables.work(kind, size), stage.recomputed
        return float(table[0, layers.start : layers.stop].sum() + table[6, 0])

    def ranges(self, layout: Layout) -> Ranges:
        """The stages' ranges. Layouts that are scored in a row mostly share their cuts."""
        cuts = [stage.layers for stage in layout.stages]
        if self._last is None or self._last[0] != cuts:
            self._last = cuts, Ranges(self.tables, *zip(*cuts, strict=True))
        return self._last[1]
