"""Outputs that are not on the driver yet: large ones, which stay on the workers until they are read, and losses."""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.dlpack import to_dlpack

import planner
from planner.driver.interface import JobDriver
from planner.frontend.tensors.future import remote_future
from planner.spec.profile import GraphRewrite
from tests.support import tiny
from tests.support.device import DEVICE
from tests.support.parity import assert_same, hand_plan, sgd
from tests.support.workers import revive

pytestmark = pytest.mark.usefixtures("workers")


def long(seed):
    return tiny.words(seed, rows=4, length=4000)


def in_the_loss(output):
    (output["loss"] + output["logits"].float().square().mean()).backward()


def after_the_backward(output):
    output["loss"].backward()
    with torch.inference_mode():
        return output["logits"].argmax(-1).clone()


def written_to_after_a_conversion(output):
    logits = output["logits"]
    single, detached = logits.float(), logits.detach()
    logits.mul_(3)
    logits.sin().mean().backward()
    return single.detach().double().round(decimals=4).sum().round(), copy.deepcopy(detached)


def given_a_gradient(output):
    output["logits"].backward(torch.full(output["logits"].shape, 1e-4, dtype=torch.float64, device=DEVICE))


@pytest.mark.parametrize("use", [in_the_loss, after_the_backward, written_to_after_a_conversion])
def test_an_output_is_fetched_when_it_is_read_and_kept_from_then_on(use, same):
    lazy = []

    def loop(model, optimizer):
        found = []
        for seed in range(2):
            optimizer.zero_grad()
            output = model(**long(seed))
            lazy.append(remote_future(output["logits"]) is not None)
            found.append(use(output))
            optimizer.step()
        return found

    same(loop, tolerance=1e-7)
    assert lazy == [False, False, True, False]


def assert_loss_is_of_logits(output, seed):
    logits, labels = output["logits"][:, :-1].flatten(0, 1), long(seed)["labels"][:, 1:].flatten()
    assert_same(torch.nn.functional.cross_entropy(logits, labels), output["loss"])


@pytest.mark.parametrize("keep", [False, True])
def test_it_has_the_dropout_of_its_call_and_is_refused_only_without_any_way_back(keep, cluster, chain_plan):
    model = tiny.language(dropout=0.5)
    optimizer = sgd(model.parameters())
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan, keep_outputs=keep, recover=False):
        early, lost, late = (model(**long(seed)) for seed in range(3))
        with mock.patch.object(JobDriver, "read_kept", side_effect=AssertionError):
            assert late["logits"].float().detach().cpu().shape == (4, 4000, tiny.VOCAB)
        assert_loss_is_of_logits(early, 0)
        late["loss"].backward()
        optimizer.step()
        if keep:
            assert_loss_is_of_logits(lost, 1)
        else:
            with pytest.raises(planner.ConfigError, match=r"`logits`.*before `optimizer.step\(\)`.*keep_outputs=True"):
                lost["logits"].sum()


@pytest.mark.parametrize(
    "way", ["kept", "on replicas", "after another call", "without room", "never made", "after a fault"]
)
def test_an_output_is_read_after_the_step(way, same, cluster, chain_plan, workers):
    def loop(model, optimizer):
        for seed in range(2):
            optimizer.zero_grad()
            output = model(**long(seed))
            output["loss"].backward()
            if way == "after another call":
                model(**long(5))["loss"].backward()
            optimizer.step()
        if way == "after a fault" and remote_future(output["logits"]):
            workers[2].kill()
            revive(workers)
        logits = output["logits"].detach().clone()
        (later := model(**long(2)))["loss"].backward()
        optimizer.step()
        return logits, later["logits"].detach().clone()

    plan, room = chain_plan, contextlib.nullcontext()
    if way == "on replicas":
        plan = hand_plan(tiny.language(), tiny.words(0), cluster(), [["w0"], ["w1", "w2"]], microbatch_size=1)
    if way == "never made":
        plan = hand_plan(
            tiny.language(), tiny.words(0), cluster(), [["w0"], ["w1"]], form=GraphRewrite(chunk_loss=True)
        )
    if way == "without room":
        room = mock.patch("planner.frontend.budget.over_memory", return_value={"w2": (2, 1)})
    with room, mock.patch.object(JobDriver, "visit", autospec=True, side_effect=JobDriver.visit) as replays:
        same(loop, tolerance=1e-7, plan=plan)
    assert replays.call_count == (way not in ("kept", "on replicas"))


def assigned(tensor):
    (other := torch.zeros(1, dtype=tensor.dtype, device=tensor.device)).data = tensor
    return other


def through_an_early_import(tensor):
    try:
        return torch.from_dlpack(to_dlpack(tensor))
    except RuntimeError as error:
        assert "data pointer" in str(error)
        return tensor


ROUTES = [
    assigned,
    through_an_early_import,
    torch.from_dlpack,
    lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)),
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    torch.nn.Parameter,
    lambda tensor: tensor.new_tensor(tensor),
    lambda tensor: tensor.as_subclass(torch.Tensor),
    lambda tensor: tensor.new_empty(0).set_(tensor),
    lambda tensor: tensor.unsqueeze_(0),
    lambda tensor: torch.from_numpy(np.array(tensor.cpu())),
]


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_every_route_finds_the_real_value(same):
    def loop(model, _):
        found = [route(model(**tiny.words(0, rows=2))["loss"].detach()) + 0 for route in ROUTES]
        outputs = [model(**long(0)) for _ in range(len(ROUTES) + 1)]  # Once one is read, later calls bring theirs.
        found += [route(output["logits"].detach()).sum() for route, output in zip(ROUTES, outputs, strict=False)]
        given_a_gradient(outputs[-1])
        return [each.detach() for each in found]

    same(loop, tolerance=1e-7)
