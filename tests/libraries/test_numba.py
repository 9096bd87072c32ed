"""numba's functions are compiled code, of whose calls no hook hears."""

import numba
import numpy as np
import pytest
import torch

from planner import CaptureError
from tests.capture.test_capture import X, captured
from tests.support.tiny import Custom


@numba.njit
def scaled(values):
    return values * np.float32(2)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(scaled(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@pytest.mark.parametrize("forward", [lambda m, x: m.chain(x) * scaled(1.0), lambda m, x: Scaled.apply(m.chain(x))])
def test_a_jitted_function_is_found(forward):
    (model := Custom(forward))(X)  # Compiling it would be noticed anyway.
    with pytest.raises(CaptureError, match="compiled code of `numba`"):
        captured(model, X)
