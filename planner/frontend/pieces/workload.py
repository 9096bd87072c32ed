"""All pieces of a model in a row, as the `Workload` that one plan is made for."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from planner.capture.call import weights_of
from planner.cost.scaling import enlarged, with_gradients
from planner.driver.command_queue import CommandQueue
from planner.frontend.job import JobState
from planner.frontend.optimizers.adoption import planned_for
from planner.frontend.pieces.graph import SMALL_PIECE, PieceGraph, anchors_of, path_of, weight_bytes
from planner.frontend.pieces.likeness import layout_of
from planner.frontend.solving import target_of
from planner.profiling.profiler import SPLITS, ProfileTarget, with_surroundings
from planner.profiling.segments import Segment, WeightUse, guessed_segment, in_a_row, measure_segments
from planner.program.optimizers import usual_state_ratio
from planner.program.torch_internals import unhandled
from planner.spec.options import Options
from planner.spec.profile import Profile

ROOM = "room"
"""The key, in a profile's provenance, of how many times as large as the calls so far its activations are."""
_ROOM_TO_GROW = 1.5
_FIRST_MICROBATCHES = 8
"""How many the first call runs in. Its backward must keep to them, under a plan that is not known yet."""
_BRIEF_S = 3.0


@dataclass(frozen=True)
class Demand:
    """The most that the calls of one piece have asked for."""

    guarded: PieceGraph
    remote: frozenset[str] = frozenset()
    """The inputs that come from another piece."""
    row_growth: float = 1.0
    """How many times as large as the capture's own its largest row was."""
    growth: float = 1.0
    """The same for all its calls that waited for their backward at one time."""

    @property
    def rows(self) -> int:
        return self.guarded.whole.interface.rows(self.guarded.captured.symbols)

    @property
    def nbytes(self) -> float:
        return self.growth * self.guarded.held_bytes(self.guarded.captured.symbols)


def insert_in_order(model: nn.Module, order: list[nn.Module], module: nn.Module) -> None:
    """Put a module after the nearest of those in the list that the model lists before it."""
    places, at = {each: index for index, each in enumerate(order)}, 0
    for each in model.modules():
        if each is module:
            break
        at = places.get(each, at - 1) + 1
    order.insert(at, module)


class PiecesWorkload:
    """The pieces that were called so far, and what can be told of the other modules."""

    def __init__(
        self,
        job: JobState,
        demands: Mapping[nn.Module, Demand],
        on_the_driver: Collection[nn.Module],
        *,
        trains: bool | None,
        first_rows: int | None = None,
        short_of_memory: bool = False,
    ) -> None:
        """`demands` are in the order of the calls. The own weights of the modules `on_the_driver` stay there.

        With `trains` None, it is for training if that fits. With `first_rows`, the plan is provisional: it only has to
        hold the weights while the first call, of so many rows, shows what the pieces are.
        """
        self._job, self._trains, self._first_rows, self.short_of_memory = job, trains, first_rows, short_of_memory
        self.accumulates, self.provisional = job.weights.has_gradients, first_rows is not None
        self.order = list(demands)
        like = {layout_of(module): demand for module, demand in demands.items() if demand.guarded.differentiable}
        self.demands = {m: d if d.guarded.differentiable else like.get(layout_of(m), d) for m, d in demands.items()}
        """For each module, its own demand or that of a like one, such as a block that no call has kept so far."""
        like = {layout_of(module): demand for module, demand in demands.items()} | like
        for module in list(self._uncalled(job.model, on_the_driver, like.keys())):
            insert_in_order(job.model, self.order, module)
            self.demands |= {module: like[layout_of(module)]} if layout_of(module) in like else {}
        self.differentiable = any(demand.guarded.differentiable for demand in demands.values())
        self.keys = [key for demand in demands.values() for key in demand.guarded.keys]

    def _uncalled(
        self, module: nn.Module, on_the_driver: Collection[nn.Module], layouts: Collection[object]
    ) -> Iterator[nn.Module]:
        if module in self.demands or not (nbytes := weight_bytes(module)):
            return
        if not any(each in self.demands or each in on_the_driver for each in module.modules()):
            parts = [child for child in module.children() if weight_bytes(child)]
            large = nbytes > SMALL_PIECE * weight_bytes(self._job.model) or type(module).forward is nn.Module.forward
            if layout_of(module) in layouts or not (parts and large):
                yield module
                return
        for child in module.children():
            yield from self._uncalled(child, on_the_driver, layouts)

    def pressed(self, unwanted: frozenset[str] | None) -> PiecesWorkload:
        """The workload after a call that runs whole has outgrown its plan."""
        self.short_of_memory = True
        return self

    def adapted(self, options: Options, profile: Profile) -> Options:
        """Without what pieces do not do, and in a provisional plan without what is meant for the real layers."""
        changes: dict[str, Any] = {"defer": False, "compress": None, "chunk_loss": None, "split": None}
        if self.provisional:
            stages = options.stages if (options.stages or 0) <= len(profile.layers) else None
            changes |= {"stages": stages, "pin": {}, "use_all_devices": False, "max_replicas": 1}
            changes |= {
                "kept_size": profile.timings[0].microbatch_size,
                "time_limit": min(options.time_limit, _BRIEF_S),
            }
        return options.model_copy(update=changes)

    def _sizes(self, options: Options) -> tuple[int, list[int]]:
        """The rows of a call, and the micro-batch sizes to choose from."""
        weights = Counter[int]()
        for module, demand in self.demands.items():
            weights[demand.rows] += weight_bytes(module)
        rows = self._first_rows or weights.most_common(1)[0][0]
        if options.microbatch_size or self.provisional:
            return rows, [min(options.microbatch_size or math.ceil(rows / _FIRST_MICROBATCHES), rows)]
        return rows, sorted({1, *(math.ceil(rows / count) for count in SPLITS)})

    def _target(self, guarded: PieceGraph) -> ProfileTarget:
        job, snapshot = self._job, self._job.driver.last_snapshot
        tensors, known = weights_of(job.model), [optimizer for optimizer, _ in job.optimizers]
        stepping = (
            planned_for(known, job.options.step_on) if guarded.differentiable and self._trains is not False else None
        )

        def read(key: str) -> torch.Tensor:
            return snapshot.entry(key)["weight"] if snapshot and job.weights.key_of(tensors[key]) else tensors[key]

        return target_of(job.model, stepping, guarded, read, keep_outputs=True)

    @torch.enable_grad()
    def measure(self, queue: CommandQueue, options: Options, *, refresh: bool) -> list[Profile]:
        """Profile all pieces. The profiles after the first count on less: for when no plan fits that."""
        job, (rows, sizes) = self._job, self._sizes(options)
        graphs = list(dict.fromkeys(demand.guarded for demand in self.demands.values() if demand.guarded.chain.anchors))
        own_sizes = [
            {
                size: each.microbatch_size(symbols, size * max(each.whole.interface.rows(symbols) // rows, 1), asked)
                for size in sizes
            }
            for each, symbols, asked in ((g, g.captured.symbols, options.microbatch_size) for g in graphs)
        ]
        stepping = planned_for([optimizer for optimizer, _ in job.optimizers], job.options.step_on)
        ratio = None if self._trains is False else usual_state_ratio(stepping)
        with job.display.phase("Profiling") as bar:
            how: Any = {"refresh": refresh or job.options.refresh, "progress": job.options.progress or bar}
            kinds, found = measure_segments(list(map(self._target, graphs)), own_sizes, rows, queue, **how)
            measured, speeds = dict(zip(graphs, found, strict=True)), {kind.name: kind.speed for kind in kinds}

            def joined(*, guessing: bool) -> Profile:
                segments = self._segments(measured, speeds if guessing else None, rows, sizes)
                return in_a_row(self._target(graphs[0]), segments, rows, ratio)

            tight = with_surroundings(
                joined(guessing=True), queue, kinds, options, self.short_of_memory, how["progress"]
            )
        surroundings = {"devices": tight.devices, "links": tight.links}
        profiles = [tight] if self.provisional else [tight, joined(guessing=False).model_copy(update=surroundings)]
        return self._ladder(list(map(with_gradients, profiles)) if self.accumulates else profiles)

    def _ladder(self, profiles: list[Profile]) -> list[Profile]:
        roomy = enlarged(profiles[0], _ROOM_TO_GROW)
        roomy = roomy.model_copy(update={"provenance": roomy.provenance | {ROOM: str(_ROOM_TO_GROW)}})
        ladder = [*[roomy] * self.short_of_memory, *profiles]
        if self._trains is not False and (self.provisional or not any(self._job.optimizers)):
            ladder.append(profiles[-1].model_copy(update={"optimizer_state_ratio": 0}))
        if self._trains is None or self.provisional:
            ladder.append(profiles[-1].model_copy(update={"optimizer_state_ratio": 0, "mode": "inference"}))
        return [each for at, each in enumerate(ladder) if each not in ladder[:at]]

    def _segments(
        self, measured: Mapping[PieceGraph, Segment], speeds: Mapping[str, float] | None, rows: int, sizes: list[int]
    ) -> list[Segment]:
        """Without `speeds`, the modules that are like no piece are taken never to be called."""
        model, segments = self._job.model, list[Segment]()
        anchors, tensors = anchors_of(model), weights_of(model)
        keys = {id(tensor): key for key, tensor in tensors.items()}
        for module in self.order:
            path, own = path_of(model, module), weights_of(module)
            if (demand := self.demands.get(module)) is None:
                if speeds is not None:
                    with unhandled():
                        uses = {keys[id(t)]: WeightUse(t.nbytes, t.requires_grad) for t in own.values()}
                    anchor = anchors[f"{path}.{next(module.named_parameters())[0]}"]
                    segments.append(guessed_segment(path, anchor, uses, speeds, sizes, timed=self.provisional))
                continue
            guarded, symbols = demand.guarded, demand.guarded.captured.symbols
            cached = set(chain.from_iterable(guarded.changes.values())) & guarded.whole.results.keys()
            held = sum(guarded.trace.values[name].nbytes(symbols) for name in demand.remote | cached) * demand.growth
            if guarded not in measured:  # It has no parameters, and recomputes.
                segments[-1:] = [segment.holding(held) for segment in segments[-1:]]
                continue
            theirs = weights_of(guarded.module)
            names = {
                keys[id(theirs[name])]: keys[id(tensor)] for name, tensor in own.items() if id(theirs[name]) in keys
            }
            with unhandled():
                trainable = {key for key in names.values() if tensors[key].requires_grad}
            own_anchors = [guarded.chain.anchors[0], *(cut.anchor for cut in guarded.chain.cuts)]
            first_uses = {
                names[key]: anchors.get(f"{path}.{name}", "") for name in own if (key := keys.get(id(theirs[name])))
            }
            segment = measured[guarded].of_module(
                path_of(model, guarded.module),
                path,
                [_moved(each, names, first_uses) for each in own_anchors],
                names,
                trainable,
            )
            passed = sum(guarded.trace.values[name].nbytes(symbols) for name in guarded.whole.results.keys() - cached)
            sent = sum(
                v.nbytes for name, v in guarded.example.items() if torch.is_tensor(v) and name not in demand.remote
            )
            segment = segment.between(sent / rows, passed / rows).grown(demand.row_growth, demand.growth)
            segments.append(segment.holding(held))
        return segments


def _moved(anchor: str, names: Mapping[str, str], first_uses: Mapping[str, str]) -> str:
    """An anchor of a piece's capture, as one in the model of the module whose weights have these `names`."""
    key, _, count = anchor.rpartition("#")
    return f"{names[key]}#{int(count) + int(first_uses[names[key]].rpartition('#')[2]) - 1}"
