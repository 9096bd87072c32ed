"""Measures layers on a worker.

Layers are first set up, and then timed together. Those of one micro-batch size run as a stage runs them: all
forwards, then all backwards, so that none finds its weights in the processor's nearest cache. The sizes take turns, so
that a device whose speed wanders favours none of them.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Dict

import torch

from planner.compat import zip_strict
from planner.program import optimizers
from planner.program.integrations import bitsandbytes
from planner.program.settings import apply_settings
from planner.program.weight_gradients import WeightGradients
from planner.protocol.errors import LACKS_MEMORY, STEP_FAILS, Aborted
from planner.protocol.job_messages import AddLayer
from planner.worker.context import JobContext
from planner.worker.devices import Device
from planner.worker.measuring.footprint import layer_bytes, storages
from planner.worker.measuring.stopwatch import Stopwatch, sustained, typical
from planner.worker.measuring.trial import Trial, idle_layer, import_libraries, in_words

Figures = Dict[str, Any]

_MOST_TURNS = 30


@dataclass
class _Timed:
    trial: Trial
    figures: Figures
    laps: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class LayerTimer:
    """Collects layers, and then times them together."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self._entries: dict[int, dict[str, _Timed]] = defaultdict(dict)
        """The layers to time, by micro-batch size and key."""
        self._weights: dict[Any, torch.Tensor] = {}
        self._steps: dict[str, Figures] = {}
        self._largest_bytes = 0

    def add(self, request: AddLayer) -> str | None:
        """Set a layer up and measure its memory. Returns the reason why this device cannot run it, if it cannot."""
        context, device = self._context, self._context.device
        if not device.may_try(request.estimated_bytes):
            return LACKS_MEMORY
        apply_settings(request.layer.settings)
        stepping, weights = False, dict(self._weights)

        def prepare() -> None:
            nonlocal stepping
            import_libraries(request.layer, device.torch, context.may_import)
            with device.trying(request.estimated_bytes, self._taken_bytes()):
                trial = Trial(request.layer, device.torch, context.may_import, weights)
                figures: Figures = layer_bytes(trial, device)
                if request.optimizer and any(weight.grad is not None for weight in trial.weights.values()):
                    device.wait()
                    stepping = True
                    figures.update(self._step_figures(trial, request.optimizer))
                    stepping = False
                    figures["temporary_bytes"] = max(figures["temporary_bytes"], figures.pop("step_bytes", 0))
                if request.estimated_bytes > device.room_bytes():  # Timing holds more, and nothing stops a CPU then.
                    self._turn([_Timed(trial, {})])
            device.wait()
            self._entries[request.microbatch_size][request.key], self._weights = _Timed(trial, figures), weights
            self._largest_bytes = max(self._largest_bytes, request.estimated_bytes)

        reason = _why_unfit(prepare, device)
        return f"{STEP_FAILS}: {reason}" if stepping else reason

    def _taken_bytes(self) -> int:
        trials = [entry.trial for group in self._entries.values() for entry in group.values()]
        held = [[trial.inputs, [(weight, weight.grad) for weight in trial.weights.values()]] for trial in trials]
        return sum(storages(held).values())

    def _step_figures(self, trial: Trial, description: optimizers.Description) -> Figures:
        """Layers with like weights, such as an embedding and its head, have like steps."""
        layouts = [(w.shape, w.dtype, w.grad.layout) for w in trial.weights.values() if w.grad is not None]
        if (key := repr([layouts, description])) not in self._steps:
            self._steps[key] = _optimizer(trial, description, self._context)
        return self._steps[key]

    def time(self, most_s: float) -> dict[str, Figures]:
        """Time and drop every layer that was added, and return their figures."""
        device, estimated_bytes, self._largest_bytes = self._context.device, self._largest_bytes, 0
        with device.trying(min(estimated_bytes, device.room_bytes())):
            found = self._time(most_s)
        if math.isinf(device.limit.nbytes):
            device.empty_cache()
        else:
            device.release_memory()
        return found

    def _time(self, most_s: float) -> dict[str, Figures]:
        groups, self._entries, self._weights = list(self._entries.values()), defaultdict(dict), {}
        found: dict[str, Figures] = {}
        idle = Trial(idle_layer(), self._context.device.torch, self._context.may_import)
        calls = [_Timed(idle, {}) for _ in groups]
        spent_s, turns, watch = [0.0] * len(groups), [0] * len(groups), Stopwatch(self._context.device)
        while waiting := [i for i, n in enumerate(turns) if not n or (n < _MOST_TURNS and sum(spent_s) < most_s)]:
            at, began_s = min(waiting, key=spent_s.__getitem__), time.perf_counter()
            if reason := _why_unfit(partial(self._turn, [*groups[at].values(), calls[at]]), self._context.device):
                failed, groups[at] = groups[at], {}
                if len(failed) == 1:
                    found.update({key: {"unfit": reason} for key in failed})
                else:  # Each is tried alone, to find the one to blame.
                    groups += [{key: _Timed(entry.trial, entry.figures)} for key, entry in failed.items()]
                    calls += [_Timed(idle, {}) for _ in failed]
                    spent_s += [0.0] * len(failed)
                    turns += [0] * len(failed)
                del failed
            spent_s[at] += time.perf_counter() - began_s
            turns[at] += 1
            self._context.tick()
        stretch = watch.stop()
        for group, call in zip_strict(groups, calls):
            found.update({key: {**entry.figures, **_seconds(entry, call, stretch)} for key, entry in group.items()})
        return found

    def _turn(self, entries: list[_Timed]) -> None:
        watch, running, least_flops = Stopwatch(self._context.device), [], self._context.device.least_apart_flops
        for entry in entries:
            weight_gradients = WeightGradients(entry.trial.loaded.separable, defers=True, least_flops=least_flops)
            running.append((entry, weight_gradients, entry.trial.forward(weight_gradients)[1]))
            watch.lap(entry.laps["forward"])
        owing = []
        while running:
            entry, weight_gradients, activation = running.pop()
            entry.trial.loaded.backward(activation, entry.trial.seeds(activation))
            del activation
            watch.lap(entry.laps["backward"])
            owing.append((entry, weight_gradients))
        for entry, weight_gradients in owing:
            if "deferred_bytes" not in entry.figures:
                entry.figures["deferred_bytes"] = sum(storages(weight_gradients.held()).values())
                watch.lap([])
            if weight_gradients.held():
                weight_gradients.settle()
                watch.lap(entry.laps["weight"])
            else:
                entry.laps["weight"].append(0.0)
        watch.stop()


def _seconds(entry: _Timed, call: _Timed, stretch: float) -> Figures:
    """A layer's times. A stage is called once for all its layers, so that time is given apart."""
    own, idle = ({phase: typical(laps) * stretch for phase, laps in each.laps.items()} for each in (entry, call))
    forward_s, backward_s = (max(own[phase] - idle[phase], own[phase] / 10) for phase in ("forward", "backward"))
    return {
        "forward_s": forward_s,
        "backward_s": backward_s + own["weight"],
        "weight_s": own["weight"],
        "call_s": (idle["forward"] + idle["backward"]) / 2,
    }


def _why_unfit(attempt: Callable[[], object], device: Device) -> str | None:
    """The words of whatever an attempt raises, unless that has left the device useless."""
    try:
        attempt()
        device.wait()
    except Aborted:
        raise
    except Exception as error:
        if device.failure():
            raise
        return LACKS_MEMORY if device.is_out_of_memory(error) else in_words(error)
    return None


def _suits(description: optimizers.Description, weights: dict[str, torch.Tensor]) -> bool:
    """Whether an optimizer is known to take these weights, so that an error of its step is its kernel's."""
    takes_any = optimizers.is_elementwise(description) or bitsandbytes.is_separable(optimizers.find_class(description))
    return takes_any and all(weight.grad is not None and not weight.grad.is_sparse for weight in weights.values())


def _optimizer(trial: Trial, description: optimizers.Description, context: JobContext) -> Figures:
    weights = {name: weight for name, weight in trial.weights.items() if weight.grad is not None}
    description = {**description, "groups": [{**description["groups"][0], "params": list(weights)}]}
    states: dict[str, dict[str, Any]] = {}
    idle = {name: weight.detach() for name, weight in weights.items()}
    try:
        optimizers.step(description, weights, states, context.may_import)
    except (RuntimeError, ValueError, KeyError) as error:  # It may suit only some parameters, or need state up front.
        if context.device.is_out_of_memory(error) or (isinstance(error, RuntimeError) and _suits(description, weights)):
            raise
        return {"optimizer_s": 0.0}
    context.device.take_peak_bytes()
    before_bytes = context.device.used_bytes()
    # A worker sets its optimizer up once for all its layers.
    step_s = sustained(lambda: optimizers.step(description, weights, states, context.may_import), context.device)
    setup_s = sustained(lambda: optimizers.step(description, idle, {}, context.may_import), context.device)
    return {
        "optimizer_s": max(step_s - setup_s, step_s / 10),
        "state_bytes": sum(storages(states).values()),
        "step_bytes": (context.device.take_peak_bytes() or before_bytes) - before_bytes,
    }
