"""From a profile and a cluster to the best plan, with its bound and its explanation."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from planner.cost.layout import Layout
from planner.cost.objective import layout_value
from planner.cost.simulate import fingerprint, predict
from planner.errors import InfeasibleError
from planner.solve.backends import check_backend
from planner.solve.baselines import baseline_trials, score_baseline
from planner.solve.branch import GAP, Candidate, Found, Search
from planner.solve.candidates import interleaved, quick_to_answer
from planner.solve.climbing import Climb
from planner.solve.explain_limit import find_limit
from planner.solve.explain_unused import explain_unused
from planner.solve.fold_search import FoldSearch
from planner.solve.folds import FEW_DEVICES, returns_in_reverse
from planner.solve.forms import best_plan
from planner.solve.infeasible import NoPlan, diagnose, oversized_layer
from planner.solve.period_search import search_periods
from planner.solve.problem import Problem
from planner.solve.ranking import WORTH_IT, WORTH_MEMORY, Ranking, Scored
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Explanation, Plan, SolverResult
from planner.spec.profile import Profile

DocumentSource = str | os.PathLike[str] | Mapping[str, Any]

_LEVERS = ("chunk_loss", "split", "offload")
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
    machines = Cluster.load(cluster)

    def search(choice: Profile, time_limit: float) -> Plan | NoPlan:
        limited = chosen.model_copy(update={"time_limit": time_limit})
        return _solve(Problem.of(choice, machines, limited, microbatch_sizes))

    found = best_plan(measured := Profile.load(profile), machines, chosen, search)
    if isinstance(found, NoPlan):
        cause = found.cause if found.proved else _unproved(chosen)
        deadline = max(began + PARTS[-1] * chosen.time_limit, time.monotonic() + found.problem.options.time_limit / 4)
        forbidden = [name for name in _LEVERS if getattr(chosen, name) is False]
        freed = {
            name: chosen.model_copy(update={name: None, "time_limit": chosen.time_limit / 8}) for name in forbidden
        }
        helpful = [name for name in freed if isinstance(best_plan(measured, machines, freed[name], search), Plan)]
        raise diagnose(found.problem, deadline, cause, [f"drop the option {name}" for name in helpful])
    plan = found.model_copy(update={"options": chosen.model_copy(update={"kept_size": None})})
    stamp = {"fingerprint": fingerprint(plan), "seconds": time.monotonic() - began}
    return plan.model_copy(update={"solver": plan.solver.model_copy(update=stamp)})


def _solve(problem: Problem) -> Plan | NoPlan:
    began, chosen = time.monotonic(), problem.options
    if cause := oversized_layer(problem):
        return NoPlan(problem, cause)

    trials = baseline_trials(problem)
    seeds = [t.layout for tried in trials.values() for t in tried if t.layout and not t.reason]
    searched = _search(problem, filter(problem.allows, seeds), began)
    chains, folds, ranking = searched.chains, searched.folds, searched.ranking
    leaders = sorted([*chains.candidates, *folds.candidates], key=lambda candidate: candidate.value_s)
    rounds = interleaved(problem, [candidate.layout for candidate in leaders])
    folded = sorted([*folds.candidates, *rounds], key=lambda candidate: candidate.value_s)
    if not (leaders or folded):
        return NoPlan(problem, proved=chains.finished and folds.finished)

    plan_s = layout_value(problem.setting, (leaders or folded)[0].layout, "step")
    references = [score_baseline(problem, name, tried, plan_s, ranking.simulate) for name, tried in trials.items()]
    plain = [
        Scored(baseline.step_s, Layout(baseline.stages, baseline.microbatch_size, problem.schedule))
        for baseline in references
        if baseline.allowed and baseline.simulated and baseline.step_s is not None and baseline.microbatch_size
    ]
    best = _choose(problem, searched, folded, plain)
    if best.step_s == float("inf"):
        raise InfeasibleError("No plan fits: devices that share a weight cannot connect. See `planner doctor`.")
    unused, fastest = explain_unused(problem, best, ranking)
    while chosen.objective == "step" and fastest.step_s < best.step_s * (1 - WORTH_IT):
        best = fastest
        unused, fastest = explain_unused(problem, best, ranking)

    layout = ranking.uncompressed(ranking.lightened(best)).layout if chosen.objective == "step" else best.layout
    step = ranking.step(layout)
    return Plan(
        microbatch_size=layout.microbatch_size,
        schedule=layout.schedule,
        stages=layout.stages,
        predicted=predict(problem.setting, layout, step),
        explanation=Explanation(limit=find_limit(problem, layout, step), unused=unused, baselines=tuple(references)),
        solver=_result(problem, searched, layout),
        options=chosen,
        profile=problem.profile,
        cluster=problem.setting.cluster,
    )


class _Searched(NamedTuple):
    """What the searches by the formula found, and what the simulator has done on the way."""

    chains: Found
    folds: Found
    shapes: str | None
    """In words, the folded plans for which the bound of `folds` holds."""
    ranking: Ranking
    others: list[Scored]


def _search(problem: Problem, seeds: Iterable[Layout], began: float) -> _Searched:
    """Closing the last of the gap can take all the time there is, so it pauses for the plans that wait less."""
    pause, paused, search_ends, ranking_ends = (began + part * problem.options.time_limit for part in PARTS)
    search, ranking = Search(problem, seeds), Ranking(problem, ranking_ends)
    below_s, like = next(iter(search.run(paused, visits=0).candidates), (math.inf, None))
    folding = FoldSearch(problem, below_s, like)
    folds, shapes = (
        folding.run(paused if problem.chains else search_ends),
        folding.shapes() if folding.complete else None,
    )
    if len(problem.devices) > FEW_DEVICES:
        # A chain that is far behind a folded plan is not worth a long search.
        search.best_s = min([search.best_s, *(plan.value_s * (1 + WORTH_IT) for plan in folds.candidates[:1])])
    found = search.run(paused, pause=pause)
    others = search_periods(problem, found.candidates, ranking, search_ends)
    if found.finished:
        return _Searched(found, folds, shapes, ranking, others)
    found = search.run(search_ends - 4 * ranking.longest_s)
    if not found.finished or ranking.late:
        return _Searched(found, folds, shapes, ranking, others)
    # A finished search gives the same plan wherever it paused, if there is time to start again from its optimum.
    fresh = Ranking(problem, ranking_ends)
    again = search_periods(problem, found.candidates, fresh, search_ends)
    return _Searched(
        found, folds, shapes, fresh, again + others * (time.monotonic() > search_ends - 4 * fresh.longest_s)
    )


def _choose(problem: Problem, searched: _Searched, folded: Sequence[Candidate], plain: Sequence[Scored]) -> Scored:
    """Let the simulator pick the best chain and the best folded plan. The folded one has to be faster to win."""
    chains, ranking = searched.chains.candidates, searched.ranking
    further = list(quick_to_answer(problem, ranking.deadline)) if problem.gated else []
    chain: Scored | None = None
    if problem.gated:
        layouts = [*(c.layout for c in chains[:1]), *(f for f in further if not f.folded), *(c.layout for c in chains)]
        chain = Climb(problem, ranking.deadline).fastest(layouts)
        chain = min([*plain, *filter(None, [chain])], key=lambda scored: scored.step_s, default=None)
    elif chains:
        chain = ranking.choose(chains, plain, searched.others)
    layouts = [*(c.layout for c in folded[:1]), *(f for f in further if f.folded), *(c.layout for c in folded)]
    fold = None if chain and ranking.late else Climb(problem, ranking.deadline).fastest(layouts)
    if problem.options.objective == "step":
        chain, fold = chain and ranking.lightened(chain), fold and ranking.lightened(fold)
    if chain and fold:
        agrees = folded and chains and folded[0].value_s < chains[0].value_s
        return fold if fold.step_s < chain.step_s * (1 - (WORTH_MEMORY if agrees else WORTH_IT)) else chain
    return chain or fold or Scored(math.inf, (chains or folded)[0].layout)


def _unproved(options: Options) -> str:
    return f"None was found within time_limit={options.time_limit:g}, though a longer search may find one."


def _result(problem: Problem, searched: _Searched, layout: Layout) -> SolverResult:
    """An unfinished search of the folded plans weakens the bound only if the plan is one of them."""
    chains, folds, shapes = searched[:3]
    if not (folds.finished or layout.folded):
        shapes = None
    parts = [chains, folds] if shapes else [chains]
    value_s = layout_value(problem.setting, layout, problem.options.objective)
    covers, bound_s = problem.covers(shapes), min(part.bound_s for part in parts)
    best_s = min([value_s, *(candidate.value_s for part in parts for candidate in part.candidates[:1])])
    finished = all(part.finished or part.bound_s >= best_s for part in parts)
    if math.isinf(bound_s):
        covers, finished = "every plan, as it counts only the devices' work", False
        bound_s = min(problem.fluid_s(size) for size in problem.sizes)
    gap = 1 - bound_s / value_s if bound_s < value_s * (1 - GAP) else 0.0
    # A plan that the bound does not cover is not proved by meeting it.
    proved = not gap and (not layout.folded or (shapes and returns_in_reverse(layout)))
    return SolverResult(
        status="feasible" if not finished else "optimal" if proved else "ranked",
        gap=gap,
        seconds=0,
        objective=problem.options.objective,
        value_s=value_s,
        bound_s=min(bound_s, value_s),
        best_value_s=best_s,
        covers=covers,
        backend=problem.options.solver,
    )
