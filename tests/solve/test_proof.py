"""The plan and its bound against brute force over simulated plans, and the written program in another solver."""

import math

import pytest

from benchmarks.solver_problems import generated
from planner import ConfigError, InfeasibleError, Plan, solve
from planner.cli.main import main
from planner.cost.memory import with_windows
from planner.solve import prefixes, proof
from planner.solve.local_search import LocalSearch
from tests.solve.cases import even_cluster, even_profile, make_problem
from tests.solve.random_plans import fastest_s, small_problem, step_s
from tests.solve.test_folds import order, tied
from tests.solve.test_forms import chunked, frozen
from tests.support.plans import toy_cluster, toy_profile


def optimum_s(path):
    """What CBC finds, given nothing but the file."""
    pulp = pytest.importorskip("pulp")
    _, program = pulp.LpProblem.fromMPS(str(path))
    assert program.solve(pulp.getSolver("PULP_CBC_CMD", msg=False, timeLimit=60)) == pulp.LpStatusOptimal
    return pulp.value(program.objective)


@pytest.mark.parametrize("seed", [1002, 1004, 1005, 1007, 1008, 1010, 1011, 1012, 1018, 1025, 1072, 1132, 1180, 152])
def test_brute_force_beats_neither_the_bound_nor_the_plan(seed):
    profile, cluster, options = small_problem(seed)
    problem = make_problem(profile, cluster, **options)
    try:
        plan = solve(profile, cluster, **options)
    except InfeasibleError:
        assert fastest_s(problem) == math.inf
        return
    best_s = fastest_s(problem, plan.predicted.step_s)
    assert plan.solver.bound_s <= best_s * (1 + 1e-5) and plan.predicted.step_s <= best_s * 1.01
    assert plan.solver.gap == pytest.approx(1 - plan.solver.bound_s / plan.predicted.step_s)


def test_folded_plans_do_not_crowd_out_a_short_chain_of_replicas():
    profile, cluster, _ = generated(1010)
    problem = make_problem(profile, cluster)
    chain = with_windows(problem.setting, problem.layout([("d1", "d3"), ("d0", "d2")], [0, 20, 50], 1), [8, 5])
    assert solve(profile, cluster).predicted.step_s <= step_s(problem, chain) * 1.01 < math.inf


def test_the_pruning_sees_the_bubble_that_a_mix_of_plans_hides():
    """Mixing whole plans gives a bound that is 11% below this step."""
    plan = solve(*generated(16)[:2])
    assert plan.microbatch_size == 4 and plan.solver.gap < 0.03


@pytest.mark.parametrize("solver", ["ortools", "cbc"])
def test_the_program_alone_finds_a_v(solver, monkeypatch):
    pytest.importorskip("pulp")
    monkeypatch.setattr(LocalSearch, "guesses", lambda *_: [])
    monkeypatch.setattr(LocalSearch, "climb", lambda *_: None)
    assert order(solve(tied(4), even_cluster(), solver=solver)) in ("aba", "bab")
    assert order(solve(tied(4), even_cluster(memory="410MB"), solver=solver)) in ("aba", "bab")
    monkeypatch.setattr(proof.Proof, "_solve", lambda self, size: setattr(size, "stuck", True))
    assert len(solve(tied(4), even_cluster(), solver=solver).stages) < 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("case", [small_problem(1005), small_problem(1010), (chunked(0.9), toy_cluster("ab"), {})])
def test_another_solver_finds_the_bound_in_the_written_program(case, tmp_path):
    plan = solve(*case[:2], write_model=tmp_path / "plan.mps", **case[2])
    assert optimum_s(tmp_path / "plan.mps") == pytest.approx(plan.solver.bound_s, rel=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("relaxed", [False, True])
def test_the_written_rows_give_the_bound_and_no_constant_does(relaxed, tmp_path, monkeypatch):
    pulp = pytest.importorskip("pulp")
    if relaxed:
        monkeypatch.setattr(proof.Proof, "_solve", lambda self, size: setattr(size, "stuck", True))
    solver = solve(*small_problem(1072)[:2], write_model=tmp_path / "plan.mps").solver
    assert solver.gap > 0.01 and optimum_s(tmp_path / "plan.mps") == pytest.approx(solver.bound_s, rel=1e-5)
    costs = pulp.LpProblem.fromMPS(str(tmp_path / "plan.mps"))[1].objective.values()
    assert min(filter(None, costs)) > solver.bound_s * 1.01


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_stages_that_are_left_out_of_the_file_cost_only_what_was_proved_of_them(tmp_path, monkeypatch):
    case = small_problem(1010, layers=6, devices=3)[:2]
    whole_s = solve(*case, write_model=tmp_path / "plan.mps").solver.bound_s
    monkeypatch.setattr(proof, "WRITTEN", 2)
    bound_s = solve(*case, write_model=tmp_path / "plan.mps").solver.bound_s
    assert bound_s <= whole_s * (1 + 1e-5) and optimum_s(tmp_path / "plan.mps") == pytest.approx(bound_s, rel=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_pruning_that_gives_up_early_leaves_a_lower_bound_and_a_file_that_has_it(tmp_path, monkeypatch):
    case = generated(0)[:2]
    whole_s = solve(*case).solver.bound_s
    monkeypatch.setattr(prefixes, "WIDTH", 20)
    bound_s = solve(*case, write_model=tmp_path / "plan.mps").solver.bound_s
    assert bound_s < whole_s and optimum_s(tmp_path / "plan.mps") == pytest.approx(bound_s, rel=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_command_writes_the_program_and_refuses_what_it_cannot_write(tmp_path):
    toy_profile(4).save(profile := tmp_path / "profile.json")
    toy_cluster("ab").save(cluster := tmp_path / "cluster.json")

    def run(*flags):
        with pytest.raises(SystemExit) as ended:
            main(["solve", str(profile), str(cluster), *map(str, flags)])
        return ended.value.code

    assert run("--write-model", tmp_path / "a.mps", "-o", tmp_path / "plan.json") in (0, None)
    assert optimum_s(tmp_path / "a.mps") == pytest.approx(Plan.load(tmp_path / "plan.json").solver.bound_s, rel=1e-5)
    assert run("--write-model", profile) and run("--write-model", tmp_path)
    with pytest.raises(ConfigError, match="no integer program to write"):
        solve(profile, cluster, objective="bottleneck", write_model=tmp_path / "b.mps")
    assert not (tmp_path / "b.mps").exists()


@pytest.mark.parametrize(("devices", "layers"), [(6, 400), (7, 306), (8, 216)])
def test_the_refusal_to_write_a_program_has_the_true_limits(devices, layers, tmp_path):
    assert proof.has_program(make_problem(even_profile(layers), even_cluster(devices)))
    with pytest.raises(ConfigError, match=f"{layers}( layers)? on {devices}"):
        solve(even_profile(layers + 2), even_cluster(devices), write_model=tmp_path / "a.mps")


def test_a_plan_is_optimal_only_if_the_bound_covers_every_choice():
    assert solve(even_profile(), even_cluster(1)).solver.status == "optimal"
    solver = solve(frozen(toy_profile(), 1e9), toy_cluster("a")).solver
    assert (solver.gap, solver.status) == (0, "ranked") and "offloading" in solver.covers
