import pytest
import torch
from torch import nn

import planner
from planner import PlannerWarning, WorkerError
from planner.driver.command_queue import CommandQueue
from planner.profiling import cache, devices, proof
from planner.protocol.job_messages import AddLayer, MeasureSpeed
from tests.support import extras, tiny
from tests.support.parity import adamw, assert_same, compare, hand_plan, sgd
from tests.support.tiny import Custom, numbers
from tests.support.workers import Worker, cluster_of


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """The layers that workers are asked to measure. Devices report the speeds in `measured.speeds`."""

    class Seen(list):
        speeds = {"w0": 1e9, "w1": 1e9, "w2": 1e9}  # noqa: RUF012

    seen, ask = Seen(), CommandQueue.ask_one

    def spy(self, questions):
        seen.extend(question for question in questions.values() if isinstance(question, AddLayer))
        answers = ask(self, questions)
        return {
            name: seen.speeds[name] if questions[name] == MeasureSpeed() else answer for name, answer in answers.items()
        }

    monkeypatch.setattr(CommandQueue, "ask_one", spy)
    monkeypatch.setenv("PLANNER_CACHE_DIR", str(tmp_path))
    return seen


def blocks(count):
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(count)))


def test_figures_of_a_known_model(cluster):
    model, x = blocks(3), torch.ones(4, 32)
    profile = planner.profile(model, x, cluster=cluster(2, kind="board"), optimizer=adamw(model.parameters()))
    assert [layer.name for layer in profile.layers] == ["0.0", "1.0", "2.0"]
    assert {(layer.parameter_bytes, layer.output_bytes_per_sample) for layer in profile.layers[:2]} == {
        (33 * 32 * 4, 128)
    }
    # A tanh saves its output, which is also the input that the next layer saves.
    assert [layer.saved_bytes_per_sample for layer in profile.layers] == [0, 128, 256]
    assert [(timing.kind, timing.microbatch_size) for timing in profile.timings] == [
        ("board", size) for size in (1, 2, 4)
    ]
    assert all(min(t.forward_s + t.backward_s + t.optimizer_s + t.temporary_bytes) > 0 for t in profile.timings)
    assert profile.optimizer_state_ratio == pytest.approx(2, abs=0.01)
    assert all(device.free_memory_bytes > 0 for device in profile.devices)
    assert {("w0", "w1"), ("w1", "w0"), (None, "w0")} <= {(link.source, link.target) for link in profile.links}
    assert planner.Profile.load(profile.model_dump(mode="json")) == profile


def test_a_convolutions_temporary_memory_has_its_new_gradient_and_the_kernels_copy(cluster):
    model = nn.Conv2d(256, 256, 3)
    profile = planner.profile(model, torch.ones(1, 256, 3, 3), None, cluster(1), optimizer=sgd(model.parameters()))
    assert profile.timings[0].temporary_bytes[0] / model.weight.nbytes == pytest.approx(2, abs=0.1)


def test_a_profile_keeps_its_calls_per_step(cluster):
    arguments = blocks(1), torch.ones(4, 32), None, cluster(1)
    plain = planner.profile(*arguments, microbatch_size=2)
    accumulating = planner.profile(*arguments, microbatch_size=2, calls_per_step=3)
    assert (plain.calls_per_step, accumulating.calls_per_step) == (1, 3)
    assert planner.solve(accumulating, cluster(1)).profile.calls_per_step == 3


def test_identical_layers_are_measured_once_and_cached(cluster, measured):
    def count(model, **options):
        measured.clear()
        planner.profile(
            model,
            torch.ones(4, 32),
            cluster=cluster(1),
            optimizer=sgd(model.parameters()),
            microbatch_size=2,
            **options,
        )
        return len(measured)

    assert count(blocks(12)) == 2  # The first has no gradient to pass back.
    assert count(blocks(3)) == 0
    assert count(blocks(3), refresh=True) == 2
    measured.speeds["w0"] /= 2
    assert count(blocks(3)) == 2
    with torch.autocast("cpu"):
        assert count(blocks(3)) == 2


def test_a_damaged_cache_entry_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANNER_CACHE_DIR", str(tmp_path))
    layers = cache.LayerCache("cpu", 1.0, refresh=False)
    layers.put("key", {"forward_s": 1})
    assert layers.get("key") == {"forward_s": 1}
    assert cache.LayerCache("gpu", 1.0, refresh=False).get("key") is None
    [path] = tmp_path.rglob("*.json")
    path.write_text('[{"speed": 1, "figures": 3}]')
    assert layers.get("key") is None


def test_devices_are_one_kind_only_if_they_measure_alike(cluster, measured):
    measured.speeds["w2"] /= 3
    found = planner.profile(blocks(1), torch.ones(1, 32), cluster=cluster()).devices
    assert found[0].kind == found[1].kind != found[2].kind
    assert devices.alike(1, 1.1)


def test_a_layer_too_large_for_the_device_is_recorded_and_the_rest_measured(cluster, monkeypatch):
    monkeypatch.setattr("planner.profiling.layers.Layers.estimated_bytes", lambda self, index, *_: 2**60 * (index == 1))
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 6), nn.Linear(6, 7))
    with pytest.warns(PlannerWarning, match="cannot run layer 1.*more memory"):
        [timing] = planner.profile(model, torch.ones(1, 4), cluster=cluster(1), refresh=True).timings
    assert timing.unfit == (1,)
    assert timing.forward_s[2] > 0


def test_an_unlike_worker_must_prove_its_layers(cluster, key, workers, monkeypatch):
    monkeypatch.setattr(proof, "is_foreign", lambda *_: True)
    monkeypatch.setattr("planner.frontend.guarded_graph.is_foreign", lambda *_: True)
    x = numbers(4, 4)

    def build():
        torch.manual_seed(0)
        return Custom(lambda m, x: m.c(m.b(m.a(x)) + 0) * extras.unreliable(m.d(x)), d=nn.Linear(4, 4))

    def loop(model, optimizer):
        model(x).sum().backward()
        optimizer.step()

    with Worker(key, env={"UNRELIABLE_FACTOR": "1.1"}) as odd:
        machines = cluster_of([workers[0], odd])
        machines["devices"] = [device | {"kind": device["name"]} for device in machines["devices"]]
        pipe, told = compare(build(), loop, machines, stages=2)
        assert pipe.plan.devices == ("w1", "w0")
        assert ["w1 cannot run layer d" in message for message in told] == [True]

        model = build()
        plan = hand_plan(model, (x,), cluster_of([workers[0], odd]), tiny.CHAIN[:2])
        with (
            planner.parallelize(model, sgd(model.parameters()), cluster_of([workers[0], odd]), plan=plan),
            pytest.raises(WorkerError, match=r"w1 .* cannot be trusted with layer d: it computes otherwise"),
        ):
            model(x)
        assert_same(model.state_dict(), build().state_dict(), 0)
