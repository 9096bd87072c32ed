"""The first steps correct the plan."""

import pytest

import planner
from planner.cost.correction import corrected, slowdowns, telling_ratios
from planner.cost.simulate import simulate
from planner.driver.replanning import replanner, step_monitor
from planner.solve import search
from planner.spec.profile import MeasuredDevice
from tests.frontend.test_overlap import accumulate
from tests.support import extras, tiny
from tests.support.parity import adamw, assert_same


@pytest.mark.parametrize(("read", "reads_loss"), [(None, False), ("after", True)])
def test_the_loop_is_learnt_and_a_move_changes_no_result(read, reads_loss, cluster, workers, tmp_path, monkeypatch):
    solve, first = search.solve, []

    def badly_at_first(profile, machines, **options):
        """The first plan has two blocks on w0, which then turns out ten times as slow at them as w1."""
        if first:
            return solve(profile, machines, **options)
        pin = {"blocks.0": "w0", "blocks.1": "w0", "blocks.2": "w1"}
        first.append(solve(profile, machines, **options | {"pin": pin}))
        (tmp_path / str(workers[0].child.pid)).touch()
        return first[0]

    monkeypatch.setattr(search, "solve", badly_at_first)
    monkeypatch.setattr(replanner, "_STEPS_TO_COME", 10**9)  # Any gain pays for a move.
    plain, model = tiny.language(), tiny.language()
    for block in model.blocks:
        block.register_forward_hook(lambda module, inputs, output: extras.busy(output, str(tmp_path)))
    expected = accumulate(plain, adamw(plain.parameters()), rows=1, read=read, steps=7)
    optimizer = adamw(model.parameters())
    with planner.parallelize(model, optimizer, cluster(), use_all_devices=True, time_limit=2) as pipe:
        assert_same(accumulate(model, optimizer, rows=1, read=read, steps=7), expected)
        assert not step_monitor.same_placement(pipe.plan, first[0])
        assert set(pipe._job.driver.session.workers) == set(pipe.plan.devices) == {"w0", "w1", "w2"}
        assert (pipe.plan.profile.calls_per_step, pipe.plan.profile.reads_loss) == (5, reads_loss)
        assert pipe.plan.explanation.baselines and pipe.plan.solver.status != "edited"
    assert_same(model.state_dict(), plain.state_dict())


def test_a_plan_that_was_given_stays(cluster, chain_plan):
    model = tiny.language()
    optimizer = adamw(model.parameters())
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan) as pipe:
        accumulate(model, optimizer, steps=7)
        assert (pipe.plan.stages, pipe.plan.predicted) == (chain_plan.stages, chain_plan.predicted)


def test_a_corrected_profile_predicts_the_steps_that_were_seen(chain_plan):
    factors = {"w0": 1.0, "w1": 3.0, "w2": 1.5}
    devices = tuple(MeasuredDevice(name=name, kind="any") for name in factors)
    plan = chain_plan.model_copy(update={"profile": chain_plan.profile.model_copy(update={"devices": devices})})
    slow = plan.model_copy(update={"profile": corrected(plan, plan.profile, factors)})
    assert slowdowns(plan, [simulate(slow)]) == pytest.approx(factors, rel=0.04)


def test_a_device_with_next_to_no_work_is_not_taken_for_a_quick_one():
    planned = {"busy": 6.0, "idle": 0.7, "choked": 0.5}
    assert telling_ratios({"busy": 3.0, "idle": 0.03, "choked": 2.0}, planned) == {"busy": 0.5, "choked": 4}
