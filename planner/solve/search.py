"""From a profile and a cluster to the best plan, with its bound and its explanation."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain, zip_longest
from typing import Any

from planner.cost.layout import Layout
from planner.cost.objective import layout_value
from planner.cost.simulate import fingerprint, predict
from planner.errors import ConfigError, InfeasibleError
from planner.solve.backends import check_backend
from planner.solve.baselines import baseline_trials, score_baseline
from planner.solve.chains import CANDIDATES, GAP, Search
from planner.solve.explain_limit import find_limit
from planner.solve.explain_unused import explain_unused
from planner.solve.forms import best_plan
from planner.solve.infeasible import NoPlan, diagnose, oversized_layer
from planner.solve.local_search import MOST_DEVICES, LocalSearch
from planner.solve.problem import Problem
from planner.solve.proof import MARGIN, Part, Proof, has_program, whole_model
from planner.solve.tuning import BEHIND, CLOSE, Scored, Tuner, bare
from planner.spec.cluster import Cluster
from planner.spec.files import write_text
from planner.spec.options import Options
from planner.spec.plan import Explanation, Plan, SolverResult
from planner.spec.profile import Profile

DocumentSource = str | os.PathLike[str] | Mapping[str, Any]

_LEVERS = ("chunk_loss", "split", "offload")
PARTS = (0.45, 0.7, 0.93)
"""The parts of the time limit at which the search of chains ends, that of periods, and all else."""
ACTIONS, MOST_ACTIONS = 250, 400_000
"""The effort of the local search: for each layer and device, and at most."""


def solve(
    profile: Profile | DocumentSource,
    cluster: Cluster | DocumentSource,
    *,
    microbatch_sizes: Sequence[int] | None = None,
    write_model: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Plan:
    """Find the fastest plan that fits. `options` are the fields of `Options`.

    `microbatch_sizes`, if given, are the only sizes at which the model can run. `write_model` names an MPS file
    for the integer program whose optimum is the plan's bound.
    """
    began = time.monotonic()
    chosen = Options.of(**options)
    check_backend(chosen.solver)
    machines = Cluster.load(cluster)
    parts: list[Part] = []

    def search(choice: Profile, time_limit: float) -> Plan | NoPlan:
        limited = chosen.model_copy(update={"time_limit": time_limit})
        problem = Problem.of(choice, machines, limited, microbatch_sizes)
        if write_model is not None and not has_program(problem):
            raise ConfigError(
                "This problem has no integer program to write. That takes the objective `step`, and at most 400 layers "
                "on 6 devices, 306 on 7, 216 on 8, or 400 on 16 with max_replicas=1. Exclude some devices, lower "
                "max_replicas, or solve without writing it."
            )
        return _solve(problem, parts)

    found = best_plan(measured := Profile.load(profile), machines, chosen, search)
    if isinstance(found, NoPlan):
        unproved = f"None was found within time_limit={chosen.time_limit:g}, though a longer search may find one."
        cause = found.cause if found.proved else unproved
        deadline = max(began + PARTS[-1] * chosen.time_limit, time.monotonic() + found.problem.options.time_limit / 4)
        forbidden = [name for name in _LEVERS if getattr(chosen, name) is False]
        brief = {"time_limit": chosen.time_limit / 8}
        freed = {name: chosen.model_copy(update={name: None, **brief}) for name in forbidden}
        helpful = [name for name in freed if isinstance(best_plan(measured, machines, freed[name], search), Plan)]
        raise diagnose(found.problem, deadline, cause, [f"drop the option {name}" for name in helpful])
    plan = found.model_copy(update={"options": chosen.model_copy(update={"kept_size": None})})
    least_s = min(part.bound_s for part in parts)
    if write_model is not None:
        model, least_s = whole_model(parts)
        write_text(write_model, model.mps())
    result = _bounded(plan.solver, least_s, chosen.offload is not False and any(d.backing for d in measured.devices))
    stamp = {"fingerprint": fingerprint(plan), "seconds": time.monotonic() - began}
    return plan.model_copy(update={"solver": result.model_copy(update=stamp)})


def _bounded(result: SolverResult, least_s: float, offloads: bool) -> SolverResult:
    """Add the bound, which is the lowest of all forms and sizes."""
    value_s = result.value_s or 0.0
    proved = least_s >= value_s * (1 - 5 * MARGIN)
    bound_s = value_s if proved else least_s * (1 - MARGIN * (result.objective == "step"))
    status = "optimal" if proved and not offloads and "restricted" not in str(result.covers) else result.status
    covers = f"{result.covers}{'; with only those shares of offloading that were tried' * offloads}"
    changes = {"status": status, "bound_s": bound_s, "gap": 0.0 if proved else 1 - bound_s / value_s, "covers": covers}
    return result.model_copy(update=changes)


def _solve(problem: Problem, parts: list[Part]) -> Plan | NoPlan:
    """Solve for one form of the model, and add its bounds to `parts`."""
    chosen, began = problem.options, time.monotonic()
    if cause := oversized_layer(problem):
        return NoPlan(problem, cause)

    chains_end, periods_end, deadline = (began + part * chosen.time_limit for part in PARTS)
    trials, tuner, exact = baseline_trials(problem), Tuner(problem, deadline), has_program(problem)
    seeds = [t.layout for tried in trials.values() for t in tried if t.layout and not t.reason]
    chains = Search(problem.narrowed(15) if exact else problem, filter(problem.allows, seeds))
    chains.run(chains_end, prove=chosen.objective != "step")
    if chosen.objective == "step" and not exact:
        chains.shorten(chains_end)
    plan_s = min(
        (layout_value(problem.setting, layout, "step") for layout in [*chains.candidates][:1]), default=math.inf
    )
    references = [score_baseline(problem, name, tried, plan_s, tuner.simulate) for name, tried in trials.items()]
    plain = [b for b in references if b.allowed and b.simulated and b.step_s is not None and b.microbatch_size]
    if chosen.objective == "step":
        for baseline in plain:
            tuner.score(Layout(baseline.stages, baseline.microbatch_size or 1, problem.schedule))
        finished = _search(problem, chains, tuner, parts, periods_end)
    else:
        parts.append(Part(chains.bound_s))
        finished = chains.finished
        ties = [layout for layout, value_s in chains.candidates.items() if value_s <= chains.best_s * (1 + GAP)]
        tuner.best = min(map(tuner.tune, ties[:4]), key=lambda s: (s.step_s, len(s.layout.devices)), default=tuner.best)
    if tuner.best.step_s == math.inf:
        if chains.candidates:
            raise InfeasibleError("No plan fits: devices that share a weight cannot connect. See `planner doctor`.")
        return NoPlan(problem, proved=chains.finished or exact)

    before, best = Scored(math.inf, tuner.best.layout), tuner.best
    while tuner.best.step_s < before.step_s * (1 - CLOSE):
        if chosen.objective == "step":
            best = tuner.chosen(min((b.step_s or 0 for b in plain), default=math.inf))
        before, unused = tuner.best, explain_unused(problem, best, tuner)
    layout, step = best.layout, tuner.step(best.layout)
    value_s = step.step_s if chosen.objective == "step" else layout_value(problem.setting, layout, chosen.objective)
    return Plan(
        microbatch_size=layout.microbatch_size,
        schedule=layout.schedule,
        stages=layout.stages,
        predicted=predict(problem.setting, layout, step),
        explanation=Explanation(limit=find_limit(problem, layout, step), unused=unused, baselines=tuple(references)),
        solver=SolverResult(
            status="ranked" if finished else "feasible",
            gap=1,
            seconds=0,
            objective=chosen.objective,
            value_s=value_s,
            best_value_s=None if chosen.objective == "step" else value_s,
            covers=problem.covers(),
            backend=chosen.solver,
        ),
        options=chosen,
        profile=problem.profile,
        cluster=problem.setting.cluster,
    )


def _search(problem: Problem, chains: Search, tuner: Tuner, parts: list[Part], periods_end: float) -> bool:
    """Give the integer program a first plan, and simulate its choices. Return whether no plan is left to try."""
    places = max(len(problem.profile.layers), 4 * (len(problem.devices) - 2) ** 3, 18) * len(problem.devices)
    budget = min(ACTIONS * places, MOST_ACTIONS // (1 if has_program(problem) else 4)) * problem.patience
    known = [*chains.candidates][:CANDIDATES]
    parts += (Part(problem.fluid_s(size)) for size in problem.sizes if not has_program(problem))
    if not known and len(problem.devices) > MOST_DEVICES:
        return False
    local, spent = LocalSearch(problem, known), tuner.effort

    def refine(leaders: int, part: float) -> None:
        for scored in tuner.leaders()[:leaders]:
            if scored.step_s < tuner.best.step_s * BEHIND and tuner.effort < spent + budget * 0.7:
                tuner.tune(scored.layout)
        local.climb(tuner, tuner.effort + budget * part)
        # Plans of many stages have more neighbours, and would crowd out those of few.
        local.climb(tuner, tuner.effort + budget * part / 3 * local.few, len(tuner.best.layout.stages) // 2 + 1)
        # The climbs give each plan only a setting or two, so the fastest of them need not be the best once tuned.
        for scored in tuner.leaders()[: max(leaders - 2, 1)]:
            if tuner.tries(scored.layout) > 1:
                tuner.polish(tuner.tune(scored.layout), tuner.effort + max(budget * part / 3, 3000))

    @cache
    def improve(layout: Layout) -> None:
        best_s, (step_s, tried) = tuner.best.step_s, tuner.quick(layout)
        if step_s < best_s * BEHIND ** (1 + any(stage.recompute for stage in tried.stages)):
            tuner.polish(tuner.tune(layout), tuner.effort + min(budget / 4, 3000))
        if tuner.best.step_s < best_s:
            refine(1, 0.1)

    for layout in filter(None, chain(*zip_longest(known[:8], local.guesses(tuner)))):
        if tuner.best.step_s == math.inf or not (tuner.late or tuner.effort > spent + budget * 0.4):
            tuner.quick(bare(problem, tuner.score(layout).layout if layout in known[:1] else layout))
    # The formula takes transfers to overlap with computing, which needs the memory for more micro-batches in flight.
    for layout in chains.warmed(tuner.best.step_s, periods_end - 4 * tuner.longest_s):
        if not tuner.late and (tuner.score(layout).step_s == math.inf or tuner.tries(layout)):
            tuner.quick(bare(problem, layout))
        if not tuner.tries(layout):
            break
    refine(min(len(problem.devices), 5), 0.4)
    if not has_program(problem):
        return chains.finished
    parts += (proof := Proof(problem, tuner, improve)).parts
    return proof.finished
