"""`planner launch` on scripts that export their model, or count its operations."""

import pytest

from tests.cli.test_launch_models import beside_plain

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

EXPORTS = """
from torch.export import export
from torch.jit import trace
x, y = torch.randn(4, 8), torch.randn(4, 8)
def exports():
    traced, scripted, program = trace(model, x), torch.jit.script(model), export(model, (x,))
    graph, _ = torch.jit._get_trace_graph(model, (x,))  # ONNX's older exporter.
    own = torch.no_grad()(model)(y)
    places.append(where(model))
    traced.save("traced.pt"), scripted.save("scripted.pt"), torch.export.save(program, "program.pt2")
    loaded = torch.jit.load("traced.pt"), torch.jit.load("scripted.pt"), torch.export.load("program.pt2").module()
    return own, [each(y).detach() for each in (traced, scripted, *loaded)], len(list(graph.nodes()))
model = Net().eval()
"""


def test_a_model_is_exported_before_and_after_it_has_inferred(launch):
    said, places = beside_plain(launch, EXPORTS + "result = exports(), exports()", "--model model")
    assert said.count("Parallelizing") == 1 and places == ["away"] * 2


def test_a_model_is_exported_between_steps_and_trains_on(launch):
    body = """
optimizer = torch.optim.AdamW(model.parameters())
train(lambda x, _: model(x).square().mean(), optimizer, 2)
held, first = trace(model, x), exports()
train(lambda x, _: model(x).square().mean(), optimizer, 2)
held.save("held.pt")
result = first, model.state_dict(), optimizer.state_dict()["state"], torch.jit.load("held.pt").state_dict()
"""
    assert beside_plain(launch, EXPORTS + body, "--checkpoint kept")[1] == ["away"]


def test_flops_are_counted(launch):
    body = """
from torch.utils.flop_counter import FlopCounterMode
model, result = Net(), []
for _ in range(2):
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(4, 8)).sum().backward()
    train(lambda x, _: model(x).mean(), torch.optim.SGD(model.parameters(), 0.1), 1)
    result += counter.get_total_flops(), model.a.weight.detach().clone()
"""
    beside_plain(launch, body, "--model model")


def test_a_traced_function_that_calls_the_model_is_right_or_refused(launch):
    tracing = "result = trace(lambda x: model(x) + x, x)(y)"
    said, _ = beside_plain(launch, f"{EXPORTS}model.requires_grad_(False)(x)\n{tracing}", "--model model")
    assert "Net runs in this process after all" in said
    ran = launch(f"{EXPORTS}train(lambda x, _: model(x).mean(), torch.optim.SGD(model.parameters()), 1)\n{tracing}")
    assert ran.status == 1 and "Give `torch.jit.trace` the model itself" in ran.err
