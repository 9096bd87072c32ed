"""A solver-neutral linear model, and the solvers that take it. They are imported when first used."""

from __future__ import annotations

import importlib.util
import math
import time
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from planner.errors import ConfigError, warn
from planner.spec.options import Backend

TOLERANCE = 1e-7
"""The relative gap at which a solver may stop."""

_SOLUTIONS = 4
_SCIP_SETTINGS = (
    "misc/catchctrlc = FALSE",  # Ctrl-C belongs to the user's program. The rest cost more than the nodes they save.
    *(f"{name} = 0" for name in ("separating/maxroundsroot", "separating/maxrounds", "presolving/maxrounds")),
    *(f"heuristics/{name}/freq = -1" for name in ("alns", "rens", "feaspump", "locks", "farkasdiving")),
    "branching/pscost/priority = 100000",
)
_PULP_SOLVERS = {
    "cbc": ("PULP_CBC_CMD", "COIN_CMD"),
    "pulp": ("PULP_CBC_CMD", "COIN_CMD"),
    "gurobi": ("GUROBI", "GUROBI_CMD"),
    "cplex": ("CPLEX_PY", "CPLEX_CMD"),
}


class Variable(NamedTuple):
    """A column of a model: binary, or continuous from 0 up."""

    cost: float
    binary: bool


class Row(NamedTuple):
    """A constraint: the variables' coefficients, and the limits of their sum."""

    terms: dict[int, float]
    lower: float
    upper: float


@dataclass
class Model:
    """A linear model that minimises the variables' cost, with each row's sum within its limits."""

    variables: list[Variable] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def variable(self, cost: float, *, binary: bool = False) -> int:
        """Add a variable and return its index."""
        self.variables.append(Variable(float(cost), binary))
        return len(self.variables) - 1

    def require(self, terms: dict[int, float], lower: float = -math.inf, upper: float = math.inf) -> None:
        """Add a row. It is an equation, or has only one finite limit."""
        self.rows.append(Row({key: float(value) for key, value in terms.items() if value}, float(lower), float(upper)))

    def mps(self) -> str:
        """The model in the MPS format. Names and numbers keep to the columns of the fixed format as far as they fit."""
        entries: list[list[tuple[str, float]]] = [[("COST", variable.cost)] for variable in self.variables]
        lines, limits = ["NAME          planner", "ROWS", " N  COST"], []
        for index, (terms, lower, upper) in enumerate(self.rows):
            lines.append(f" {'E' if lower == upper else 'L' if math.isinf(lower) else 'G'}  R{index}")
            limits.append(f"    RHS       R{index:<7}  {upper if math.isinf(lower) else lower!r}")
            for variable, value in terms.items():
                entries[variable].append((f"R{index}", value))
        lines.append("COLUMNS")
        for index, column in enumerate(entries):
            marks = [f"    MARK      'MARKER'                 '{word}'" for word in ("INTORG", "INTEND")]
            own = [f"    v{index:<7}  {row:<8}  {float(value)!r}" for row, value in column]
            lines += [marks[0], *own, marks[1]] if self.variables[index].binary else own
        bounds = [f" BV BOUND     v{index}" for index, variable in enumerate(self.variables) if variable.binary]
        return "\n".join([*lines, "RHS", *limits, "BOUNDS", *bounds, "ENDATA", ""])


class Solution(NamedTuple):
    """The solutions that a solver found, the best first, and its lower bound, which is infinite if there are none."""

    solutions: list[list[float]]
    bound: float
    finished: bool


def has_ortools() -> bool:
    """Whether OR-Tools is installed. Without it the other searches still find plans."""
    return importlib.util.find_spec("ortools") is not None


def check_backend(backend: Backend) -> None:
    """Raise `ConfigError` if a solver of PuLP's is not installed, and warn if OR-Tools is not."""
    if backend != "ortools":
        _pulp_solver(backend, 1.0)
    if not has_ortools():
        warn("OR-Tools is not installed, so the plan may not be the best. Run: pip install ortools")


def solve_model(model: Model, backend: Backend, seconds: float, nodes: int) -> Solution:
    """Minimise the model with that solver, for at most `seconds`. OR-Tools also stops after so many nodes."""
    return _with_ortools(model, seconds, nodes) if backend == "ortools" else _with_pulp(model, backend, seconds)


def _with_ortools(model: Model, seconds: float, nodes: int) -> Solution:
    if not has_ortools():
        return Solution([], -math.inf, False)
    from ortools.linear_solver import linear_solver_pb2, pywraplp

    request = linear_solver_pb2.MPModelProto()
    for cost, binary in model.variables:
        upper = 1 if binary else math.inf
        request.variable.add(lower_bound=0, upper_bound=upper, objective_coefficient=cost, is_integer=binary)
    for terms, lower, upper in model.rows:
        request.constraint.add(var_index=terms, coefficient=terms.values(), lower_bound=lower, upper_bound=upper)
    (solver := pywraplp.Solver.CreateSolver("SCIP")).LoadModelFromProto(request)
    solver.SetTimeLimit(max(int(min(seconds, 1e6) * 1000), 1))
    solver.SetSolverSpecificParametersAsString("\n".join([*_SCIP_SETTINGS, f"limits/totalnodes = {nodes}"]))
    (parameters := pywraplp.MPSolverParameters()).SetDoubleParam(parameters.RELATIVE_MIP_GAP, TOLERANCE)
    status = solver.Solve(parameters)
    if status == solver.INFEASIBLE:
        return Solution([], math.inf, True)
    if status not in (solver.OPTIMAL, solver.FEASIBLE):
        return Solution([], -math.inf, False)
    bound, solutions = solver.Objective().BestBound(), list[list[float]]()
    while not solutions or (len(solutions) < _SOLUTIONS and solver.NextSolution()):
        solver.FillSolutionResponseProto(response := linear_solver_pb2.MPSolutionResponse())
        solutions.append(list(response.variable_value))
    return Solution(solutions, bound, status == solver.OPTIMAL)


def _pulp_solver(backend: Backend, seconds: float) -> Any:
    try:
        import pulp
    except ImportError:
        raise ConfigError(f"solver={backend!r} needs PuLP. Run: pip install 'pipeline-planner[pulp]'") from None
    for name in _PULP_SOLVERS[backend]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            try:
                solver = pulp.getSolver(name, msg=False, timeLimit=seconds, gapRel=TOLERANCE)
            except pulp.PulpSolverError:
                continue
        if solver.available():
            return solver
    raise ConfigError(f"PuLP cannot find {backend}. Install it with its licence, or use solver='ortools'.")


def _with_pulp(model: Model, backend: Backend, seconds: float) -> Solution:
    solver = _pulp_solver(backend, max(seconds, 0.1))
    import pulp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        program = pulp.LpProblem("plan", pulp.LpMinimize)
        kinds = ["Binary" if binary else "Continuous" for _, binary in model.variables]
        variables = [pulp.LpVariable(f"v{index}", 0, cat=kind) for index, kind in enumerate(kinds)]
        program += pulp.LpAffineExpression([(v, own.cost) for v, own in zip(variables, model.variables, strict=True)])
        for terms, lower, upper in model.rows:
            total = pulp.LpAffineExpression([(variables[index], value) for index, value in terms.items()])
            if not terms:
                if not lower <= 0 <= upper:
                    return Solution([], math.inf, True)
            elif lower == upper:
                program += total == lower
            else:
                program += total <= upper if math.isinf(lower) else total >= lower
        started = time.monotonic()
        try:
            program.solve(solver)
        except TypeError:
            # Where gurobi_cl writes no solution, PuLP iterates over None.
            if solver.name != "GUROBI_CMD":
                raise
    in_time = time.monotonic() - started < 0.9 * seconds
    # PuLP does not read gurobi_cl's status: it calls any solution optimal, and the lack of one "not solved".
    blind = solver.name == "GUROBI_CMD"
    # With gurobipy, a search that was cut short is "not solved" even if it has a solution.
    cut_short = solver.name == "GUROBI" and any(variable.value() is not None for variable in variables)
    if program.sol_status not in (pulp.LpSolutionOptimal, pulp.LpSolutionIntegerFeasible) and not cut_short:
        # CBC also calls a model infeasible when its time runs out during preprocessing.
        proved = (blind or program.status == pulp.LpStatusInfeasible) and in_time
        return Solution([], math.inf if proved else -math.inf, proved)
    # PuLP passes on no bound from a search that was cut short.
    finished = program.sol_status == pulp.LpSolutionOptimal and (in_time or not blind)
    bound = pulp.value(program.objective) or 0.0 if finished else -math.inf
    return Solution([[variable.value() or 0.0 for variable in variables]], bound, finished)
