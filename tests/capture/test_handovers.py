"""Code that computes otherwise for a trace is found without a branch, and though no row of the comparison shows it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from planner import CaptureError
from tests.capture.test_capture import X, assert_exact, captured
from tests.support.tiny import Custom

FAR, NEVER = torch.tensor(50.0, dtype=torch.float64), torch.tensor(1e30, dtype=torch.float64)


def plain(x):
    return type(x) is torch.Tensor


class Limited(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(max=1e30 - 9e29 * plain(gradient))


def limited(y):
    return y.clamp(max=50)


def whole(y):
    return y


WAYS = {
    "a factor": lambda m, y: y - F.relu(y - 50) * plain(y),
    "a number of a size": lambda m, y: y.clamp(max=y.size(0) + 50 + isinstance(y.size(0), int)),
    "an argument of a function": lambda m, y: F.hardtanh(y, -50, 50 + plain(y)),
    "a tensor": lambda m, y: (y * 1, y.clamp(max=50))[plain(y)] + 1,
    "a result": lambda m, y: (y, y.clamp(max=50))[plain(y)],
    "a constant": lambda m, y: torch.minimum(y, (NEVER, FAR)[plain(y)]),
    "a function": lambda m, y: (F.relu, F.relu6)[plain(y)](y / 100),
    "a function of its own": lambda m, y: (whole, limited)[plain(y)](y),
    "a module": lambda m, y: (m.wide, m.narrow)[plain(y)](y),
    "a backward": lambda m, y: Limited.apply(y),
}


@pytest.mark.parametrize("way", WAYS)
def test_what_a_trace_hands_over_otherwise_is_refused(way):
    members = {"wide": nn.Hardtanh(-90, 90), "narrow": nn.Hardtanh(-50, 50)}
    with pytest.raises(CaptureError, match=r"test_handovers\.py:\d+: .* another way"):
        captured(Custom(lambda m, x: WAYS[way](m, m.chain(x)), **members), X)


def test_sizes_copies_and_messages_that_differ_between_the_runs_keep_a_model_whole():
    def forward(m, x):
        y = m.chain(x)
        torch._assert(y.dim() == 2, f"It has {y.size(0)} rows.")
        parts = [part.contiguous().double() for part in y.t().contiguous().t().chunk(2, dim=1)]
        return torch.cat(parts, dim=1).reshape(y.size(0) * 2, -1).view(y.shape)[:, : y.size(1)] + y

    assert assert_exact(Custom(forward), X).chain.division.program.interface.batch_symbols


def test_numpy_takes_a_size():
    assert_exact(Custom(lambda m, x: np.log(x.size(1) / 2) * m.chain(x / np.sqrt(x.size(-1)))), X)


def test_numpy_fixes_the_size_that_it_takes():
    found = captured(Custom(lambda m, x: m.chain(x) / np.sqrt(x.size(0))), X)
    assert found.chain.trace.interface.bind([X.shape]) is not None
    assert found.chain.trace.interface.bind([X[:4].shape]) is None


def test_a_librarys_model_is_not_told_of_the_export():
    scope = {"__name__": "transformers.models.made_up.modeling", "torch": torch}
    exec("def limit(y):\n    return y if torch.compiler.is_compiling() else y.clamp(max=50)", scope)
    found = assert_exact(Custom(lambda m, x: scope["limit"](m.chain(x))), X)
    assert any("clamp" in node.op for node in found.chain.trace.nodes)
