"""From a profile and a cluster to the best plan, with its bound and its explanation."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from planner.cost.layout import Layout
from planner.cost.objective import layout_value
from planner.cost.simulate import fingerprint, predict
from planner.errors import InfeasibleError
from planner.solve.backends import check_backend
from planner.solve.baselines import baseline_trials, score_baseline
from planner.solve.branch import GAP, Found, Search
from planner.solve.explain_limit import find_limit
from planner.solve.explain_unused import explain_unused
from planner.solve.infeasible import check_layers, diagnose
from planner.solve.period_search import search_periods
from planner.solve.problem import Problem
from planner.solve.ranking import WORTH_IT, Ranking, Scored
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Explanation, Plan, SolverResult
from planner.spec.profile import Profile

DocumentSource = str | os.PathLike[str] | Mapping[str, Any]

PARTS = (0.45, 0.7, 0.85, 0.93)
"""The parts of the time limit at which the search pauses, must have paused and ends, and the simulations end."""


def solve(
    profile: Profile | DocumentSource,
    cluster: Cluster | DocumentSource,
    *,
    microbatch_sizes: Sequence[int] | None = None,
    **options: Any,
) -> Plan:
    """Find the fastest plan that fits. `options` are the fields of `Options`.

    `microbatch_sizes`, if given, are the only sizes at which the model can run.
    """
    began = time.monotonic()
    chosen = Options.of(**options)
    check_backend(chosen.solver)
    problem = Problem.of(Profile.load(profile), Cluster.load(cluster), chosen, microbatch_sizes)
    ranking_ends = began + PARTS[-1] * chosen.time_limit
    check_layers(problem, ranking_ends)

    trials = baseline_trials(problem)
    seeds = [t.layout for tried in trials.values() for t in tried if t.layout and not t.reason]
    found, ranking, others = _search(problem, filter(problem.allows, seeds), began)
    if not found.candidates:
        raise diagnose(problem, ranking_ends, None if found.finished else _unproved(chosen))

    plan_s = layout_value(problem.setting, found.candidates[0].layout, "step")
    references = [score_baseline(problem, name, tried, plan_s, ranking.simulate) for name, tried in trials.items()]
    plain = [
        Scored(baseline.step_s, Layout(baseline.stages, baseline.microbatch_size, problem.schedule))
        for baseline in references
        if baseline.allowed and baseline.simulated and baseline.step_s is not None and baseline.microbatch_size
    ]
    best = ranking.choose(found.candidates, plain, others)
    if best.step_s == float("inf"):
        raise InfeasibleError("No plan fits: devices that share a weight cannot connect. See `planner doctor`.")
    unused, fastest = explain_unused(problem, best, ranking)
    while chosen.objective == "step" and fastest.step_s < best.step_s * (1 - WORTH_IT):
        best = fastest
        unused, fastest = explain_unused(problem, best, ranking)

    layout = ranking.uncompressed(best).layout if chosen.objective == "step" else best.layout
    step = ranking.step(layout)
    plan = Plan(
        microbatch_size=layout.microbatch_size,
        schedule=layout.schedule,
        stages=layout.stages,
        predicted=predict(problem.setting, layout, step),
        explanation=Explanation(limit=find_limit(problem, layout, step), unused=unused, baselines=tuple(references)),
        solver=_result(problem, found, layout),
        options=chosen,
        profile=problem.profile,
        cluster=problem.setting.cluster,
    )
    stamp = {"fingerprint": fingerprint(plan), "seconds": time.monotonic() - began}
    return plan.model_copy(update={"solver": plan.solver.model_copy(update=stamp)})


def _search(problem: Problem, seeds: Iterable[Layout], began: float) -> tuple[Found, Ranking, list[Scored]]:
    """Closing the last of the gap can take all the time there is, so it pauses for the plans that wait less."""
    pause, paused, search_ends, ranking_ends = (began + part * problem.options.time_limit for part in PARTS)
    search, ranking = Search(problem, seeds), Ranking(problem, ranking_ends)
    found = search.run(paused, pause=pause)
    others = search_periods(problem, found.candidates, ranking, search_ends)
    if found.finished:
        return found, ranking, others
    found = search.run(search_ends - 4 * ranking.longest_s)
    if not found.finished or ranking.late:
        return found, ranking, others
    # A finished search gives the same plan wherever it paused, if there is time to start again from its optimum.
    fresh = Ranking(problem, ranking_ends)
    again = search_periods(problem, found.candidates, fresh, search_ends)
    return found, fresh, again + others * (time.monotonic() > search_ends - 4 * fresh.longest_s)


def _unproved(options: Options) -> str:
    return f"None was found within time_limit={options.time_limit:g}, though a longer search may find one."


def _result(problem: Problem, found: Found, layout: Layout) -> SolverResult:
    value_s = layout_value(problem.setting, layout, problem.options.objective)
    bound_s = min(found.bound_s, value_s)
    gap = 1 - bound_s / value_s if bound_s < value_s * (1 - GAP) else 0.0
    return SolverResult(
        status="feasible" if not found.finished else "ranked" if gap else "optimal",
        gap=gap,
        seconds=0,
        objective=problem.options.objective,
        value_s=value_s,
        bound_s=bound_s,
        best_value_s=min(found.candidates[0].value_s, value_s),
        covers=problem.covers(),
        backend=problem.options.solver,
    )
