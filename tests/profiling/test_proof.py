"""A worker's proof sees a fault of some percent in any precision, and state that only the script has."""

import dataclasses
from unittest import mock

import pytest
import torch

import planner
from planner.profiling import proof
from planner.program.graph import Graph, Node, ref
from planner.program.model import Stage
from planner.program.settings import current_settings
from planner.protocol.job_messages import TrialLayer
from planner.worker.measuring.trial import sketch
from tests.support import extras
from tests.support.parity import hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, numbers

CPU = torch.device("cpu")


def verdict(offset, sketched):
    """That on a bf16 layer which adds `offset` and takes it away again, where a worker answers with `sketched`."""
    nodes = (
        Node(name="a", op="aten.linear.default", args=(ref("x"), ref("w"))),
        Node(name="b", op="aten.add.Tensor", args=(ref("a"), offset)),
        Node(name="y", op="aten.sub.Tensor", args=(ref("b"), offset)),
    )
    stage = Stage(graph=Graph(nodes=nodes, outputs=("y",)), receives=("x",), weights={"w": "w"}, differentiable=("x",))
    made_up = {"x": (torch.bfloat16, [8, 64]), "w": (torch.bfloat16, [64, 64])}
    layer = TrialLayer(stage, Graph(), {}, made_up, ["w"], True, None, current_settings())
    queue = mock.MagicMock(ask_one=lambda _: {"w0": sketched(layer)})
    return proof.Prover(queue).verdict("w0", layer, CPU, torch.bfloat16)


def test_bf16_hides_no_fault_of_some_percent_and_its_own_rounding_is_none():
    def faulty(layer):
        return {name: None if value is None else 1.03 * value for name, value in sketch(layer, CPU).items()}

    def in_float32(layer):
        wide = {name: (torch.float32, shape) for name, (_, shape) in layer.made_up.items()}
        return sketch(dataclasses.replace(layer, made_up=wide), CPU)

    assert "differs by 3.00%" in verdict(0.0, faulty)
    assert verdict(0.0, in_float32) is None and verdict(8.0, in_float32) is None


def test_an_operator_must_read_on_any_worker_what_it_does_in_the_script(cluster, monkeypatch):
    model, x = Custom(lambda m, x: m.c(extras.unreliable(m.b(m.a(x)))).sum()), numbers(4, 4)
    plan = hand_plan(model, (x,), cluster(), CHAIN[:2])
    with planner.parallelize(model, sgd(model.parameters()), cluster(), plan=plan):
        model(x).backward()
        monkeypatch.setenv("UNRELIABLE_FACTOR", "1.01")
        with pytest.raises(planner.WorkerError, match="computes otherwise"):
            model(x)
