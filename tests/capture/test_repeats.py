"""An export that reuses what it found for like operators gives the trace that it gives without."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from planner import CaptureError
from planner.capture import repeats
from planner.capture.branches import trace_branches
from planner.capture.call import call_of
from planner.capture.capture import capture
from tests.support.tiny import numbers


def attends(block, x):
    heads = block.linear(x).unflatten(-1, (2, -1)).transpose(1, 2)
    left, right = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(x.shape).chunk(2, -1)
    return x + torch.cat([-right, left], -1).to(x.dtype).contiguous()


def writes_through_views(block, x):
    result, hidden = torch.zeros_like(x), block.linear(x)
    result[:, 1:].add_(hidden[:, :-1])
    hidden.relu_().unsqueeze_(0)
    return result * (2 if result.requires_grad else 3) + hidden[0] + hidden.detach()[0]


def changes_modes(block, x):
    with torch.no_grad():
        scale = block.linear(x)
    with torch.autocast("cpu", torch.bfloat16, enabled=block.number % 2 == 1):
        return block.linear(x).float() * scale + block.linear(x.detach())


def selects_by_value(block, x):
    return block.linear(x) + x[x > 0].sum() + x.max(1).values[:, None] * torch.tensor(float(block.number))


def differs(block, x):
    hidden = F.dropout(block.linear(x), 0.5 * (block.number == 2)).roll(block.number, 1)
    return x + hidden[..., :1] + hidden.sum(block.number % 2 + 1, keepdim=True) + torch.cat([torch.tensor([]), x], 1)


def calls_alike(block, x):
    """Each pair of calls differs only in something that the operators of the first do not show."""
    hidden, other = block.linear(x), x.tanh().requires_grad_()
    zeros = (hidden * 0.0 + hidden * -0.0).contiguous(), hidden * hidden, hidden * other
    free = torch.zeros_like(x, requires_grad=True)
    rows = hidden[0, 1].sum() + hidden[[0, 1]].sum() + hidden[:, None, : x.shape[1] - 1, ..., 1:3].sum()
    return sum(zeros) + free * (2 if free.requires_grad else 3) + rows + other * (2 if other.requires_grad else 3)


def reshapes_in_place(block, x):
    hidden = block.linear(x).to(x.dtype)
    turned = hidden.transpose(1, 2)
    turned.transpose_(1, 2)
    return hidden.unsqueeze_(0)[0] + turned


class Block(nn.Module):
    def __init__(self, number, function):
        super().__init__()
        self.linear, self.number, self.function = nn.Linear(4, 4), number, function
        self.linear.requires_grad_(number != 1)

    def forward(self, x):
        return self.function(self, x)


def stack(function, count=4):
    return nn.Sequential(*(Block(number, function) for number in range(count)))


def traced(model, *args):
    """All of a trace, with its storages numbered in order."""
    trace, storages = trace_branches(call_of(model, model.forward, args, {}), symbolic_len=False), {}
    values = {
        name: (value.shape, value.dtype, value.source, [storages.setdefault(s, name) for s in value.storages])
        for name, value in trace.values.items()
    }
    values = {name: (*value[:3], sorted(value[3])) for name, value in values.items()}
    return trace.nodes, trace.interface, trace.sizes, trace.outputs, [*trace.writes], values


@pytest.fixture
def repeated(monkeypatch):
    """The nodes that were made from what was known."""
    nodes, plain = [], repeats.RepeatedOperators._repeat

    def repeat(self, step, *others):
        nodes.append(step.operator)
        return plain(self, step, *others)

    monkeypatch.setattr(repeats.RepeatedOperators, "_repeat", repeat)
    return nodes


@pytest.mark.parametrize(
    "function",
    [attends, writes_through_views, changes_modes, selects_by_value, differs, calls_alike, reshapes_in_place],
)
def test_the_trace_is_the_same_without_reuse(function, repeated, monkeypatch):
    model, x = stack(function), numbers(3, 5, 4).float()
    traced(model, x)
    assert len(repeated) > 5
    monkeypatch.undo()  # The line that counts would be taken for the user's.
    reusing = traced(model, x)
    monkeypatch.setattr(repeats, "_node_name", lambda _: None)
    assert repr(reusing[0]) == repr((plain := traced(model, x))[0])  # -0.0 equals 0.0.
    assert reusing == plain


def test_further_blocks_work_nothing_out(repeated):
    def worked_out(count):
        repeated.clear()
        return len(traced(stack(attends, count), numbers(3, 5, 4).float())[0]) - len(repeated)

    assert worked_out(6) - worked_out(3) == 3 * 2  # Taking a chunk from its list is a node too.


def test_further_blocks_call_no_operator(monkeypatch):
    calls, plain = [], repeats.RepeatedOperators._result
    monkeypatch.setattr(repeats.RepeatedOperators, "_result", lambda *args: calls.append(args[3]) or plain(*args))

    def operators(count):
        calls.clear()
        traced(stack(attends, count), numbers(3, 5, 4).float())
        return len(calls)

    assert operators(6) == operators(3) > 5


def test_a_mode_of_the_scripts_hears_of_every_function():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += func is torch.tanh
            return func(*args, **(kwargs or {}))

    with Counting() as mode:
        traced(stack(lambda block, x: torch.tanh(x)), numbers(3, 4).float())
    assert mode.calls == 4


def test_a_forward_that_differentiates_is_exported_without_reuse(monkeypatch):
    class Forces(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = stack(lambda block, x: block.linear(x).tanh())

        def forward(self, x):
            x = x.clone().requires_grad_()
            return torch.autograd.grad(self.blocks(x).sum(), x, create_graph=True)[0]

    def outcome():
        try:
            return traced(model, numbers(3, 4).float())
        except CaptureError as error:
            return re.sub(r"0x\w+|\d{9,}", "an address", str(error))

    model = Forces()
    reusing = outcome()
    monkeypatch.setattr(repeats, "_node_name", lambda _: None)
    assert reusing == outcome()


def test_a_custom_backward_is_found_behind_repeated_operators():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def function(block, x):
        return block.linear(
            vars(torch._C._FunctionBase)["apply"].__get__(None, Reversed)(x) if block.number == 2 else x
        )

    with pytest.raises(CaptureError, match="custom backward"):
        traced(stack(function), numbers(3, 4).float())


@torch.no_grad()
def test_the_layers_of_a_cache_share_their_sizes_under_guards():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x, cache):
            return [torch.cat([layer, self.linear(x)], 1) for layer in cache]

    model, x, cache = Cached(), numbers(3, 1, 4).float(), [numbers(3, 5, 4).float() + n for n in range(8)]
    interface = capture(call_of(model, model.forward, (x, cache), {})).chain.division.program.interface
    assert interface.batch_symbols
    assert interface.bind([(2, 1, 4), *[(2, 9, 4)] * 8]) is not None
    assert interface.bind([(2, 1, 4), *[(2, 9, 4)] * 7, (2, 8, 4)]) is None
