"""The job follows the cluster: machines come, return and slow down, and those that stay keep what they have."""

import json

import pytest

import planner
from planner.cost.simulate import simulate
from planner.driver import drift
from planner.driver.recorder import Recorder
from planner.driver.replanning import node_prober
from planner.driver.session import Session
from planner.frontend import planning
from planner.report.scenario import Scenario
from tests.support import tiny
from tests.support.parity import adamw, assert_same, hand_plan
from tests.support.workers import until


@pytest.fixture(autouse=True)
def _look_often(monkeypatch):
    monkeypatch.setattr(node_prober, "LOOK_EVERY_S", 0.1)
    monkeypatch.setattr(node_prober, "_FIRST_PAUSE_S", 0)


class Pair:
    def __init__(self, build=tiny.language):
        self.model, self.plain = build(), build()
        self.optimizer, self._reference = adamw(self.model.parameters()), adamw(self.plain.parameters())

    def step(self):
        assert_same(tiny.train(self.model, self.optimizer, [0]), tiny.train(self.plain, self._reference, [0]), 1e-7)
        return True


def test_a_machine_is_added_is_lost_and_returns(cluster, workers, tmp_path):
    (path := tmp_path / "cluster.json").write_text(json.dumps(cluster(1)))
    pair = Pair()
    with planner.parallelize(pair.model, pair.optimizer, path, use_all_devices=True, microbatch_size=2) as pipe:
        pair.step()
        path.write_text("{")
        with pytest.warns(planner.PlannerWarning, match="as it was.*cluster.json") as told:
            until(lambda: pair.step() and len(told))
        path.write_text(json.dumps(cluster(2)))
        with pytest.warns(planner.PlannerWarning, match="taken in w1"):
            until(lambda: pair.step() and len(pipe.plan.devices) == 2, 60)
        workers[1].kill()
        with pytest.warns(planner.PlannerWarning, match="goes on, on w0"):
            pair.step()
        workers[1].start()
        with pytest.warns(planner.PlannerWarning, match="taken in w1"):
            until(lambda: pair.step() and len(pipe.plan.devices) == 2, 60)
        pair.step()
    assert_same(pair.model.state_dict(), pair.plain.state_dict(), 1e-7)


def test_survivors_keep_their_processes_and_only_the_weights_that_are_still_right(cluster, workers, monkeypatch):
    def build():
        model = tiny.language(width=128)
        model.blocks[0].requires_grad_(False)
        return model

    machines, sent, pair = cluster(1), [], Pair(build)
    machines["devices"].append({"name": "here"})
    plan = hand_plan(pair.model, tiny.words(0), machines, [["here"], ["w0"]], cuts=[3])
    gather = Session.gather

    def noting(session, requests):
        writes = (c for body in requests.values() for _, c in getattr(body, "commands", ()) if hasattr(c, "entries"))
        sent.extend(key for write in writes for key, entry in write.entries.items() if "weight" in entry)
        return gather(session, requests)

    with planner.parallelize(pair.model, pair.optimizer, machines, plan=plan) as pipe:
        pair.step()
        pid = pipe._job.driver.session.workers["here"].pid
        monkeypatch.setattr(Session, "gather", noting)
        pipe._job.checkpointer.snapshot()
        pipe._job.driver.disconnect(returns=True)
        pair.step()
        assert not sent
        workers[0].kill()
        with pytest.warns(planner.PlannerWarning, match="goes on, on here"):
            pair.step()
        assert "blocks.1.weight" in sent and "blocks.0.weight" not in sent
        assert pipe._job.driver.session.workers["here"].pid == pid
    assert_same(pair.model.state_dict(), pair.plain.state_dict())


def test_a_device_that_stays_slow_is_given_less(cluster, monkeypatch):
    """The workers and the move are real. The times are simulated, since this machine's load would blur them."""
    profiles, slowdowns, measure = [], {}, planning.measure_target

    def a_second_for_each_layer(timing):
        seconds = {"forward_s": 0.5, "backward_s": 0.5, "weight_s": 0.0, "optimizer_s": 0.0}
        return timing.model_copy(update={name: (s,) * len(timing.forward_s) for name, s in seconds.items()})

    def even_profile(*args, **kwargs):
        profiles.append(measure(*args, **kwargs).retimed(lambda timings: list(map(a_second_for_each_layer, timings))))
        return profiles[0]

    def timeline(_):
        return simulate(Scenario.of(profiles[0], pipe.plan.cluster).with_slowdowns(slowdowns).holding(pipe.plan))

    def layers_of_w1_after(steps):
        for _ in range(steps):
            pair.step()
        return sum(end - start for stage in pipe.plan.stages if "w1" in stage.devices for start, end in [stage.layers])

    monkeypatch.setattr(drift, "LOOK_EVERY_S", 0)
    monkeypatch.setattr(planning, "measure_target", even_profile)
    monkeypatch.setattr(Recorder, "timeline", timeline)
    pair, options = Pair(), {"max_replicas": 1, "microbatch_size": 1, "stages_per_device": 1, "stages": 2}
    with planner.parallelize(pair.model, pair.optimizer, cluster(2), **options) as pipe:
        before = layers_of_w1_after(7)  # A plan's first steps correct it without a word.
        slowdowns["w1"] = 10
        with pytest.warns(planner.PlannerWarning, match="device w1.*given less"):
            assert layers_of_w1_after(drift.LOOKS + 7) < before
