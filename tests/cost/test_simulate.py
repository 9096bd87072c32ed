import json

import pytest

from planner.cost.correction import corrected, predicted_anew
from planner.cost.layout import Layout, Setting
from planner.cost.links import link_lookup
from planner.cost.objective import layout_value
from planner.cost.simulate import rescore, simulate
from planner.errors import ConfigError
from planner.report.wording import proof
from planner.solve.search import solve
from tests.cost.plans import written
from tests.solve.cases import MB, even_cluster, even_profile


def value(plan):
    return layout_value(Setting(plan.profile, plan.cluster), Layout.of(plan), "step")


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize(("stages", "microbatches"), [(1, 5), (2, 1), (4, 2), (4, 8), (8, 13)])
def test_an_even_pipeline_has_its_closed_form(schedule, stages, microbatches):
    cuts = [("abcdefgh"[at], (at + 1) * 8 // stages) for at in range(stages)]
    plan = written(even_profile(8, microbatches), even_cluster(8), *cuts, schedule=schedule)
    closed_s = (microbatches + stages - 1) * 3 * 8 / stages
    assert simulate(plan).step_s == pytest.approx(closed_s) == value(plan)


def test_links_add_to_the_fill_and_a_deeper_warmup_hides_them():
    profile = even_profile(2, 16, layer={"output_bytes_per_sample": MB // 2})
    cluster, closed_s = even_cluster(latency="1s"), 17 * 3 + 2 * 1.5
    assert simulate(written(profile, cluster, ("a", 1), ("b", 2), schedule="gpipe")).step_s == pytest.approx(closed_s)
    assert simulate(written(profile, cluster, ("a", 1), ("b", 2))).step_s > 1.3 * closed_s
    deeper = written(profile, cluster, ("a", 1, {"warmup": 3}), ("b", 2))
    assert simulate(deeper).step_s == pytest.approx(closed_s) == value(deeper)


def test_recomputing_repeats_the_forward_and_a_short_microbatch_is_quicker():
    assert simulate(written(even_profile(1, 4), even_cluster(1), ("a", 1, {"recompute": True}))).step_s == 16
    assert simulate(written(even_profile(1, 7), even_cluster(1), ("a", 1), microbatch_size=4)).step_s == 21


@pytest.mark.parametrize(("size", "forward_s"), [(1, 2.5), (3, 3.5), (8, 8)])
def test_sizes_that_were_not_profiled(size, forward_s):
    profile = even_profile(1, size, sizes=(2, 4), mode="inference")
    profile["timings"][0]["forward_s"] = [3]
    assert simulate(written(profile, even_cluster(1), ("a", 1), microbatch_size=size)).step_s == forward_s


def test_unlike_replicas_share_the_work_then_sum_their_gradients():
    cluster = even_cluster()
    cluster["devices"] = [{"name": "a", "kind": "fast"}, {"name": "b", "kind": "slow"}]
    plan = written(even_profile(1, 8, speeds={"fast": 3, "slow": 1}), cluster, ("ab", 1, {"shares": [3, 1]}))
    assert simulate(plan).step_s == pytest.approx(6 + 1) == value(plan)


def test_the_sum_overlaps_the_last_backward():
    plan = written(even_profile(4, 2, layer={"parameter_bytes": 10 * MB}), even_cluster(bandwidth="10MB/s"), ("ab", 4))
    assert simulate(plan).step_s == pytest.approx(12 + 1)


def test_a_tied_weight_is_summed_only_when_stages_share_it():
    profile = even_profile(2, 1, shared_weights=[{"name": "w", "bytes": MB, "layers": [0, 1]}])
    profile["timings"][0]["optimizer_s"] = [0.5, 0.5]
    assert simulate(written(profile, even_cluster(), ("a", 2))).step_s == 6.5
    split = written(profile, even_cluster(), ("a", 1), ("b", 2))
    assert simulate(split).step_s == pytest.approx(7.5) == value(split)


def test_devices_of_a_host_share_its_interface():
    profile, cluster = (
        even_profile(2, 32, layer={"output_bytes_per_sample": 10 * MB}, mode="inference"),
        even_cluster(4),
    )
    apart_s = simulate(written(profile, cluster, ("ab", 1), ("cd", 2))).step_s
    for device, host in zip(cluster["devices"], "xxyy", strict=True):
        device["host"] = host
    assert (apart_s, simulate(written(profile, cluster, ("ab", 1), ("cd", 2))).step_s) == (162, 322)


def test_the_driver_and_the_transport_take_time():
    link = {"target": "a", "bandwidth_bytes_per_s": MB, "latency_s": 0.5, "cpu_s_per_message": 0.25}
    layer = {"input_bytes_per_sample": MB, "result_bytes_per_sample": 2 * MB}
    loss = written(even_profile(1, 1, layer=layer, links=[link], mode="inference"), even_cluster(1), ("a", 1))
    assert simulate(loss).step_s == 1.5 + 0.25 + 1 + 2.5
    outputs = written(even_profile(1, 1, layer=layer, links=[link], mode="outputs"), even_cluster(1), ("a", 1))
    assert simulate(outputs).step_s == 5.25 + 2.5 + 0.25 + 2 + 0.5


def test_a_listed_link_overrides_a_measurement_which_overrides_the_default():
    measured = [{"source": "a", "target": name, "bandwidth_bytes_per_s": 5.0, "latency_s": 1.0} for name in "bc"]
    cluster = {**even_cluster(4), "links": [{"between": ["c", "a"], "bandwidth": "7B/s"}]}
    link = link_lookup(written(even_profile(links=[*measured, {"source": "d", "target": "b"}]), cluster, ("a", 8)))
    assert [link(*pair) for pair in ("ab", "ba", "ac", "ad", "bd")] == [(1, 5), (1, 5), (1, 7), (0, MB), None]


def test_a_plan_that_cannot_run_is_refused():
    with pytest.raises(ConfigError, match="cannot connect"):
        simulate(written(even_profile(links=[{"source": "a", "target": "b"}]), even_cluster(), ("a", 4), ("b", 8)))
    with pytest.raises(ConfigError, match="default_link"):
        simulate(written(even_profile(), {"devices": even_cluster()["devices"]}, ("a", 4), ("b", 8)))
    with pytest.raises(ConfigError, match="updates buffers"):
        simulate(written(even_profile(layer={"replicable": False}), even_cluster(), ("ab", 8)))


def test_an_edited_plan_keeps_only_true_claims():
    plan = solve(even_profile(), even_cluster(), max_replicas=1, stages_per_device=1)
    data = json.loads(plan.to_json())
    assert rescore(data) == plan
    data["stages"][0]["layers"][1] = data["stages"][1]["layers"][0] = 2
    edited = rescore(data)
    assert edited.predicted.step_s == simulate(data).step_s == 150
    assert (edited.solver.status, edited.explanation) == ("edited", None)
    assert edited.solver.gap == pytest.approx(1 - 108 / 150) == rescore(edited).solver.gap
    data["profile"]["batch_size"] = 16
    assert (rescore(data).solver.bound_s, rescore(data).solver.gap) == (None, 1)


def test_a_plan_whose_timings_a_run_has_corrected_is_not_called_edited():
    plan = solve(even_profile(), even_cluster(), max_replicas=1, stages_per_device=1)
    recorded = predicted_anew(plan, corrected(plan, plan.profile, {"a": 1.2, "b": 1.2}))
    opened = rescore(json.loads(recorded.to_json()))
    assert (opened.solver.status, opened.solver.bound_s) == ("retimed", None)
    assert rescore(opened) == opened
    assert "changed after solving" not in proof(opened)


@pytest.mark.parametrize(("mode", "stages"), [("inference", [("a", 1), ("b", 2), ("c", 3)]), ("loss", [("abc", 3)])])
def test_relayed_pairs_share_the_link_of_the_driver(mode, stages):
    def step_s(relayed):
        pairs = [(None, name) for name in "abc"] + ["ab", "bc", "ac"]
        links = [{"source": s, "target": t, "bandwidth_bytes_per_s": MB, "relayed": relayed} for s, t in pairs]
        layer = {"output_bytes_per_sample": 10 * MB, "parameter_bytes": 400 * MB}
        return simulate(
            written(even_profile(3, 30, layer=layer, links=links, mode=mode), even_cluster(3), *stages)
        ).step_s

    assert step_s(True) > 1.8 * step_s(False)
