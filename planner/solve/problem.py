"""The user's request, checked and turned into the sets that the search chooses from."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, pairwise

import numpy as np

from planner.cost.layout import Layout, Setting
from planner.cost.memory import footprint
from planner.cost.objective import ReplicaGroup
from planner.cost.ranges import Ranges, split_batch
from planner.cost.simulate import unfit_layer
from planner.errors import ConfigError, InfeasibleError
from planner.schedule.orders import deal
from planner.schedule.topology import Floats, Ints
from planner.solve.device_classes import DeviceClasses
from planner.spec.cluster import Cluster
from planner.spec.mistakes import suggest
from planner.spec.options import Options
from planner.spec.plan import PlannedStage, row_shares
from planner.spec.profile import MAX_MICROBATCHES, Profile

DEFAULT_STACK = 2
MOST_CUTS = 400
MOST_GROUPS = 255
MOST_ARCS = 1_500_000
"""Groups times ranges of layers, beyond which only the likely groups are tried."""


class Problem:
    """A profile, a cluster and options that were checked together, with the choices that they leave open."""

    def __init__(self, setting: Setting, options: Options, admitted: Sequence[int] | None = None) -> None:
        self.setting, self.options, self.admitted = setting, options, admitted
        self.profile, net = setting.profile, setting.network
        self.schedule = options.schedule or ("gpipe" if self.profile.mode == "outputs" else "1f1b")
        reached = np.isfinite(net.latency_s[net.driver])
        self.devices = [name for name in setting.machines if name not in options.exclude and reached[net.index[name]]]
        self.pins = self._pins()
        room = max(len(self.devices) + 1 - (options.stages or 1), 1)
        self.largest = min(options.max_replicas or len(self.devices), room)
        """The most replicas of a stage."""
        self.stack = self._stack()
        """The most stages on one device."""
        self._check_pins()
        self._check_counts()
        if (options.stages, self.largest) != (1, 1):
            members = [net.index[name] for name in self.devices]
            net.require(members, members)
        self.sizes, self._most_groups = self._sizes(), MOST_GROUPS
        self._speeds: dict[tuple[str, int], float] = {}

    @classmethod
    def of(cls, profile: Profile, cluster: Cluster, options: Options, admitted: Sequence[int] | None = None) -> Problem:
        """Build the problem. An unknown name raises `ConfigError`, and options that conflict `InfeasibleError`."""
        names = [device.name for device in cluster.devices]
        for option, named in (("exclude", options.exclude), ("pin", options.pin.values())):
            for name in named:
                if name not in names:
                    hint = "Devices go by their names, not by numbers. " * name.isdecimal()
                    raise ConfigError(f"{option} names the unknown device {name!r}. {hint}{suggest(name, names)}")
        if not profile.layers:
            raise ConfigError("The profile has no layers. Make it with a model: `planner profile model.py`.")
        if options.calls_per_step:
            profile = profile.model_copy(update={"calls_per_step": options.calls_per_step})
        kept = tuple(name for name in names if name not in options.exclude)
        return cls(Setting(profile, cluster, kept, options.compress), options, admitted)

    def _pins(self) -> dict[int, str]:
        names = [layer.name for layer in self.profile.layers]
        pins: dict[int, str] = {}
        for key, device in self.options.pin.items():
            if device not in self.devices:
                raise ConfigError(
                    f"{key!r} is pinned to {device}, which is excluded or out of reach. Pin it elsewhere."
                )
            if key.removeprefix("-").isdecimal():
                if not -len(names) <= int(key) < len(names):
                    raise ConfigError(
                        f"pin takes {key!r} for a layer's index, even as text, and those run from 0 to "
                        f"{len(names) - 1}. For a module that is named {key}, end it with a dot: '{key}.'."
                    )
                layers = [int(key) % len(names)]
            else:
                layers = [at for at, name in enumerate(names) if f"{name}.".startswith(f"{key.removesuffix('.')}.")]
            if not layers:
                raise ConfigError(f"pin names {key!r}, which is none of the {len(names)} layers. {suggest(key, names)}")
            for layer in layers:
                if pins.setdefault(layer, device) != device:
                    raise ConfigError(f"Layer {names[layer]} is pinned to {pins[layer]} and {device}. Remove one pin.")
        return pins

    @property
    def pinned_order(self) -> list[str]:
        """The devices that the pins send the pipeline through."""
        return [device for device, _ in groupby(self.pins[layer] for layer in sorted(self.pins))]

    def _stack(self) -> int:
        options = self.options
        if options.objective == "bottleneck" or self.profile.mode == "inference":
            return 1
        if options.stages_per_device:
            return options.stages_per_device
        if not options.stages:
            return DEFAULT_STACK
        # To ask for stages is to ask for as many devices, where the cluster and the pins allow that.
        return max(-(-options.stages // max(len(self.devices), 1)), *Counter(self.pinned_order).values(), 1)

    def _check_pins(self) -> None:
        order = self.pinned_order
        for at, device in enumerate(order):
            if order[:at].count(device) >= self.stack:
                ranges = "one unbroken range" if self.stack == 1 else f"at most {self.stack} ranges"
                raise InfeasibleError(
                    f"No plan fits. Layers pinned to {device} lie on both sides of one pinned to {order[at - 1]}, "
                    f"and here a device runs {ranges} of layers. Remove one of these pins."
                )

    @property
    def chains(self) -> bool:
        """Whether the options leave any plan with one stage on each device."""
        order = self.pinned_order
        return (self.options.stages or 1) <= len(self.devices) and len(set(order)) == len(order)

    @property
    def gated(self) -> bool:
        """Whether a step has calls that wait for the results of earlier ones, which the formula does not know."""
        return self.profile.waits_for_calls and self.profile.calls > 1 and self.options.objective == "step"

    @property
    def folds(self) -> bool:
        """Whether a device may run several stages."""
        return self.stack > 1 and len(self.devices) > 1

    @property
    def repeats(self) -> bool:
        """Whether a device may run two stages in a row, which only a count of stages can ask for."""
        return self.folds and self.options.stages is not None

    @property
    def patience(self) -> float:
        """The effort of the searches, as a multiple of the default's. A shorter time limit cuts them off instead."""
        return min(max(self.options.time_limit / Options().time_limit, 1), 40)

    def _check_counts(self) -> None:
        options, devices, layers = self.options, len(self.devices), len(self.profile.layers)
        if not devices:
            raise InfeasibleError("No plan fits. Every device is excluded or out of the driver's reach. Allow one.")
        if options.use_all_devices and (lost := set(self.setting.machines) - {*self.devices, *options.exclude}):
            raise InfeasibleError(f"No plan uses all devices: the driver cannot reach {min(lost)}. Exclude it.")
        places = devices * self.stack if self.folds else devices
        if options.stages and options.stages > min(places, layers):
            raise InfeasibleError(
                f"No plan fits. stages={options.stages} needs as many layers, and places on devices; the model has "
                f"{layers} and the cluster offers {places}. Ask for at most {min(places, layers)}."
            )
        stages = options.stages or layers
        if options.use_all_devices and stages * self.largest < devices:
            raise InfeasibleError(
                f"No plan uses all {devices} devices: {stages} stages with max_replicas={self.largest} take "
                f"{stages * self.largest}. Raise max_replicas to {-(-devices // stages)}, or drop use_all_devices."
            )

    def _sizes(self) -> list[int]:
        counts = {size: split_batch(self.profile, size)[0] for size in self._offered_sizes()}
        if counts and min(counts.values()) > MAX_MICROBATCHES:
            raise ConfigError(
                f"A step of {self.profile.rows_per_step:,} rows takes {min(counts.values()):,} micro-batches of "
                f"{max(counts)}, and the limit is {MAX_MICROBATCHES:,}. Lower `batch_size` or `calls_per_step`, or "
                "raise `microbatch_size`."
            )
        return [size for size, count in counts.items() if count <= MAX_MICROBATCHES]

    def _offered_sizes(self) -> list[int]:
        asked, batch = self.options.microbatch_size, self.profile.batch_size
        if not self.profile.batch_statistics:
            asked = self.options.kept_size or asked
        elif not asked:
            return [*self._shared_sizes(), batch]
        if asked:
            if self.admitted and asked not in self.admitted and min(asked, batch) not in self.admitted:
                sizes = ", ".join(map(str, sorted(self.admitted)))
                raise ConfigError(f"The model cannot run at microbatch_size={asked}. Use one of: {sizes}.")
            return [asked]
        kinds = {self.setting.machines[name].hardware for name in self.devices}
        timed = {split_batch(self.profile, t.microbatch_size)[1] for t in self.profile.timings if t.kind in kinds}
        return sorted(timed & set(self.admitted) or set(self.admitted)) if self.admitted else sorted(timed)

    def _shared_sizes(self) -> list[int]:
        """The sizes at which each of two or more replicas has one share of a call's rows."""
        profile = self.profile
        least = min((timing.microbatch_size for timing in profile.timings), default=1)
        counts = range(2, self.largest + 1) if profile.batch_statistics == "summed" else ()
        sizes = {-(-profile.batch_size // count) for count in counts}
        return sorted(size for size in sizes if least <= size < profile.batch_size)

    def row_shares(self, microbatch_size: int) -> int:
        """The replicas that every stage needs at this size, for BatchNorm to see the whole batch. 1 asks for none."""
        exact = self.profile.batch_statistics and not self.options.microbatch_size
        return -(-self.profile.batch_size // microbatch_size) if exact else 1

    def layer_s(self, kind: str, microbatch_size: int) -> Floats:
        """The time of each layer's forward and backward; infinite where the kind cannot run it."""
        work = self.setting.tables.work(kind, split_batch(self.profile, microbatch_size)[1])
        return np.where(work[4] > 0, np.inf, work[0] + work[1] * (self.profile.mode != "inference"))

    def speed(self, name: str, microbatch_size: int) -> float:
        """A device's micro-batches a second, over the whole model. Layers that it cannot run count as the mean."""
        key = (self.setting.machines[name].kind, microbatch_size)
        if key not in self._speeds:
            times = self.layer_s(*key)
            known = times[np.isfinite(times)]
            self._speeds[key] = 1 / max(float(known.mean()) * len(times), 1e-9) if len(known) else 1e-9
        return self._speeds[key]

    def least_work(self, microbatch_size: int) -> tuple[Floats, Floats, float]:
        """Each layer's least time and least time multiplied by speed, on any device; and the sum of all speeds."""
        speeds = {name: self.speed(name, microbatch_size) for name in self.devices}
        kinds = {self.setting.machines[name].kind: speed for name, speed in speeds.items()}
        times = np.array([self.layer_s(kind, microbatch_size) for kind in kinds])
        return times.min(axis=0), (times.T * list(kinds.values())).min(axis=1), sum(speeds.values())

    def fluid_s(self, microbatch_size: int) -> float:
        """The objective's value if work could be poured among the devices, with no links and no bubble."""
        _, work, speed = self.least_work(microbatch_size)
        if self.options.objective != "step":
            return float(work.sum() / speed)
        size = split_batch(self.profile, microbatch_size)[1]
        rows = self.profile.rows_per_step if size > self.profile.batch_size else self.profile.batch_size
        whole, rest = divmod(rows, size)
        kinds = {self.setting.machines[name].kind: self.speed(name, microbatch_size) for name in self.devices}
        short = (speed * self.layer_s(kind, rest) for kind, speed in kinds.items())
        rest_s = np.nan_to_num(np.min(list(short), axis=0), posinf=0).sum() if rest else 0
        return float((work.sum() * whole + rest_s) / speed * (self.profile.rows_per_step // rows))

    def narrowed(self, most_groups: int) -> Problem:
        """Copy the problem with fewer replica groups. What has been derived so far is shared."""
        other = copy.copy(self)
        other._most_groups = most_groups
        other.__dict__.pop("groups", None)
        return other

    def with_groups_of(self, layouts: Iterable[Layout]) -> Problem:
        """Copy the problem with single units, and with only those replica groups that these layouts have."""
        groups, class_of = self.groups[0], self.classes.class_of
        teams = [s.devices for layout in layouts for s in layout.stages if class_of.keys() >= set(s.devices)]
        counts = (np.bincount([class_of[name] for name in team], minlength=groups.shape[1]) for team in teams)
        wanted = {tuple(each // self.classes.widths) for each in counts}
        other = copy.copy(self)
        other.groups = groups[[group.sum() == 1 or tuple(group) in wanted for group in groups]], False
        return other

    def team(self, devices: tuple[str, ...], microbatch_size: int) -> ReplicaGroup | None:
        """Replicas that share the micro-batches by speed, each with at least one; None if there are too few."""
        count, _ = split_batch(self.profile, microbatch_size)
        if len(devices) > count:
            return None
        if len(devices) == self.row_shares(microbatch_size) > 1:
            return ReplicaGroup.of(devices, (1.0,) * len(devices), count)
        speeds = [self.speed(name, microbatch_size) for name in devices]
        total = sum(speeds)
        team = ReplicaGroup.of(devices, tuple(float(f"{speed / total:.4g}") for speed in speeds), count)
        if min(team.turns):
            return team
        turns = np.maximum(team.turns, 1)
        for _ in range(turns.sum() - count):
            turns[np.where(turns > 1, turns / np.array(speeds), 0).argmax()] -= 1
        return ReplicaGroup.of(devices, tuple(map(float, turns)), count)

    def stage(self, team: ReplicaGroup, start: int, end: int, recompute: bool) -> PlannedStage:
        """Make the stage in which a team runs the layers `[start, end)`."""
        shares = team.shares if len(set(team.shares)) > 1 else None
        compress = self.options.compress if end < len(self.profile.layers) else None
        return PlannedStage(
            devices=team.devices, layers=(start, end), recompute=recompute, shares=shares, compress=compress
        )

    def layout(self, teams: Sequence[tuple[str, ...]], cuts: Sequence[int], microbatch_size: int) -> Layout | None:
        """Put teams between cuts, with the usual settings. None if one has more replicas than micro-batches."""
        groups = [self.team(devices, microbatch_size) for devices in teams]
        stages = (self.stage(g, *span, self.recomputes[0]) for g, span in zip(groups, pairwise(cuts), strict=True) if g)
        return Layout(tuple(stages), microbatch_size, self.schedule) if all(groups) else None

    @property
    def recomputes(self) -> tuple[bool, ...]:
        """The settings of recomputation that a stage may have, the faster first."""
        if self.profile.mode == "inference":
            return (False,)
        return (False, True) if self.options.recompute is None else (self.options.recompute,)

    @cached_property
    def defers(self) -> bool:
        """Whether stages may defer, and the profile tells what that would gain."""
        known = any(any(timing.weight_s or ()) for timing in self.profile.timings)
        return known and self.options.defer and self.profile.mode != "inference"

    def allows(self, layout: Layout) -> bool:
        """Whether the layout keeps to the options. Size and schedule are taken to be among those allowed."""
        options, ends = self.options, [stage.layers[1] for stage in layout.stages]
        stacks, count = layout.stacks.values(), split_batch(self.profile, layout.microbatch_size)[0]
        return (
            options.stages in (None, len(layout.stages))
            and all(len(s.devices) <= self.largest and s.recompute in self.recomputes for s in layout.stages)
            and not (options.use_all_devices and len(layout.devices) < len(self.devices))
            and self.row_shares(layout.microbatch_size) in (1, row_shares(self.profile, layout.stages))
            and all(len(stack) <= self.stack for stack in stacks)
            and all(len(layout.stages[at].devices) == 1 for stack in stacks if len(stack) > 1 for at in stack)
            and (self.repeats or all(one.devices != other.devices for one, other in pairwise(layout.stages)))
            and all(len(set(deal(s.shares, count))) == len(s.devices) for s in layout.stages if s.shares)
            and all(layout.stages[bisect_right(ends, layer)].devices == (name,) for layer, name in self.pins.items())
        )

    def in_order(self, layout: Layout) -> Layout:
        """The same plan, in which like devices are taken in the cluster's order."""
        left, class_of = [chain(*units) for units in self.classes.units], self.classes.class_of
        names = {name: next(left[class_of[name]]) for name in layout.devices if name in class_of}
        stages = (s.model_copy(update={"devices": tuple(names.get(n, n) for n in s.devices)}) for s in layout.stages)
        return replace(layout, stages=tuple(stages))

    def obstacle(self, layout: Layout) -> str | None:
        """Say why the layout cannot run in any memory, if it cannot."""
        needed = self.row_shares(layout.microbatch_size)
        if needed > 1 and row_shares(self.profile, layout.stages) != needed:
            return "BatchNorm would not see the whole batch"
        return unfit_layer(self.setting, layout, summing=needed > 1)

    @cached_property
    def pools(self) -> dict[str, float]:
        """The pools that some plan could overfill, with their sizes."""
        members: dict[str, list[str]] = {}
        for name in self.devices:
            if (pool := self.setting.machines[name].pool) is not None:
                members.setdefault(pool, []).append(name)
        whole = Ranges(self.setting.tables, [0], [len(self.profile.layers)])
        tight = {}
        for pool, names in members.items():
            machines = [self.setting.machines[name] for name in names]
            most = 0.0
            for microbatch_size in self.sizes:
                count, size = split_batch(self.profile, microbatch_size)
                held = min(count, len(self.devices) * self.stack) if self.windowed else self.window(count)
                crossing = self.stack * (2 + 2 * count) * size * self.setting.tables.crossing_bytes.max()
                needs = [footprint(whole, m.kind, size, count, recompute=0, replicated=True) for m in machines]
                # A layer's activations for one micro-batch are on one device only.
                activations = min(held * len(names), count) * max(need.each_bytes[0] for need in needs)
                most = max(most, activations + sum(need.fixed_bytes[0] + crossing for need in needs))
            if len(names) > 1 and min(most, sum(m.memory_bytes for m in machines)) > machines[0].pool_bytes:
                tight[pool] = machines[0].pool_bytes
        return tight

    @property
    def windowed(self) -> bool:
        """Whether a stage's memory depends on its depth in the pipeline."""
        return self.schedule == "1f1b" and self.profile.mode == "loss"

    def window(self, count: int) -> int:
        """How many of a step's micro-batches every stage has in flight, where that does not depend on its depth."""
        return count // self.profile.calls if self.profile.mode == "outputs" else count

    @cached_property
    def classes(self) -> DeviceClasses:
        """The devices, sorted into classes whose members can be swapped."""
        speeds = {name: self.speed(name, self.sizes[0]) for name in self.devices}
        apart, keep_all = set(self.pins.values()), self.options.use_all_devices
        largest = min(self.largest, split_batch(self.profile, self.sizes[0])[0])
        if not all(layer.replicable for layer in self.profile.layers):
            largest = 1
        stages = self.options.stages or 1
        return DeviceClasses(self.setting, speeds, apart, self.pools, largest=largest, stages=stages, keep_all=keep_all)

    @cached_property
    def cuts(self) -> Ints:
        """The places where a stage may begin or end. Of a very long model: the cheapest in each short stretch."""
        layers, most = len(self.profile.layers), max(MOST_CUTS, 3 * (self.options.stages or 0))
        if layers <= most:
            return np.arange(layers + 1)
        times = self.layer_s(self.setting.machines[self.devices[0]].kind, self.sizes[0])
        amounts = (np.where(np.isfinite(times), times, 0), self.setting.tables.layers[0], np.ones(layers))
        place = sum(np.cumsum(amount) / (amount.sum() or 1) for amount in amounts) / len(amounts)
        stretch = (np.asarray(place) * most).astype(int)
        order = np.lexsort((self.setting.tables.crossing_bytes[1:], stretch))
        cheapest = order[np.unique(stretch[order], return_index=True)[1]] + 1
        pinned = [cut for cut in range(layers) if self.pins.get(cut) != self.pins.get(cut - 1)]
        return np.unique([0, *cheapest, *pinned, layers])

    @cached_property
    def ranges(self) -> Ranges:
        """Every range of layers between two of the cuts."""
        start, end = np.triu_indices(len(self.cuts), 1)
        return Ranges(self.setting.tables, self.cuts[start], self.cuts[end])

    @cached_property
    def groups(self) -> tuple[Ints, bool]:
        """The replica groups to choose from, as `[group, class]` counts, and whether that is every group allowed."""
        largest = min(self.largest, split_batch(self.profile, self.sizes[0])[0])
        most = min(self._most_groups, max(MOST_ARCS // len(self.ranges.start), 31))
        return self.classes.groups(max(largest, self.classes.widths.max()), most)

    def covers(self) -> str:
        """Say in words for which choices the bound holds."""
        sizes = f"at micro-batch size{'s' * (len(self.sizes) > 1)} {', '.join(map(str, self.sizes))}"
        if self.options.objective == "step":
            return f"every plan that the options allow, {sizes}"
        limits = list(self.classes.limits)
        if not self.groups[1]:
            limits.append(f"replica groups from a set of {len(self.groups[0])}")
        if len(self.cuts) <= len(self.profile.layers):
            limits.append(f"cuts at {len(self.cuts) - 2} of {len(self.profile.layers) - 1} places")
        text = f"every chain that the options allow, in which replicas share by speed, {sizes}"
        return text + (f"; restricted to: {'; '.join(limits)}" if limits else "")
