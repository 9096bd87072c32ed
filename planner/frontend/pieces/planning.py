"""Fits the calls of pieces into the plan's memory, and has the cluster planned for them when it is not."""

from __future__ import annotations

import math
import weakref
from collections import Counter, OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import nn

from planner.cost.layout import Layout, Setting
from planner.cost.memory import layout_excess, layout_memory, thrifty
from planner.cost.scaling import enlarged, with_gradients
from planner.errors import InfeasibleError
from planner.frontend.job import JobState
from planner.frontend.pieces.graph import PieceGraph, weight_bytes
from planner.frontend.pieces.workload import ROOM, Demand, PiecesWorkload, insert_in_order
from planner.frontend.planning import Planner
from planner.program.error_classes import also
from planner.program.torch_internals import in_backward
from planner.spec.plan import Plan

_NEGLIGIBLE = 0.1
"""A plan need not have been made for such a share of the weights."""
_WHILE_RUNNING = 3
"""How many times its activations a backward may take, with their gradients and its temporary memory."""
_REMEMBERED_CALLS = 4096


@dataclass(eq=False)
class MemoryClaim:
    """How one forward keeps its activations. It takes so much of the plan's memory until its backward."""

    guarded: PieceGraph
    nbytes: float
    keeps: bool = False
    thrifty: bool = False

    def release(self) -> None:
        """Note the backward."""
        self.nbytes = 0


class PiecePlanner:
    """Learns what a model's pieces need while they run.

    Only a call can show what the pieces are, so the first runs under a provisional plan that holds the weights alone.
    At its end the real plan is made, under which its backward repeats the forwards.
    """

    def __init__(self, job: JobState, planner: Planner, on_the_driver: Collection[nn.Module]) -> None:
        self._job, self._planner, self._on_the_driver = job, planner, on_the_driver
        self._demands: dict[nn.Module, Demand] = {}
        self._order: list[nn.Module] = []
        self._claims: weakref.WeakSet[MemoryClaim] = weakref.WeakSet()
        self._rows: int | None = None
        self._previous: nn.Module | None = None
        self._unplanned: set[nn.Module] = set()
        self._shortfall = 0.0
        """How many times the planned memory a piece has needed in this call, where the free memory had no room."""
        self._free: tuple[Plan, dict[str, float]] | None = None
        self._parts: OrderedDict[tuple[nn.Module, int], list[int]] = OrderedDict()

    @property
    def count(self) -> int:
        """The number of pieces."""
        return len(self._demands)

    @property
    def _workload(self) -> PiecesWorkload | None:
        return workload if isinstance(workload := self._planner.workload, PiecesWorkload) else None

    @property
    def provisional(self) -> bool:
        """Whether the plan only holds the weights."""
        return bool(self._workload and self._workload.provisional and not self._job.options.plan)

    def call_begins(self, rows: int | None) -> None:
        """Note a call of the script's, whose first tensor has so many rows."""
        self._rows, self._previous = rows, None

    # Plans

    def _plan(self, *, first_rows: int | None = None, short_of_memory: bool = False) -> None:
        job, demands = self._job, {module: self._demands[module] for module in self._order}
        guessed = job.model.training and any(demand.guarded.differentiable for demand in demands.values())
        trains = True if self._planner.trains else None if guessed else False
        how = {"trains": trains, "first_rows": first_rows, "short_of_memory": short_of_memory}
        try:
            self._planner.plan_for(PiecesWorkload(job, demands, self._on_the_driver, **how))  # type: ignore[arg-type]
        except InfeasibleError as error:
            also(error, "OutOfMemoryError")
            raise
        self._unplanned, self._shortfall = set(), 0.0

    def make_room(self, guarded: PieceGraph, new_keys: Collection[str]) -> None:
        """Have a plan with room for a new capture's weights, some of which the workers lack."""
        job, module, workload = self._job, guarded.module, self._workload
        self._note(Demand(guarded))
        if job.driver.plan is not None and not self._planner.outdated:
            known = workload.demands.get(module) if workload else None
            untrained = known and guarded.differentiable and not known.guarded.differentiable
            if untrained or (known is None if workload else new_keys):
                self._unplanned.add(module)
            if workload or job.options.plan or not (new_keys and self._is_notable()):
                return
        self._plan(first_rows=self._rows or guarded.whole.interface.rows(guarded.captured.symbols))

    def _is_notable(self) -> bool:
        return sum(map(weight_bytes, self._unplanned)) > _NEGLIGIBLE * weight_bytes(self._job.model)

    def call_ends(self) -> None:
        """Plan again, if the call has shown that the plan is not one for the pieces."""
        short = self._shortfall > 0 and not self._holds_thriftily()
        if short or self.provisional or (self._unplanned and not self._job.options.plan and self._is_notable()):
            self._plan(short_of_memory=short and self._workload is not None and not self._unplanned)
        self._shortfall = 0.0

    def backward_begins(self) -> None:
        """Have a plan for training."""
        if not self._planner.trains:
            self._job.checkpointer.note_training()
        self._planner.trains, plan = True, self._job.driver.plan
        if self.provisional or (plan is not None and plan.profile.mode == "inference"):
            self._plan()

    def _holds_thriftily(self) -> bool:
        """Whether the plan holds the call if every layer recomputes."""
        if (workload := self._workload) is None or math.isinf(self._shortfall):
            return False
        plan = self._job.driver.replanner.budget()
        profile, layout = enlarged(plan.profile, self._shortfall), thrifty(Layout.of(plan))
        profile = with_gradients(profile) if self._job.weights.has_gradients and not workload.accumulates else profile
        stages = [each.model_copy(update={"recomputed_layers": len(range(*each.layers))}) for each in layout.stages]
        return not layout_excess(Setting(profile, plan.cluster, plan.devices), replace(layout, stages=tuple(stages)))

    # Calls

    def _note(self, new: Demand) -> None:
        """Keep the larger of two demands of a module. One with gradients is larger than any without."""
        module, trains = new.guarded.module, new.guarded.differentiable
        if (old := self._demands.get(module)) is None:
            inside = set(module.modules())
            overlapping = [m for m in self._demands if m in inside or any(each is module for each in m.modules())]
            if not trains and any(self._demands[each].guarded.differentiable for each in overlapping):
                return
            for each in overlapping:
                del self._demands[each]
                self._order.remove(each)
            if self._previous in self._demands:
                self._order.insert(self._order.index(self._previous) + 1, module)
            else:
                insert_in_order(self._job.model, self._order, module)
        elif old.guarded is new.guarded:
            new = Demand(new.guarded, new.remote, max(old.row_growth, new.row_growth), max(old.growth, new.growth))
        elif (trains, new.nbytes) < (old.guarded.differentiable, old.nbytes):
            return
        self._demands[module] = new

    def forget(self, module: nn.Module) -> None:
        """Note that a module no longer runs as one piece."""
        if self._demands.pop(module, None):
            self._order.remove(module)

    def forget_all_but(self, modules: Collection[nn.Module]) -> None:
        """Note that the model has only these modules now."""
        for module in [each for each in self._order if each not in modules]:
            self.forget(module)

    def _planned(self, module: nn.Module) -> tuple[Demand | None, float]:
        """What the plan was made for, and the room to grow that it has beyond that."""
        workload, plan = self._workload, self._job.driver.plan
        if workload is None or plan is None or workload.provisional:
            return None, 0
        return workload.demands.get(module), float(plan.profile.provenance.get(ROOM, 1))

    def _planned_bytes(self, module: nn.Module) -> float:
        demand, room = self._planned(module)
        return demand.nbytes * room if demand and demand.guarded.differentiable else 0

    def _row_growth(self, guarded: PieceGraph, symbols: dict[str, int], than: PieceGraph) -> float:
        own, other = (
            g.held_bytes(s) / g.whole.interface.rows(s) for g, s in ((guarded, symbols), (than, than.captured.symbols))
        )
        return own / other

    def parts(self, guarded: PieceGraph, symbols: dict[str, int], seed: int) -> list[int]:
        """The rows of a call's micro-batches. One that checkpointing repeats, with its seed, must draw the same."""
        plan, interface = self._job.driver.plan, guarded.whole.interface
        assert plan is not None
        rows, known = interface.rows(symbols), (guarded.module, seed)
        if guarded.whole.random and in_backward() and sum(self._parts.get(known, ())) == rows:
            return self._parts[known]
        size, (demand, room) = (
            plan.microbatch_size * max(rows // (self._rows or rows), 1),
            self._planned(guarded.module),
        )
        growth = self._row_growth(guarded, symbols, demand.guarded) / demand.row_growth / room if demand else 1
        if growth > 1:  # Its backward must keep to these micro-batches, whatever plan is made for it.
            affordable = self.room_bytes() * rows / (_WHILE_RUNNING * guarded.held_bytes(symbols))
            size = int(max(min(size, affordable), size / growth, 1))
        parts = interface.split(symbols, guarded.microbatch_size(symbols, size, plan.consented_size))
        if guarded.whole.random:
            self._parts[known] = parts
            if len(self._parts) > _REMEMBERED_CALLS:
                self._parts.popitem(last=False)
        return parts

    def _free_bytes(self) -> dict[str, float]:
        plan = self._job.driver.replanner.budget()
        if self._free is None or self._free[0] is not plan:
            setting = Setting(plan.profile, plan.cluster, plan.devices)
            used, free = layout_memory(setting, Layout.of(plan)), {}
            for name, machine in setting.machines.items():
                pool = [each for each, other in setting.machines.items() if machine.pool and other.pool == machine.pool]
                in_pool = (machine.pool_bytes - sum(used[each] for each in pool)) / len(pool) if pool else math.inf
                free[name] = max(min(machine.memory_bytes - used[name], in_pool), 0)
            self._free = plan, free
        return self._free[1]

    def room_bytes(self) -> float:
        """The memory that the plan leaves free on its fullest device."""
        return min(self._free_bytes().values())

    def planned_bytes(self) -> float:
        """The size of the values between pieces that the plan counts on."""
        plan = self._job.driver.plan
        return sum(layer.anchored_bytes for layer in plan.profile.layers) if plan and self._workload else 0

    def claim(self, guarded: PieceGraph, symbols: dict[str, int], remote: frozenset[str]) -> MemoryClaim:
        """Fit a forward into the memory. One that the plan has no room for recomputes all its layers."""
        module, plan, own_bytes = guarded.module, self._job.driver.plan, guarded.held_bytes(symbols)
        assert plan is not None
        claim = MemoryClaim(guarded, own_bytes * guarded.differentiable)
        held = Counter[nn.Module]({module: own_bytes})
        devices = {module: guarded.devices(plan)}
        if guarded.differentiable and not in_backward():  # What checkpointing repeats lasts for one backward.
            for other in self._claims:
                held[other.guarded.module] += other.nbytes  # type: ignore[assignment]
                devices[other.guarded.module] = other.guarded.devices(plan)
            self._claims.add(claim)
        growth = held[module] / guarded.held_bytes(guarded.captured.symbols)
        self._note(Demand(guarded, remote, max(self._row_growth(guarded, symbols, guarded), 1), max(growth, 1)))
        self._previous = module
        claim.keeps = guarded.differentiable and plan.profile.mode != "inference" and not self.provisional
        if claim.keeps and not self._has_room(held, devices):
            planned_bytes = self._planned_bytes(module)
            self._shortfall = max(self._shortfall, 1, held[module] / planned_bytes if planned_bytes else math.inf)
        claim.thrifty = self._shortfall > 0 or not guarded.chain.anchors
        return claim

    def _has_room(self, held: Counter[nn.Module], devices: dict[nn.Module, set[str]]) -> bool:
        """Whether the free memory holds what goes beyond the plan."""
        workload, free = self._workload, dict(self._free_bytes())
        more_gradients = self._job.weights.has_gradients and not (workload and workload.accumulates)
        for module, nbytes in held.items():
            demand = self._demands.get(module)
            beyond = max(nbytes - self._planned_bytes(module), 0) if nbytes else 0
            beyond += demand.guarded.trainable_bytes if more_gradients and demand else 0
            for device in devices[module]:
                free[device] -= beyond
        return min(free.values()) >= 0
