"""Devices sorted into classes whose members can be swapped, and the replica groups to choose from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import islice

import numpy as np

from planner.cost.layout import Setting
from planner.schedule.topology import TIER, Floats, Ints, find_sites, spanning_order

MANY_CLASSES = 24
"""Beyond this, whole hosts are tried as units."""
MOST_CLASSES = 128

Unit = tuple[str, ...]
"""What a stage takes whole: one device, or on a large cluster one host."""


class DeviceClasses:
    """The cluster as classes of units with the same kinds, memory and links, so a plan needs only their count."""

    def __init__(
        self,
        setting: Setting,
        speed: dict[str, float],
        apart: Collection[str],
        pools: Collection[str],
        *,
        largest: int,
        stages: int,
        keep_all: bool,
    ) -> None:
        """Classify the devices of `speed`. Those in `apart` stay alone; `pools` may run short of memory."""
        self._setting, self._apart, self._pools = setting, apart, pools
        self.limits: list[str] = []
        """In words, the choices that were given up."""
        self.units = self._classify([(name,) for name in speed])
        hosts: dict[Hashable, list[str]] = {}
        for name in sorted(speed, key=lambda name: -speed[name]):
            hosts.setdefault((name,) if name in apart else setting.machines[name].host, []).append(name)
        if len(self.units) > MANY_CLASSES and 1 < max(map(len, hosts.values())) <= largest and stages <= len(hosts):
            self.units = self._classify([tuple(names) for names in hosts.values()])
            self.limits.append("the devices of a host all run one stage")
        self.units.sort(key=lambda units: (units[0][0] not in apart, -sum(speed[name] for name in units[0])))
        if len(self.units) > MOST_CLASSES and stages <= MOST_CLASSES and not keep_all:
            del self.units[MOST_CLASSES:]
            self.limits.append(f"only the fastest {sum(len(u) for units in self.units for u in units)} devices")
        self.class_of = {name: at for at, units in enumerate(self.units) for unit in units for name in unit}
        self.counts = np.array([len(units) for units in self.units])
        self.widths = np.array([len(units[0]) for units in self.units])
        """Devices in a unit."""
        self.speeds = np.array([sum(speed[name] for name in units[0]) for units in self.units])
        net = setting.network
        typical_bytes = np.median(setting.tables.crossing_bytes)
        cost = self.worst((net.latency_s + max(typical_bytes, 1) * net.byte_s)[np.ix_(*self.ends())])
        self._cost = np.maximum(cost, cost.T)
        site, worst = find_sites(self._cost)
        sites = site == np.arange(site.max() + 1)[:, None]
        close = (sites.sum(axis=1) > 1) | (sites & (np.diag(self._cost) < worst / TIER)).any(axis=1)
        self.sites = sites[close & (len(sites) > 1)]
        """`[site, class]`: sets that are linked much better within than to the rest."""

    def _classify(self, units: list[Unit]) -> list[list[Unit]]:
        net, machines = self._setting.network, self._setting.machines
        members = [[net.index[name] for name in unit] for unit in units]
        order, starts = np.concatenate(members), np.cumsum([0, *map(len, members[:-1])])
        matrices = net.latency_s, net.byte_s, net.cpu_byte_s, net.cpu_message_s, net.relayed
        figures = np.nan_to_num(np.stack(matrices), nan=-1, posinf=np.inf)
        links = figures[:, order][:, :, order]
        if len(order) > len(units):
            links = np.maximum.reduceat(np.maximum.reduceat(links, starts, axis=1), starts, axis=2)
        links = np.concatenate([links, links.transpose(0, 2, 1)]).transpose(1, 0, 2).copy()
        units_on = Counter(machines[unit[0]].host for unit in units)
        alike: dict[Hashable, list[list[int]]] = {}
        for index, (unit, inside) in enumerate(zip(units, members, strict=True)):
            host, ends, own = machines[unit[0]].host, [*inside, net.driver], [machines[name] for name in unit]
            key = (
                unit[0] if unit[0] in self._apart else None,
                host if units_on[host] > 1 else net.interface_byte_s[net.host[inside[0]]],
                tuple((m.kind, m.memory_bytes, m.pool in self._pools and m.pool) for m in own),
                tuple((net.cpu_figures[member], net.cpu_share[member], net.fills[member]) for member in inside),
                figures[:, ends][:, :, ends].tobytes(),
                hash(np.sort(links[index]).tobytes()),
            )
            for twins in alike.setdefault(key, []):
                swapped = links[twins[0]].copy()
                swapped[:, [index, twins[0]]] = swapped[:, [twins[0], index]]
                if np.array_equal(swapped, links[index]):
                    twins.append(index)
                    break
            else:
                alike[key].append([index])
        return [[units[index] for index in twins] for sets in alike.values() for twins in sets]

    def ends(self) -> tuple[list[int], list[int]]:
        """The network's indices of the devices in each class's first unit, and of those in its last."""
        index = self._setting.network.index
        first, last = ([index[name] for units in self.units for name in units[at]] for at in (0, -1))
        return first, last

    def worst(self, block: Floats) -> Floats:
        """Reduce a matrix over the devices of one unit of each class to its largest entry for each pair of classes."""
        starts = np.cumsum(self.widths) - self.widths
        return np.maximum.reduceat(np.maximum.reduceat(block, starts, axis=0), starts, axis=1)

    def devices(self, group: Ints, taken: Ints | None = None) -> tuple[str, ...]:
        """Pick the devices for a group, past the units of each class that are `taken`."""
        return tuple(
            name
            for index in np.flatnonzero(group)
            for unit in self.units[index][0 if taken is None else taken[index] :][: group[index]]
            for name in unit
        )

    def groups(self, largest: int, most: int) -> tuple[Ints, bool]:
        """List groups of at most `largest` devices as `[group, class]` counts, and say whether that is all of them."""
        found = list(islice(self._every_group((), largest), 1, max(most, len(self.counts)) + 2))
        complete = len(found) <= max(most, len(self.counts))
        if not complete:
            found = list({tuple(group): None for group in self._likely_groups() if group @ self.widths <= largest})
            found = found[: max(2 * most, 2 * len(self.counts))]
        groups = np.array(found)
        return groups[np.argsort(groups @ self.widths, kind="stable")], complete

    def _every_group(self, chosen: tuple[int, ...], room: int) -> Iterator[tuple[int, ...]]:
        """The groups that add to the units of the classes `chosen`, which ascend."""
        yield tuple(np.bincount(np.array(chosen, dtype=int), minlength=len(self.counts)))
        for index in range(chosen[-1] if chosen else 0, len(self.counts)):
            if self.widths[index] <= room and chosen.count(index) < self.counts[index]:
                yield from self._every_group((*chosen, index), room - self.widths[index])

    def _likely_groups(self) -> Iterator[Ints]:
        """The most promising first: whole sets, like units, then classes that are close in links or in speed."""
        single = np.eye(len(self.counts), dtype=np.int64)
        yield from single
        yield self.counts
        yield from self.sites * self.counts
        yield from single * self.counts
        for size in _ladder(self.counts.max()):
            yield from single[self.counts >= size] * size
        orders: list[Sequence[int]] = [list(spanning_order(self._cost)[0]), range(len(self.counts))]
        for order in orders:
            for length in range(2, len(order)):
                yield single[list(order[:length])].sum(axis=0) * self.counts
        for length in _ladder(len(self.counts)):
            for order in orders:
                for start in range(0, len(order) - length + 1, max(length // 4, 1)):
                    yield single[list(order[start : start + length])].sum(axis=0) * self.counts


def _ladder(top: int) -> list[int]:
    """2, 3, 4, 6, 8, 12 and so on."""
    return sorted(size for power in range(12) for size in (2 << power, 3 << power) if size <= top)
