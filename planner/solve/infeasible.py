"""When no plan fits: the limit, by how much it is missed, and the smallest changes that would fit."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from planner.cost.layout import Layout
from planner.cost.memory import excess, footprint, layout_memory
from planner.cost.ranges import Ranges, split_batch
from planner.errors import InfeasibleError
from planner.solve.chains import Search
from planner.solve.local_search import MOST_DEVICES, LocalSearch
from planner.solve.problem import Problem
from planner.solve.remedies import Ladder, ladder_of, smaller_problems
from planner.solve.tuning import Slack, Tuner
from planner.spec.options import Options
from planner.spec.units import format_bytes

PRECISION = 0.01
"""The precision to which the least extra memory is found."""
SECONDS_PER_TRY = 1.0
FEW_DEVICES = MOST_NAMED = 4
_UNFIT = "No device could run layer"
_ACCUMULATES = ", with which BatchNorm sees one micro-batch at a time, as under gradient accumulation"


class NoPlan(NamedTuple):
    """A problem for which no plan was found."""

    problem: Problem
    cause: str | None = None
    proved: bool = True


def oversized_layer(problem: Problem) -> str | None:
    """Words for a layer that fits no device even alone, which needs no search to tell."""
    setting, layers = problem.setting, np.arange(len(problem.profile.layers))
    single = Ranges(setting.tables, layers, layers + 1)
    alike = {(m.kind, m.memory_bytes): m for m in map(setting.machines.__getitem__, reversed(problem.devices))}
    cases = [(machine, split_batch(problem.profile, size)[1]) for machine in alike.values() for size in problem.sizes]
    needs = np.array([sum(footprint(single, m.kind, size, 1, recompute=0, replicated=False)) for m, size in cases])
    # Within a longer stage, the layer has no messages.
    needs -= np.outer([size for _, size in cases], single.received_bytes + 2 * single.sent_bytes)
    needs[np.array([single.work(machine.kind, size).unfit for machine, size in cases])] = np.inf
    short = needs - np.array([min(machine.memory_bytes, 1e30) for machine, _ in cases])[:, None]
    worst = int(short.min(axis=0).argmax())
    case = int(short[:, worst].argmin())
    name, (machine, size) = problem.profile.layers[worst].name, cases[case]
    if math.isinf(short[case, worst]):
        smaller = "make the inputs shorter" + " or `microbatch_size` smaller" * (size > 1)
        smaller += _ACCUMULATES * bool(size > 1 and problem.profile.batch_statistics)
        return (
            f"{_UNFIT} {name} at micro-batch size {size} when it was profiled. {_workers_words(problem, worst)}"
            f"Add a device that can. If memory is what lacks, {smaller}, or load the model in half precision."
        )
    if short[case, worst] <= 0:
        return None
    state = single.trainable_bytes[worst] * problem.profile.optimizer_state_ratio
    return (
        f"Layer {name} needs {format_bytes(needs[case, worst])} at micro-batch size {size}, and the largest "
        f"device, {machine.name}, offers {format_bytes(machine.memory_bytes)}: "
        f"{format_bytes(short[case, worst])} too little."
    ) + f" Of that need, {format_bytes(state)} is optimizer state." * bool(state)


def _workers_words(problem: Problem, layer: int) -> str:
    """Why each device has failed at a layer, on the fewest rows that it was given."""
    said: dict[str, str] = {}
    for timing in sorted(problem.profile.timings, key=lambda timing: timing.microbatch_size):
        if reason := dict(zip(timing.unfit, timing.why_unfit or (), strict=False)).get(layer):
            said.setdefault(timing.kind, reason.removesuffix("."))
    devices: dict[str, list[str]] = {}
    for name in problem.devices:
        if reason := said.get(problem.profile.hardware_of(problem.setting.machines[name].kind)[0]):
            devices.setdefault(reason, []).append(name)
    return "".join(f"On {', '.join(names[:MOST_NAMED])}: {reason}. " for reason, names in devices.items())


def diagnose(problem: Problem, deadline: float, cause: str | None = None, known: Sequence[str] = ()) -> InfeasibleError:
    """Build the error that says why no plan fits. Each remedy that it names was checked by finding a plan with it,
    as the `known` ones have been."""
    if cause and cause.startswith(_UNFIT):  # Nothing is known of that layer, so no remedy can be checked.
        return InfeasibleError(f"No plan fits. {cause}")
    remedies = [*known, *islice((remedy for remedy, other in _accumulating(problem) if any_plan(other, deadline)), 1)]
    more_memory: list[str] = []
    roomy = any_plan(_with_memory(problem, math.inf), deadline)
    if roomy:
        over, layout = _least_shortfall(problem, roomy, deadline)
        gifts = [
            f"{name} {format_bytes(needed - offered)} more ({format_bytes(needed)})"
            for name, (needed, offered) in over.items()
        ]
        if len(gifts) > MOST_NAMED:
            gifts[MOST_NAMED - 1 :] = [f"{len(gifts) - MOST_NAMED + 1} others at most as much"]
        more_memory.append(f"give {', '.join(gifts[:-1])}{' and ' * (len(gifts) > 1)}{gifts[-1]}")
        name, (needed, offered) = next(iter(over.items()))
        cause = cause or (
            f"Memory is short: in the closest plan found, at micro-batch size {layout.microbatch_size}, "
            f"{name} needs {format_bytes(needed)} and offers {format_bytes(offered)}."
        )
    for remedy, other in _variants(problem):
        if (not (remedies or more_memory) or time.monotonic() < deadline) and any_plan(other, deadline):
            remedies.append(remedy)
    for ladder in smaller_problems(problem) if roomy else ():
        fitting = (remedy for remedy, other in ladder if time.monotonic() < deadline and any_plan(other, deadline))
        remedies += islice(fitting, 1)
    # A changed option costs less than new hardware.
    remedies += more_memory
    cause = cause or (
        "Whatever the memory, no chain of devices that can connect and can run their layers keeps to the options."
    )
    if not remedies:
        return InfeasibleError(f"No plan fits. {cause} Add devices, or check their links with `planner doctor`.")
    lead = "This would fit" if len(remedies) == 1 else "Any one of these would fit"
    return InfeasibleError(f"No plan fits. {cause} {lead}: {'; '.join(remedies)}.")


def any_plan(problem: Problem, deadline: float) -> Layout | None:
    """Some plan that fits and keeps to the options, if a short search finds one."""
    found = Search(problem)
    found.run(min(deadline, time.monotonic() + SECONDS_PER_TRY), any_plan=True)
    if found.candidates or len(problem.devices) > MOST_DEVICES:
        return next(iter(found.candidates), None)
    tuner = Tuner(problem, deadline)
    layouts = (one for one in LocalSearch(problem).guesses(tuner) if problem.allows(one) and not problem.obstacle(one))
    fitting = filter(None, (tuner.loosened(layout, Slack(0, 0, None)) for layout in layouts))
    return next((layout for layout in fitting if tuner.simulate(layout) < math.inf), None)


def _with_memory(problem: Problem, extra_bytes: float) -> Problem:
    """The problem with that much more on every device and pool, at the size that needs least."""
    setting = copy.copy(problem.setting)
    setting.machines = {
        name: replace(m, memory_bytes=m.memory_bytes + extra_bytes, pool_bytes=m.pool_bytes + extra_bytes)
        for name, m in setting.machines.items()
    }
    changes = {"kept_size": problem.sizes[0]}
    # Replicas each hold all their stage's weights, so on a large cluster they are not worth the time to try.
    if len(problem.devices) > FEW_DEVICES and not problem.options.use_all_devices:
        changes["max_replicas"] = 1
    return Problem(setting, problem.options.model_copy(update=changes))


def _least_shortfall(problem: Problem, layout: Layout, deadline: float) -> tuple[dict[str, tuple[int, int]], Layout]:
    """Bisect on the memory that must be added. Return what is short, the worst first, in the best plan found."""

    def lacking(plan: Layout) -> dict[str, tuple[int, int]]:
        over = excess(problem.setting.machines, layout_memory(problem.setting, plan))
        return dict(sorted(over.items(), key=lambda item: item[1][1] - item[1][0]))

    low, over = 0.0, lacking(layout)
    halfway = (time.monotonic() + deadline) / 2
    while over:
        high = max(needed - offered for needed, offered in over.values())
        if high - low <= max(PRECISION * high, 1) or time.monotonic() > halfway:
            return over, layout
        middle = (low + high) // 2
        if closer := any_plan(_with_memory(problem, middle), deadline):
            layout, over = closer, lacking(closer)
        else:
            low = middle
    raise InfeasibleError("No plan was found in time, though one exists. Raise time_limit.")


def _accumulating(problem: Problem) -> Ladder:
    """Ever smaller micro-batches for a model with batch statistics, which only the user can allow."""
    profile, options = problem.profile, problem.options
    if profile.batch_statistics and options.microbatch_size is None:
        sizes = {timing.microbatch_size for timing in profile.timings if timing.microbatch_size < profile.batch_size}
        for size in sorted(sizes, reverse=True):
            smaller = options.model_copy(update={"microbatch_size": size})
            yield f"set microbatch_size={size}{_ACCUMULATES}", Problem(problem.setting, smaller)


def _variants(problem: Problem) -> Ladder:
    profile, cluster, options, defaults = problem.profile, problem.setting.cluster, problem.options, Options()
    names = ("stages", "stages_per_device", "microbatch_size", "schedule", "max_replicas", "use_all_devices", "pin")
    given = [name for name in (*names, "exclude", "recompute") if getattr(options, name) != getattr(defaults, name)]
    changes = {f"drop the option {name}": {name: getattr(defaults, name)} for name in given}
    if problem.sizes[0] > 1 and options.microbatch_size is None and not profile.batch_statistics:
        changes["set microbatch_size=1"] = {"microbatch_size": 1}
    for remedy, change in changes.items():
        yield from ladder_of(problem, {remedy: (profile, cluster)}, options.model_copy(update=change))
    if profile.mode == "outputs":
        remedy = "have the model return its loss, with no term over the whole batch such as a router's"
        yield from ladder_of(problem, {remedy: (profile.model_copy(update={"mode": "loss"}), cluster)})
    if profile.optimizer_state_ratio and profile.mode != "inference":
        remedy = "use an optimizer without state, such as plain SGD"
        yield from ladder_of(problem, {remedy: (profile.model_copy(update={"optimizer_state_ratio": 0.0}), cluster)})
