"""Prices for the units: from the linear relaxation of the arc flow, whose paths are generated one at a time."""

from __future__ import annotations

import time

import numpy as np

from planner.schedule.topology import Floats
from planner.solve.backends import has_ortools
from planner.solve.relaxation import Distances, Relaxation

PENALTY = 20.0
"""The cost of breaking a row, in units of the objective's scale. It caps the prices; the bound is valid for any."""
CLOSE, ROUNDS = 5e-4, 40
"""The relative distance to the relaxation's optimum at which more rounds are not worth their time, and the most."""
MOST_SPEEDS, PARTS = 4, (0.03, 0.15)
"""The speeds of device whose prices are perturbed, and the fractions by which they are."""


def improve(relaxation: Relaxation, prices: Floats, cutoff_s: float, deadline: float) -> Distances:
    """Raise the bound, from these prices, until it meets the cutoff or stops rising."""
    best = latest = relaxation.price(prices)
    if best.bound_s >= cutoff_s or not has_ortools():
        return best
    from ortools.linear_solver import pywraplp

    # The master program mixes the known paths so that on average they take no more than the cluster has.
    master, supply = pywraplp.Solver.CreateSolver("GLOP"), relaxation.supply
    master.SetSolverSpecificParametersAsString("use_preprocessing: false max_number_of_iterations: 5000")
    exact = np.append(np.full(len(supply) - 1, relaxation.graph.problem.options.use_all_devices), True)
    rows = [*map(master.Constraint, np.where(exact, supply, -np.inf), supply * 1.0), master.Constraint(1, 1)]

    def add(cost: float, entries: Floats) -> None:
        master.Objective().SetCoefficient(variable := master.NumVar(0, np.inf, ""), cost)
        for row in np.flatnonzero(entries):
            rows[row].SetCoefficient(variable, entries[row])

    for entries in (*np.eye(len(supply)), *-np.eye(len(supply))):
        add(PENALTY, entries)
    scale_s, caution = (cutoff_s if np.isfinite(cutoff_s) else abs(best.bound_s)) or 1.0, 0.8
    for _ in range(ROUNDS):
        demand = relaxation.demand(latest)
        add((latest.bound_s - latest.prices @ (demand - supply)) / scale_s, np.append(demand, 1))
        if best.bound_s >= cutoff_s or time.monotonic() > deadline or master.Solve() != master.OPTIMAL:
            break
        value_s, duals = master.Objective().Value() * scale_s, np.array([-r.dual_value() for r in rows[:-1]]) * scale_s
        if value_s - best.bound_s <= CLOSE * abs(value_s):
            break
        # The duals of a master with few paths swing widely, so they only nudge the best prices so far.
        latest = relaxation.price(caution * best.prices + (1 - caution) * np.where(exact, duals, duals.clip(0)))
        if latest.bound_s > best.bound_s:
            best, caution = latest, max(caution - 0.1, 0.0)
        else:
            caution += (0.97 - caution) * 0.3
    return best


def perturbed(relaxation: Relaxation, best: Distances, deadline: float) -> list[Distances]:
    """Shortest paths at prices near the best ones, which keep a narrow labelling out of dead ends.

    At the best prices, a partial plan pays nothing for leaving more devices of one speed than the other layers can put
    to use, or too few. At a slightly lower or higher price for those devices it does.
    """
    speeds, size = relaxation.graph.problem.classes.speeds, np.abs(best.prices[:-1])
    dearest = sorted((speeds == speed for speed in np.unique(speeds)), key=lambda alike: -size[alike].max())
    steps = [alike * part * (size + 0.1 * size.max()) for alike in dearest[:MOST_SPEEDS] for part in PARTS]
    changes = [np.append(change, 0) for step in steps for change in (step, -np.minimum(step, size)) if change.any()]
    return [relaxation.price(best.prices + change) for change in changes if time.monotonic() < deadline]
