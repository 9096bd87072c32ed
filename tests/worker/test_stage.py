import pytest
import torch

from planner.program.interpret import Draws
from planner.program.model import Stage
from planner.worker.stage import LoadedStage


def node(name, op, *args):
    return {"name": name, "op": f"aten.{op}", "args": [{"ref": arg} if isinstance(arg, str) else arg for arg in args]}


@pytest.mark.parametrize(("summed", "old_torch"), [(False, False), (True, False), (False, True)])
def test_a_weights_gradient_shares_no_memory_with_one_that_is_still_to_be_sent(summed, old_torch, monkeypatch):
    if old_torch:
        monkeypatch.delattr(torch._C, "_storage_Use_Count")
    nodes = [node("a", "add.Tensor", "w", 1), node("b", "view.default", "x", [1, 4])]
    graph = {"nodes": [*nodes, node("c", "add.Tensor", "a", "b"), node("y", "neg.default", "c")], "outputs": ["y"]}
    ends = {"receives": ["x"], "sends": ["y"], "differentiable": ["x"], "weights": {"w": "w"}}
    stage = LoadedStage(Stage.model_validate({"graph": graph} | ends), {}, None, torch.device("cpu"))
    weight, sent = torch.zeros(1, 4, requires_grad=True), []
    for _ in range(2):
        _, activation = stage.forward({"x": torch.zeros(4)}, {"w": weight}, Draws(0, 0), train=True)
        sent.append(stage.backward(activation, [("y", torch.ones(1, 4))], summed_meanwhile=summed)["x"])
    assert (torch.cat(sent).unique().tolist(), weight.grad.unique().tolist()) == ([-1], [-2])


def test_a_stage_infers_what_its_forward_gives_unless_it_changes_a_weight():
    def loaded(op, **fields):
        graph = {"nodes": [node("y", op, "w", "x"), node("v", "t.default", "w")], "outputs": ["y", "v"]}
        stage = Stage.model_validate({"graph": graph, "weights": {"w": "w"}} | fields)
        return LoadedStage(stage, {}, None, torch.device("cpu"))

    stage, given = (
        loaded("mul.Tensor"),
        ({"x": torch.arange(4.0)}, {"w": torch.ones(2, 4).requires_grad_()}, Draws(0, 0)),
    )
    outputs = stage.infer(*given)
    torch.testing.assert_close(outputs, stage.forward(*given, train=False)[0], rtol=0, atol=0)
    assert not any(each.requires_grad for each in outputs.values())
    assert stage.only_computes and not loaded("mul_.Tensor", overwrites=["w"]).only_computes
