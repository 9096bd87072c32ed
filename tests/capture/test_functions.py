"""A custom autograd Function, traced or called by name, gives plain PyTorch's gradients or is refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from planner import CaptureError, ConfigError
from planner.capture.call import call_of
from planner.program.graph import Graph, Named, Traced
from planner.program.interpret import Draws, Interpreter
from planner.program.render import render_module
from planner.worker.stage import LoadedStage
from tests.capture.test_capture import X, assert_exact, captured, observe, run_cut
from tests.support import functions
from tests.support.parity import assert_same
from tests.support.tiny import Custom, numbers

CPU = torch.device("cpu")


@pytest.fixture(params=[Traced, Named], ids=["traced", "named"])
def kind(request):
    return request.param


def apply_of(name, kind):
    cls = getattr(functions, name if kind is Traced else f"Named{name}")
    return lambda *args: cls.apply(*args)


def between(apply, *args):
    return Custom(lambda m, x: m.c(m.b(apply(m.a(x), *args)).tanh()))


def nodes_of(found):
    return [node for node in found.chain.trace.nodes if node.function]


def test_weights_views_several_outputs_and_writes_in_place(kind):
    reverse, product, double = (apply_of(name, kind) for name in ("Reversed", "Product", "Doubled"))

    def forward(m, x):
        base = m.a(x)
        hidden, nothing, best, size = product(reverse(base, 0.5), m.b.weight, m.b.bias)
        assert nothing is None and not size.requires_grad
        hidden = hidden * size[:, None]
        double(hidden)
        return m.c(hidden).square().mean(), best

    found = assert_exact(Custom(forward), X)
    assert [type(node.function.body) for node in nodes_of(found)] == [kind] * 3
    assert all(node.function.linear and node.draw is None for node in nodes_of(found))


def test_a_view_follows_a_later_write_to_its_base(kind):
    reverse = apply_of("Reversed", kind)

    def forward(m, x):
        base = m.a(x)
        view = reverse(base, 1.0).detach()
        base.mul_(m.b(x).detach())
        return m.c(view + base)

    assert_exact(Custom(forward), X)


def test_a_loop_over_rows_is_called_by_name_and_keeps_sizes_free():
    def forward(m, x):
        return m.c(functions.Looped.apply(m.a(x), functions.Settings(m.scale, 2), x.shape[1])[..., 2:6])

    model = Custom(forward, scale=nn.Buffer(numbers(8)))
    found, other = assert_exact(model, numbers(5, 5, 4)), numbers(7, 3, 4)
    assert_same(run_cut(model, found, [other], [], 2), observe(model, lambda: [model(other)]))


@pytest.mark.parametrize("name", ["ClippedByNorm", "Averaged", "Quantized"])
def test_what_mixes_rows_runs_whole(name, kind):
    model, x = between(apply_of(name, kind)).float(), X.float()
    found = captured(model, x, options={"skip": "it is too large"})
    assert not found.chain.division.program.interface.batch_symbols
    assert f"{name}` in" in found.notes[-1] and "test_functions.py" in found.notes[-1]
    assert_same(run_cut(model, found, [x], [], 2), observe(model, lambda: [model(x)]), 1e-6)


def test_a_backward_that_is_not_linear_waits_for_the_real_gradient(kind):
    clamp = apply_of("Clamped", kind)
    found = assert_exact(Custom(lambda m, x: m.c(clamp(m.b(x))).square().mean()), X)
    assert found.chain.division.program.loss is None and nodes_of(found)[0].function.writes_gradients
    on_a_weight = captured(Custom(lambda m, x: m.c(m.a(x) @ clamp(m.b.weight))), X)
    assert not on_a_weight.chain.division.program.interface.batch_symbols


def test_a_recomputation_draws_the_same_and_micro_batches_do_not(kind):
    drop = apply_of("Dropped", kind)
    model, x = Custom(lambda m, x: drop(x)), numbers(6, 40).requires_grad_()
    [stage] = captured(model, x).chain.program([]).stages
    loaded, masks = LoadedStage(stage, {}, None, CPU), []
    for microbatch in range(2):
        outputs, activation = loaded.forward({"input_0": x}, {}, Draws(1, microbatch), train=True, recompute=True)
        [(name, output)] = outputs.items()
        masks.append(output != 0)
        assert_same(loaded.backward(activation, [(name, torch.ones_like(x))])["input_0"], masks[-1].double())
    assert not torch.equal(*masks)


def test_autocast_holds_in_the_forward_alone(kind):
    product = apply_of("Product", kind)
    model, x = Custom(lambda m, x: m.c(product(m.a(x).float(), m.b.weight)[0])).float(), X.float()
    with torch.autocast("cpu", torch.bfloat16):
        found, output = captured(model, x), model(x)
    assert found.chain.division.program.interface.batch_symbols
    assert_same(run_cut(model, found, [x], [], 6), observe(model, lambda: [output]), 0)


class Choosy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2 if second is None else second * 3


def test_a_backward_that_asks_for_none_gets_it():
    found = assert_exact(between(lambda x: Choosy.apply(x)[0]), X)
    assert type(nodes_of(found)[0].function.body) is Named


@torch.library.custom_op("planner_tests::capped", mutates_args=())
def capped(x: torch.Tensor) -> torch.Tensor:
    return x / (x.abs().max() / 10).clamp(min=1)


capped.register_fake(lambda x: torch.empty_like(x))
capped.register_autograd(lambda ctx, gradient: gradient)


def test_an_operator_that_mixes_rows_only_when_they_are_large_runs_whole():
    found = captured(between(capped), X)
    assert not found.chain.division.program.interface.batch_symbols and "`capped`" in found.notes[0]


@torch.library.custom_op("planner_tests::guarded", mutates_args=())
def guarded(x: torch.Tensor, way: str) -> torch.Tensor:
    """All ways but the first mix rows, and only for numbers that no trial has."""
    if way == "by row":
        return F.softmax(x / (x.abs().amax(-1, keepdim=True) / 1e9).clamp(min=1), -1) @ torch.eye(4, dtype=x.dtype)
    if way == "by a branch":
        return x - x.mean(0) if x[0, 0] > 1e9 else x.clone()
    if way == "in NumPy":
        return x / max(1, x.detach().numpy().max() / 1e9)
    return x / (x.abs().max() / 1e9).clamp(min=1)


guarded.register_fake(lambda x, way: torch.empty_like(x))
guarded.register_autograd(lambda ctx, gradient: (gradient, None))


@pytest.mark.parametrize("way", ["by row", "by a branch", "in NumPy", "by a maximum"])
def test_rows_are_split_only_if_the_inside_of_an_operator_keeps_them_apart(way):
    found = captured(between(guarded, way), X)
    assert bool(found.chain.division.program.interface.batch_symbols) == (way == "by row")


def test_a_weights_gradient_must_be_a_sum_over_the_rows(kind):
    apply = apply_of("Damped", kind)
    found = captured(Custom(lambda m, x: m.c(apply(m.a(x), m.b.bias))), X)
    assert not found.chain.division.program.interface.batch_symbols and "Damped`" in found.notes[0]


def test_python_state_is_watched_and_must_be_the_workers_too(kind, monkeypatch):
    model = between(apply_of("Sloped", kind))
    found = captured(model, X)
    watch = call_of(model, model.forward, (X,), {}).watch(found.chain.trace.outside)
    monkeypatch.setattr(functions, "SLOPE", 3.0)
    assert "SLOPE" in watch.change()
    if kind is Named:
        with pytest.raises(ConfigError, match=r"SLOPE`, which is 2.0 in the script and 3.0 on this worker"):
            Interpreter(Graph(nodes=tuple(nodes_of(found))), CPU)


class Local(torch.autograd.Function):
    __module__ = "__main__"
    forward = staticmethod(lambda ctx, x: x if x.sum() > 0 else -x)
    backward = staticmethod(lambda ctx, gradient: gradient)


REFUSED = {
    "a write to a buffer": (lambda m, x: functions.Tracking.apply(m.a(x), m.total), "Tracking.*mark_dirty"),
    "the same by name": (lambda m, x: functions.NamedTracking.apply(m.a(x), m.total), "Tracking.*mark_dirty"),
    "a backward that collects": (lambda m, x: functions.Collecting.apply(m.a(x)), "SEEN"),
    "Python's random": (lambda m, x: functions.Jittered.apply(m.a(x)), "random|does not compute"),
    "a size from the data": (lambda m, x: functions.Positive.apply(m.a(x)), "Positive.*does not follow"),
    "a function as an argument": (lambda m, x: functions.NamedReversed.apply(m.a(x), print), "takes a builtin"),
    "a branch in the script": (lambda m, x: Local.apply(m.a(x)), r"test_functions.py:\d+.*branches.*can import"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    forward, message = REFUSED[name]
    for skip in (None, "it is too large"):
        model = Custom(forward, total=nn.Buffer(torch.zeros(1)))
        with pytest.raises(CaptureError, match=f"(?s){message}"):
            captured(model, X, options={"skip": skip})
        assert (model.total.item(), functions.SEEN) == (0, [])


def test_a_worker_calls_only_functions_of_allowed_packages_and_checks_their_outputs():
    [node] = nodes_of(captured(between(apply_of("Reversed", Named), 1.0), X))

    def run(may_import=lambda module: module.startswith("tests"), name="NamedReversed", **changes):
        body = node.function.body.model_copy(update=changes)
        edited = node.replace(function=node.function.model_copy(update={"name": name, "body": body}))
        graph = Graph.model_validate_json(Graph(nodes=(edited,), outputs=(node.name,)).model_dump_json())
        return Interpreter(graph, CPU, may_import).run({node.reads[0]: X})[node.name]

    assert_same(run(), [X])
    for message, changes in {
        "--allow-import tests": {"may_import": lambda module: False},
        "is no autograd Function": {"name": "Settings"},
        "defines no class by_name": {"name": "by_name"},
        "defines no class Function": {"name": "Function"},
        "--allow-import subprocess": {"arguments": [{"record": ["subprocess", "Popen", {"dict": []}]}]},
        "more than data": {"arguments": [{"record": [functions.__name__, "Reversed", {"dict": []}]}]},
        "where its capture expects": {"outputs": (None,)},
    }.items():
        with pytest.raises(ConfigError, match=message):
            run(**changes)


def test_the_rendering_runs(kind):
    [node] = nodes_of(captured(between(apply_of("Reversed", kind), 2.0), X))
    scope, x = {}, X.clone().requires_grad_()
    exec(render_module("", {"forward": Graph(nodes=(node,), outputs=(node.name,))}, {}), scope)
    scope["forward"](device=CPU, **{node.reads[0]: x})[node.name][0].sum().backward()
    assert_same(x.grad, torch.full_like(x, -2))


def test_an_apply_that_was_looked_up_earlier_is_exact_or_on_torch_2_14_refused():
    model = between(functions.Reversed.apply, 0.5)
    if torch.__version__ < "2.14":
        assert len(nodes_of(captured(model, X))) == 1
    else:
        with pytest.raises(CaptureError, match=r"Write `Reversed.apply\(...\)` where it is called"):
            captured(model, X)
