"""After an export has failed behind a guess, the plain model shows the way."""

import pytest
import torch

from planner.capture.branches import trace_branches
from planner.capture.call import BranchGuesses, ModuleCall, call_of
from planner.errors import CaptureError
from tests.support.tiny import Custom, numbers


def traced(forward):
    model = Custom(forward)
    call = call_of(model, model.forward, (numbers(4, 4),), {})
    call = ModuleCall(model, call.forward, call.tensors, call.shape, guesses=BranchGuesses(weights_at_hand=True))
    return trace_branches(call, symbolic_len=False)


def checked(model, x):
    y = model.chain(x)
    if not torch.isfinite(y).all():
        raise ValueError("not finite")
    return y


def test_a_check_that_passes_is_not_blamed_for_what_follows_it():
    with pytest.raises(CaptureError, match="reads a tensor's value"):
        traced(lambda m, x: torch.tensor(checked(m, x).detach().numpy()))


def test_a_check_that_passes_is_captured_as_passed():
    assert traced(checked).branches.answers == (True,)
