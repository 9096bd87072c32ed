"""Runs one loop on a plain model and on a pipeline, and compares everything tensor by tensor."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import torch

import planner
from planner.driver.placement import Placement
from planner.frontend.api import target_to_estimate
from planner.profiling.profiler import unmeasured
from planner.spec.plan import Plan, PlannedStage, Predicted, SolverResult
from planner.spec.profile import Offloaded, Timing
from tests.support.plans import plan_memory

sgd = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)
adamw = functools.partial(torch.optim.AdamW, lr=0.01)


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_training(pair, other, tolerance=1e-9):
    (model, optimizer), (plain, plain_optimizer) = pair, other
    assert_same(model.state_dict(), plain.state_dict(), tolerance)
    assert_same(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"], tolerance)
    assert_same(grads(model), grads(plain), tolerance)


def grads(model):
    return {name: None if p.grad is None else p.grad.clone().to_dense() for name, p in model.named_parameters()}


def hand_plan(
    model,
    args,
    cluster,
    groups,
    *,
    microbatch_size=2,
    schedule="1f1b",
    cuts=None,
    form=None,
    offloaded=(),
    **stage_fields,
):
    """A plan with these groups of devices as its stages, made without measuring anything. `offloaded` has shares."""
    args, kwargs = ((), args) if isinstance(args, dict) else (args, {})
    target = target_to_estimate(model, args, kwargs, sgd(model.parameters()))
    _, profile = unmeasured(target, form)
    resting = {name: Offloaded(share=offloaded[name], state_ratio=2, host_bytes_per_s=1e9) for name in offloaded}
    count = len(profile.layers)
    ones = (1e-3,) * count
    timing = Timing(kind="any", microbatch_size=microbatch_size, forward_s=ones, backward_s=ones)
    bounds = [0, *(cuts or [count * index // len(groups) for index in range(1, len(groups))]), count]
    return Plan(
        microbatch_size=microbatch_size,
        schedule=schedule,
        stages=[
            PlannedStage(devices=group, layers=bounds[i : i + 2], **stage_fields) for i, group in enumerate(groups)
        ],
        predicted=Predicted(step_s=1, memory_bytes={}),
        solver=SolverResult(status="edited", gap=0, seconds=0),
        profile=profile.model_copy(update={"timings": (timing,), "offloaded": resting}),
        cluster=planner.Cluster.load(cluster | {"default_link": {"bandwidth": "1Gbit/s", "latency": "0.1ms"}}),
    )


def merging(plan, calls_per_step=8):
    """A plan that was made for calls of one row, as if its profile had said to merge them into its micro-batches."""
    profile = plan.profile.model_copy(update={"calls_alike": True, "calls_per_step": calls_per_step})
    return plan.model_copy(update={"profile": profile})


def tight(plan, factor=1.1):
    """The plan, as if its devices had only so many times the memory that it needs. The cluster has more."""
    cap = {"memory_bytes": int(factor * max(plan_memory(plan).values()))}
    devices = tuple(device.model_copy(update=cap) for device in plan.cluster.devices)
    return plan.model_copy(update={"cluster": plan.cluster.model_copy(update={"devices": devices})})


@contextlib.contextmanager
def shipped_weights():
    """Gives a set that gains the name of each weight that the block puts on a worker."""
    shipped, place = set(), Placement.place

    def noting(self, wanted, source):
        place(self, wanted, source)
        shipped.update(self.held)

    with mock.patch.object(Placement, "place", noting):
        yield shipped


def compare(model, loop, cluster, *, optimizer=sgd, tolerance=1e-9, plain_loop=None, on_driver=(), **options):
    """`loop(model, optimizer)` may return values, which must agree too. Returns the pipeline and its warnings.

    Each parameter that trains must reach the workers, but for those whose names start with one of `on_driver`.
    """
    plain = copy.deepcopy(model)
    pair, other = (model, optimizer(model.parameters())), (plain, optimizer(plain.parameters()))
    torch.manual_seed(1)
    expected = (plain_loop or loop)(*other)
    before = dict(model.named_parameters())
    trained = {
        name
        for name, parameter in plain.named_parameters()
        if parameter.grad is not None or name not in before or not torch.equal(parameter, before[name])
    }
    del before
    with warnings.catch_warnings(record=True) as caught, shipped_weights() as shipped:
        warnings.simplefilter("always", planner.PlannerWarning)
        with planner.parallelize(*pair, cluster, **options) as pipe:
            torch.manual_seed(1)
            actual = loop(*pair)
            assert_same(actual, expected, tolerance)
            assert_same_training(pair, other, tolerance)
    assert shipped, "No weight reached the workers."
    assert trained - shipped == {name for name in trained if name.startswith(on_driver)}, trained - shipped
    assert all(type(p) is torch.nn.Parameter for p in model.parameters())
    assert_same_training(pair, other, tolerance)
    return pipe, [str(warning.message) for warning in caught if warning.category is planner.PlannerWarning]
