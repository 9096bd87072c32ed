"""A profile and a cluster, changed to ask what would happen if."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from planner.cost.correction import as_new_kinds
from planner.cost.devices import ResolvedDevice, resolve_devices
from planner.cost.links import Network
from planner.spec.cluster import Cluster, DeviceSpec, LinkSpec, LinkSpeed
from planner.spec.plan import Plan
from planner.spec.profile import Profile


@dataclass(frozen=True)
class Scenario:
    """A profile and a cluster, from which changed copies are made."""

    profile: Profile
    cluster: Cluster

    @classmethod
    def of(cls, profile: Profile, cluster: Cluster, exclude: Collection[str] = ()) -> Scenario:
        """Make a scenario that names each device's kind, which could not be inferred once there are more kinds."""
        cluster = cluster.without(*exclude)
        machines = resolve_devices(profile, cluster)
        devices = tuple(
            device.model_copy(update={"kind": machines[device.name].hardware}) for device in cluster.devices
        )
        return cls(profile, cluster.model_copy(update={"devices": devices}))

    @cached_property
    def network(self) -> Network:
        return Network(self.profile, self.cluster)

    @cached_property
    def machines(self) -> dict[str, ResolvedDevice]:
        return resolve_devices(self.profile, self.cluster)

    def holding(self, plan: Plan) -> Plan:
        """The plan's stages in this scenario, for the simulator. Its predictions are stale."""
        return plan.model_copy(update={"profile": self.profile, "cluster": self.cluster})

    def speed_s(self, name: str) -> float:
        """What the whole model takes for one sample on a device, at its best micro-batch size."""
        timings = (timing for timing in self.profile.timings if timing.kind == self.machines[name].hardware)
        return min((sum(timing.forward_s) + sum(timing.backward_s)) / timing.microbatch_size for timing in timings)

    def with_slowdowns(self, factors: dict[str, float]) -> Scenario:
        """Make each named device take its factor times as long."""
        kinds: dict[str, tuple[str, float]] = {}
        devices = []
        for device in self.cluster.devices:
            if device.name in factors:
                kind = f"kind {len(self.profile.timings) + len(kinds)}"
                kinds[kind], device = (
                    (device.kind or "", factors[device.name]),
                    device.model_copy(update={"kind": kind}),
                )
            devices.append(device)
        profile = self.profile.retimed(lambda timings: [*timings, *as_new_kinds(timings, kinds)])
        return Scenario(profile, self.cluster.model_copy(update={"devices": tuple(devices)}))

    def with_link_slowdowns(self, factors: dict[frozenset[str], float]) -> Scenario:
        """Divide the bandwidth of each pair by its factor."""
        links = {frozenset(link.between): link for link in self.cluster.links}
        for pair, factor in factors.items():
            one, other = sorted(pair)
            figures = self.network.lookup(one, other)
            if figures and math.isfinite(figures[1]):
                links[pair] = LinkSpec(
                    between=(one, other), bandwidth_bytes_per_s=figures[1] / factor, latency_s=figures[0]
                )
        return self._with({}, {"links": tuple(links.values())})

    def with_each_link(
        self, field: Literal["bandwidth_bytes_per_s", "latency_s"], change: Callable[[float], float]
    ) -> Scenario:
        """Change one figure of every link, wherever the figure comes from."""

        def changed(link: Any) -> Any:
            value = link and getattr(link, field)
            return link if value is None else link.model_copy(update={field: change(value)})

        # The driver's links follow too, except to a worker on its own machine.
        local = {None, *(device.name for device in self.cluster.devices if device.local)}
        measured = tuple(
            link if None in (link.source, link.target) and {link.source, link.target} <= local else changed(link)
            for link in self.profile.links
        )
        given = {"links": tuple(map(changed, self.cluster.links)), "default_link": changed(self.cluster.default_link)}
        return self._with({"links": measured}, given)

    def with_link_speed(self, speed: LinkSpeed) -> Scenario:
        """Set every link to one bandwidth. Latencies stay, unless the speed has one."""
        bandwidth, latency_s = speed.bandwidth_bytes_per_s, speed.latency_s
        given = self.cluster.default_link
        default = speed.model_copy(update={"latency_s": given.latency_s}) if given and latency_s is None else speed
        scenario = self._with({}, {"default_link": default})
        scenario = scenario.with_each_link("bandwidth_bytes_per_s", lambda present: bandwidth or present)
        return scenario.with_each_link("latency_s", lambda present: present if latency_s is None else latency_s)

    def with_memory(self, factor: int) -> Scenario:
        """Multiply each device's cap and free memory by the factor."""
        measured = tuple(
            device.model_copy(
                update={"free_memory_bytes": device.free_memory_bytes and device.free_memory_bytes * factor}
            )
            for device in self.profile.devices
        )
        devices = tuple(
            device.model_copy(update={"memory_bytes": device.memory_bytes and device.memory_bytes * factor})
            for device in self.cluster.devices
        )
        return self._with({"devices": measured}, {"devices": devices})

    def with_batch_size(self, batch_size: int) -> Scenario:
        """Change the size of the batch."""
        return self._with({"batch_size": batch_size}, {})

    def without_reads(self) -> Scenario:
        """Let the loop make each call without waiting for the loss of the one before."""
        return self._with({"reads_loss": False}, {})

    def without(self, *names: str) -> Scenario:
        """Remove these devices and their links."""
        return Scenario(self.profile, self.cluster.without(*names))

    def with_copy(self, name: str) -> Scenario:
        """Add a machine like the named device, with the same links. The two are linked as it is to its nearest."""
        original, machine, network = self.cluster.device(name), self.machines[name], self.network
        taken = {*self.machines, *(device.name for device in self.profile.devices)}
        new = next(new for index in range(1, len(taken) + 2) if (new := f"{name[:90]}+{index}") not in taken)
        others = [other for other in self.machines if other != name and network.lookup(name, other)]
        # Links within a host say nothing about a link to a new machine, so they count only if there is no other.
        remote = [other for other in others if self.machines[other].host != machine.host]
        nearest = min(
            remote or others, key=lambda other: network.byte_s[network.index[name], network.index[other]], default=None
        )

        def copied(ends: tuple[str | None, str | None]) -> list[tuple[Any, ...]]:
            if name not in ends:
                return []
            twin = [tuple(new if end == nearest else end for end in ends)] if nearest and nearest in ends else []
            return [tuple(new if end == name else end for end in ends), *twin]

        measured = tuple(
            link.model_copy(update={"source": source, "target": target})
            for link in self.profile.links
            for source, target in copied((link.source, link.target))
        )
        given = tuple(
            link.model_copy(update={"between": ends}) for link in self.cluster.links for ends in copied(link.between)
        )
        memory = int(machine.memory_bytes) if math.isfinite(machine.memory_bytes) else None
        device = DeviceSpec(name=new).model_copy(update={"kind": original.kind, "memory_bytes": memory})
        return self._with(
            {"links": self.profile.links + measured},
            {"devices": (*self.cluster.devices, device), "links": self.cluster.links + given},
        )

    def _with(self, profile: dict[str, Any], cluster: dict[str, Any]) -> Scenario:
        return Scenario(self.profile.model_copy(update=profile), self.cluster.model_copy(update=cluster))
