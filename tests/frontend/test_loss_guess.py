"""A call whose loss is read before its backward runs that from a guess at the gradient."""

from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from planner.driver.call import Call
from tests.support import tiny
from tests.support.device import DEVICE
from tests.support.parity import compare, hand_plan


def two_losses(model, x, labels):
    return F.cross_entropy(model.chain(x), labels) + 3 * F.nll_loss(model.a(x), labels.clamp(min=0))


def batch(ignored):
    return tiny.numbers(6, 4, seed=ignored), torch.tensor([-100] * ignored + [1] * (6 - ignored), device=DEVICE)


def test_losses_with_their_own_counts_are_guessed_right_at_every_count(cluster):
    def loop(model, optimizer):
        with mock.patch.object(Call, "again", autospec=True, side_effect=Call.again) as again:
            for ignored in (1, 3, 1):
                (loss := model(*batch(ignored))).item()
                loss.backward()
                optimizer.step()
        assert not again.called
        checkpoint(lambda *given: model(*given).exp(), *batch(2), use_reentrant=False).backward()

    plan = hand_plan(tiny.Custom(two_losses), batch(1), cluster(), [["w0"]])
    compare(tiny.Custom(two_losses), loop, cluster(), plan=plan)
