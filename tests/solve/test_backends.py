"""Solvers that are not there. A shell script takes the place of Gurobi's program, behind PuLP's own GUROBI_CMD."""

import math
import os
import sys

import pytest

import planner
from planner.solve import backends
from tests.solve.cases import random_case

pytest.importorskip("pulp")
SOLVED = 'printf "# Objective value = 2\\nv0 1\\n" > "$result"'


@pytest.mark.parametrize(
    ("script", "seconds", "expected"),
    [
        (SOLVED, 60, ([[1.0]], 2.0, True)),
        (f"sleep 0.2; {SOLVED}", 0.2, ([[1.0]], -math.inf, False)),
        (":", 60, ([], math.inf, True)),
        (': > "$result"', 60, ([], math.inf, True)),
        ("sleep 0.2", 0.2, ([], -math.inf, False)),
    ],
    ids=["optimal", "cut short", "infeasible", "infeasible with an empty file", "nothing in time"],
)
def test_gurobis_program_proves_only_what_it_ends_in_time(script, seconds, expected, tmp_path, monkeypatch):
    program = tmp_path / "gurobi_cl"
    program.write_text(
        "#!/bin/sh\n"
        "for word; do case $word in ResultFile=*) result=${word#*=};; esac; done\n"
        f'[ -z "$result" ] && exit 0\n{script}\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(backends._PULP_SOLVERS, "gurobi", ("GUROBI_CMD",))
    model = backends.Model()
    model.require({model.variable(2, binary=True): 1}, lower=1)
    assert backends.solve_model(model, "gurobi", seconds, 1) == expected


@pytest.mark.parametrize("seed", range(3))
def test_without_or_tools_the_search_goes_on_and_says_so(seed, monkeypatch):
    profile, cluster = random_case(seed)
    plan = planner.solve(profile, cluster)
    for name in ["ortools", *(name for name in sys.modules if name.startswith("ortools."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.warns(planner.PlannerWarning, match="pip install ortools"):
        solver = planner.solve(profile, cluster).solver
    assert 0 < solver.bound_s <= plan.predicted.step_s * (1 + 1e-9) and solver.value_s <= plan.predicted.step_s * 1.05
