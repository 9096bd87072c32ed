"""An operator that fails on chosen workers, as a kernel does on a card that is too old for it."""

import os
import signal
from pathlib import Path

import torch

from tests.support.extras import in_a_capture

WORDS = "this card has no such instruction"
_backwards = set()


class CompilerError(Exception):
    """Like Triton's errors, it is no RuntimeError."""


def _fail(folder, phase, device):
    """A file named by a process's id, or by its card, says when: in the forward, the backward, or a second run."""
    path = Path(folder, str(device) if device.type == "cuda" else str(os.getpid()))
    when = path.read_text() if path.exists() else None
    if when == "abort":
        os.kill(os.getpid(), signal.SIGKILL)
    if when == phase or (when == "again" and folder in _backwards):
        raise CompilerError(WORDS)
    _backwards.update([folder] * (phase == "backward"))


@torch.library.custom_op("planner_tests::picky", mutates_args=())
def picky(x: torch.Tensor, folder: str, phase: str = "forward") -> torch.Tensor:
    if not in_a_capture():
        _fail(folder, phase, x.device)
    return x.clone()


picky.register_fake(lambda x, folder, phase="forward": torch.empty_like(x))
picky.register_autograd(
    lambda ctx, gradient: (picky(gradient, ctx.folder, "backward"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "folder", inputs[1]),
)
