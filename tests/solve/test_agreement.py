"""Brute force and the search of chains find the same optimum of the formula."""

import itertools
import math

import numpy as np
import pytest

from planner.cost.objective import layout_value
from planner.solve import chains, relaxation
from planner.solve.graph import StageGraph
from planner.solve.labels import Labelling
from planner.solve.pricing import improve
from planner.solve.relaxation import Limits, Links, Relaxation
from tests.solve.cases import brute_force, fits, make_problem, random_case

VARIANTS = [
    {},
    {"objective": "bottleneck"},
    {"stages": 2},
    {"use_all_devices": True},
    {"schedule": "gpipe"},
    {"pin": {1: "b"}},
    {"recompute": True},
]


def relaxations(problem):
    for size in problem.sizes:
        graph = StageGraph(problem, size, math.inf, math.inf)
        if len(graph.arcs.start):
            yield Relaxation(graph, Links(graph), Limits())


def by_program(problem, width):
    """The best value that the dynamic program finds, and its bound."""
    best_s = bound_s = math.inf
    for paths in relaxations(problem):
        distances = improve(paths, np.zeros(len(paths.supply)), math.inf, math.inf)
        labelling = Labelling(paths, distances, math.inf, width)
        best_s = min([best_s, *(value_s for value_s, _ in labelling.run(math.inf))])
        assert width < 10**6 or labelling.dropped_s == math.inf
        bound_s = min(bound_s, best_s, max(labelling.dropped_s, distances.bound_s))
    return best_s, bound_s


def check(profile, cluster, **options):
    problem = make_problem(profile, cluster, **options)
    truth_s = brute_force(problem)
    assert by_program(problem, 10**6)[0] == pytest.approx(truth_s, rel=1e-9)
    assert by_program(problem, 1)[1] <= truth_s * (1 + 1e-9)
    found = chains.Search(problem)
    found.run(math.inf)
    assert found.finished and found.bound_s == pytest.approx(truth_s, rel=2e-6)
    for layout, value_s in found.candidates.items():
        assert fits(problem, layout) and problem.allows(layout)
        assert layout_value(problem.setting, layout, problem.options.objective) == pytest.approx(value_s)


@pytest.fixture
def narrow(monkeypatch):
    """Make the dynamic program too narrow to finish, so that pricing and widening must do the proof."""
    for name in ("FIRST_WIDTH", "WIDTH"):
        monkeypatch.setattr(chains, name, 1)
    monkeypatch.setattr(chains, "WIDENINGS", 8)


@pytest.mark.parametrize("seed", range(8))
def test_one_device_for_each_stage(seed):
    check(*random_case(seed), max_replicas=1, **VARIANTS[seed % len(VARIANTS)])


@pytest.mark.parametrize("seed", range(10, 17))
def test_replicas(seed, narrow):
    check(*random_case(seed), **VARIANTS[seed % len(VARIANTS)])


@pytest.mark.parametrize("seed", range(20, 34))
def test_tied_weights_shared_hosts_pools_and_measured_links(seed, narrow):
    check(*random_case(seed, layers=4, extras=True), **VARIANTS[seed % 14 // 2 * (seed % 2)])


@pytest.mark.parametrize(("seed", "how"), [(40, "bf16"), (41, "int8")])
def test_compression(seed, how, narrow):
    check(*random_case(seed, layers=4), compress=how)


def test_like_devices_are_one_class(narrow):
    profile, cluster = random_case(3, layers=4, devices=4)
    cluster["links"] = []
    cluster["devices"] = [{**cluster["devices"][0], "name": name} for name in "abcd"]
    assert make_problem(profile, cluster).classes.counts.tolist() == [4]
    check(profile, cluster, microbatch_size=1, recompute=False)


@pytest.mark.parametrize("seed", range(6))
def test_coarse_relaxations_on_two_sites_cut_off_no_optimum(seed, monkeypatch):
    """Too large for brute force, so the reference is the dynamic program with no cutoff, which uses no bound."""
    profile, cluster = random_case(seed, layers=7, devices=6, extras=seed % 2)
    pairs = [*itertools.combinations("abc", 2), *itertools.combinations("def", 2)]
    cluster["default_link"] = {"bandwidth": "1MB/s", "latency": "100ms"}
    cluster["links"] = [{"between": pair, "bandwidth": "50MB/s", "latency": "1ms"} for pair in pairs]
    problem = make_problem(profile, cluster, microbatch_size=1, max_replicas=3)
    truth_s = by_program(problem, 10**6)[0]
    monkeypatch.setattr(relaxation, "MOST_TYPES", 2)
    monkeypatch.setattr(relaxation, "MOST_CELLS", 1)
    for name, setting in {"FIRST_WIDTH": 1, "WIDTH": 4, "WIDENINGS": 8}.items():
        monkeypatch.setattr(chains, name, setting)
    search = chains.Search(problem)
    search.run(math.inf, prove=False)
    first_s = search.best_s
    search.shorten(math.inf)
    assert search.bound_s <= truth_s * (1 + 2e-6) and truth_s * (1 - 2e-6) <= search.best_s <= first_s
    search.run(math.inf)
    assert search.bound_s == pytest.approx(truth_s, rel=2e-6)
