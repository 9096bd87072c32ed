import pytest
import torch

from planner.program import optimizers
from tests.support.parity import assert_same
from tests.support.tiny import numbers

CHANNELS_LAST = {"memory_format": torch.channels_last}


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize(
    ("settings", "layout", "fused"),
    [
        ({}, {}, True),
        ({"amsgrad": True, "maximize": True, "weight_decay": 0.1}, {}, True),
        ({"foreach": False}, {}, False),
        ({"lr": torch.tensor(0.01)}, {}, False),
        ({}, CHANNELS_LAST, False),
        ({}, {"dtype": torch.bfloat16}, False),
    ],
)
def test_adam_is_fused_where_that_computes_the_same(cls, settings, layout, fused, monkeypatch):
    calls = []
    for name in ("_fused_adam_", "_fused_adamw_"):
        monkeypatch.setattr(torch, name, lambda *a, run=getattr(torch, name), **k: calls.append(run(*a, **k)))  # noqa: B008
    own, plain = (numbers(2, 3, 4, 5).to(**layout).requires_grad_() for _ in range(2))
    reference, states = cls([plain], **{"lr": 0.01, **settings}), {}
    for seed in range(3):
        own.grad, plain.grad = (numbers(2, 3, 4, 5, seed=seed).to(own.dtype) for _ in range(2))
        optimizers.step(optimizers.describe(reference, lambda _: "w"), {"w": own}, states)
        reference.step()
    assert_same([own, states["w"]], [plain, reference.state[plain]], 1e-14)
    assert len(calls) == 3 * fused
