import itertools
import subprocess
import sys

import pytest

from planner.cost.memory import memory_excess
from planner.cost.simulate import simulate
from planner.errors import ConfigError, InfeasibleError
from planner.solve import device_classes, problem
from planner.solve.search import solve
from tests.solve.cases import MB, even_cluster, even_profile, random_case


def shape(plan):
    return [("".join(stage.devices), stage.layers[1]) for stage in plan.stages]


def test_it_chooses_between_data_and_model_parallelism_and_one_device():
    assert shape(solve(even_profile(), even_cluster(bandwidth="1GB/s"))) == [("ab", 8)]
    heavy = {"parameter_bytes": 100 * MB}
    assert shape(solve(even_profile(layer=heavy), even_cluster(), stages_per_device=1)) == [("a", 4), ("b", 8)]
    alone = solve(even_profile(layer={**heavy, "output_bytes_per_sample": 100 * MB}), even_cluster())
    assert shape(alone) == [("a", 8)]
    assert "8 Mbit/s" in alone.explanation.unused["b"]


def test_it_recomputes_only_where_memory_is_short():
    profile = even_profile(4, 32, layer={"saved_bytes_per_sample": 100 * MB})
    plan = solve(profile, even_cluster(4, memory="250MB"), max_replicas=1, stages=4)
    assert [stage.recompute for stage in plan.stages] == [True, True, False, False]
    assert plan.explanation.limit.kind == "memory"


def test_it_deepens_the_warmup_for_latency():
    plan = solve(even_profile(2, 32), even_cluster(latency="3s"), max_replicas=1)
    assert plan.stages[0].warmup == 4
    assert plan.predicted.step_s == pytest.approx(plan.solver.bound_s)


def test_it_makes_room_to_hide_a_slow_link():
    """The objective's optimum has memory for two micro-batches in flight, and would mostly wait."""
    profile = even_profile(2, 64, layer={"saved_bytes_per_sample": 100 * MB})
    plan = solve(profile, even_cluster(latency="4s", memory="210MB"), max_replicas=1, stages=2)
    assert plan.stages[0].recompute and plan.stages[0].warmup
    assert plan.solver.status == "optimal" and plan.predicted.step_s > 1.1 * 65 * 3


def test_options_are_hard_constraints():
    profile, cluster = even_profile(sizes=(1, 2)), even_cluster(4, bandwidth="1GB/s")
    plan = solve(profile, cluster, stages=3, pin={"block.0": "c", -1: "a"}, exclude=["b"], recompute=True)
    assert [stage.devices for stage in plan.stages] == [("c",), ("d",), ("a",)]
    assert all(stage.recompute for stage in plan.stages)
    assert "exclude" in plan.explanation.unused["b"]
    assert solve(plan.profile, plan.cluster, **plan.options.model_dump()).stages == plan.stages
    assert shape(solve(profile, cluster, pin={"block": "d"})) == [("d", 8)]
    assert len(solve(profile, even_cluster(4, latency="99s"), use_all_devices=True).devices) == 4
    plan = solve(profile, cluster, microbatch_size=3, schedule="gpipe")
    assert (plan.microbatch_size, plan.schedule) == (3, "gpipe")
    assert solve(profile, cluster, microbatch_sizes=[8]).microbatch_size == 8


@pytest.mark.parametrize("seed", range(40, 52))
def test_a_plan_fits_beats_the_baselines_and_comes_out_the_same_again(seed):
    case = random_case(seed, layers=7, devices=4, extras=True)
    plan = solve(*case)
    assert not memory_excess(plan)
    assert simulate(plan).step_s == plan.predicted.step_s
    assert len(plan.explanation.baselines) == 4
    for baseline in plan.explanation.baselines:
        assert baseline.reason or baseline.step_s >= plan.predicted.step_s
    assert set(plan.explanation.unused) == set("abcd") - set(plan.devices)
    assert plan.solver.gap == pytest.approx(1 - plan.solver.bound_s / plan.solver.value_s, abs=1e-6)
    assert solve(*case).stages == plan.stages


@pytest.mark.parametrize("seed", range(3))
def test_with_no_time_there_is_still_a_plan_and_a_true_bound(seed):
    case = random_case(seed)
    plan = solve(*case, time_limit=1e-6)
    assert not memory_excess(plan)
    assert 0 < plan.solver.bound_s <= solve(*case).predicted.step_s * (1 + 1e-9)


@pytest.mark.parametrize(
    ("kind", "batch_size", "layer", "options"),
    [
        ("device", 16, {}, {"max_replicas": 1}),
        ("bubble", 1, {}, {"stages": 2}),
        ("link", 16, {"output_bytes_per_sample": 50 * MB}, {"stages": 2}),
        ("sync", 2, {"parameter_bytes": 50 * MB}, {"stages": 1, "use_all_devices": True}),
    ],
)
def test_it_names_the_limit(kind, batch_size, layer, options):
    assert solve(even_profile(8, batch_size, layer=layer), even_cluster(), **options).explanation.limit.kind == kind


def test_a_restricted_search_says_so(monkeypatch):
    monkeypatch.setattr(device_classes, "MANY_CLASSES", 2)
    monkeypatch.setattr(problem, "MOST_GROUPS", 2)
    monkeypatch.setattr(problem, "MOST_CUTS", 10)
    cluster = even_cluster(8)
    for at, device in enumerate(cluster["devices"]):
        device["host"] = f"host{at // 2}"
    plan = solve(even_profile(40, 32), cluster, objective="bottleneck")
    assert len(plan.devices) == 8
    assert all(words in plan.solver.covers for words in ("of a host", "from a set of", "of 39 places"))


def test_it_avoids_links_that_cannot_be_used():
    broken = [{"source": one, "target": other} for one, other in ("ab", "ad", "bd", "cd")]
    plan = solve(even_profile(9, links=broken), even_cluster(4), max_replicas=1)
    assert plan.devices[1] == "c" and "cannot connect" in plan.explanation.unused["d"]
    assert all({one, other} != {"a", "b"} for one, other in itertools.pairwise(plan.devices))


def test_a_layer_that_fits_nowhere():
    profile = even_profile(2)
    profile["layers"][1]["parameter_bytes"] = 2**30
    with pytest.raises(InfeasibleError, match=r"block.1 needs 4.0 GiB.*offers 3.0 GiB.*2.0 GiB is optimizer.*SGD"):
        solve(profile, even_cluster(memory="3GiB"))
    profile["timings"][0]["unfit"] = [0]
    with pytest.raises(InfeasibleError, match=r"No device could run layer block\.0"):
        solve(profile, even_cluster())


def test_the_memory_that_an_error_asks_for_is_enough_and_needed():
    profile = even_profile(layer={"parameter_bytes": 2**20, "saved_bytes_per_sample": 0})
    with pytest.raises(InfeasibleError, match=r"needs 16.0 MiB and offers 10.0 MiB.*give a 6.0 MiB more"):
        solve(profile, even_cluster(memory="10MiB"))
    assert solve(profile, even_cluster(memory="16MiB"))
    with pytest.raises(InfeasibleError, match=r"would fit: drop the option stages; .*give"):
        solve(profile, even_cluster(memory="16MiB"), stages=1)


def test_an_error_names_few_of_many_devices_that_are_short():
    profile = even_profile(6, layer={"parameter_bytes": 2**20, "saved_bytes_per_sample": 0})
    with pytest.raises(InfeasibleError, match=r"give \w 1.0 MiB more \(4.0 MiB\), .* and 3 others at most as much\.$"):
        solve(profile, even_cluster(6, memory="3MiB"))


@pytest.mark.parametrize(
    ("error", "options", "message"),
    [
        (InfeasibleError, {"stages": 3, "stages_per_device": 1}, "at most 2"),
        (InfeasibleError, {"stages": 9}, "at most 8"),
        (InfeasibleError, {"exclude": ["a", "b"]}, "Every device is excluded"),
        (InfeasibleError, {"stages": 1, "max_replicas": 1, "use_all_devices": True}, "Raise max_replicas to 2"),
        (InfeasibleError, {"pin": {0: "a", 1: "b", 2: "a"}, "stages_per_device": 1}, "both sides"),
        (InfeasibleError, {"pin": {0: "a", 7: "b"}, "stages": 1}, "drop the option stages; drop the option pin"),
        (ConfigError, {"pin": {"blok.1": "a"}}, "Did you mean 'block.1'"),
        (ConfigError, {"pin": {0: "z"}}, "unknown device 'z'"),
        (ConfigError, {"pin": {0: "a"}, "exclude": "a"}, "excluded"),
        (ConfigError, {"microbatch_size": 2, "microbatch_sizes": [4, 8]}, "Use one of: 4, 8"),
    ],
)
def test_requests_that_cannot_be_met(error, options, message):
    with pytest.raises(error, match=message):
        solve(even_profile(), even_cluster(), **options)


def test_a_link_with_no_figure():
    cluster = {"devices": even_cluster()["devices"]}
    with pytest.raises(ConfigError, match=r"link between a and b.*default_link"):
        solve(even_profile(), cluster)
    assert shape(solve(even_profile(), cluster, exclude="b")) == [("a", 8)]


def test_solving_prints_nothing_and_needs_no_torch():
    pytest.importorskip("pulp")
    script = (
        "import sys; from planner.solve.search import solve\n"
        f"for solver in ('ortools', 'cbc'): solve(*{random_case(1)!r}, solver=solver)\n"
        "assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout + result.stderr == ""
