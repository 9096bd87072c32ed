"""An operator and optimizers from outside torch, which workers import from here."""

import contextlib
import os
import sys
import time

import torch


@torch.library.custom_op("planner_tests::clipped", mutates_args=())
def clipped(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


clipped.register_fake(lambda x: torch.empty_like(x))
clipped.register_autograd(lambda ctx, gradient: gradient.clamp(-0.01, 0.01))


@torch.library.custom_op("planner_tests::switches", mutates_args=())
def switches(x: torch.Tensor) -> torch.Tensor:
    """Tells the settings of the process that runs it."""
    on = [
        torch.get_float32_matmul_precision() == "high",
        torch.are_deterministic_algorithms_enabled(),
        not torch.backends.cudnn.allow_tf32,
        torch.backends.cudnn.deterministic,
    ]
    return torch.zeros_like(x) + torch.tensor(on)


switches.register_fake(lambda x: torch.empty_like(x))


def in_a_capture():
    """A capture that saw an operator use files or the clock would keep it off the workers."""
    return sys.getprofile() is not None


def trip(folder, phase):
    """If a fault is armed for this phase, tell whoever armed it, and give them a moment to strike."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{folder}/{phase}", f"{folder}/reached")
        time.sleep(0.1)


@torch.library.custom_op("planner_tests::tripwire", mutates_args=())
def tripwire(x: torch.Tensor, folder: str, phase: str) -> torch.Tensor:
    if in_a_capture():
        return x.clone()
    trip(folder, phase)
    with contextlib.suppress(FileNotFoundError):
        os.remove(f"{folder}/out of memory")
        torch.empty(2**60)
    return x.clone()


tripwire.register_fake(lambda x, folder, phase: torch.empty_like(x))
tripwire.register_autograd(
    lambda ctx, gradient: (tripwire(gradient, ctx.folder, "backward"), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "folder", inputs[1]),
)


class TrippingAdamW(torch.optim.AdamW):
    def step(self, closure=None):
        if any(parameter.grad is not None for parameter in self.param_groups[0]["params"]):
            trip(self.param_groups[0]["folder"], "optimizer step")
        return super().step(closure)


@torch.library.custom_op("planner_tests::unreliable", mutates_args=())
def unreliable(x: torch.Tensor) -> torch.Tensor:
    """Computes otherwise in a process whose environment says so."""
    return x * float(os.environ.get("UNRELIABLE_FACTOR", 1))


unreliable.register_fake(lambda x: torch.empty_like(x))
unreliable.register_autograd(lambda ctx, gradient: gradient)


LIMIT = 1e6


@torch.library.custom_op("planner_tests::limited", mutates_args=())
def limited(x: torch.Tensor) -> torch.Tensor:
    """Reads a global, of which a worker has its own."""
    return x.clamp(max=LIMIT)


limited.register_fake(lambda x: torch.empty_like(x))
limited.register_autograd(lambda ctx, gradient: gradient)


@torch.library.custom_op("planner_tests::scaled_by_size", mutates_args=())
def scaled_by_size(x: torch.Tensor, path: str) -> torch.Tensor:
    return x * os.path.getsize(path)


scaled_by_size.register_fake(lambda x, path: torch.empty_like(x))
scaled_by_size.register_autograd(lambda ctx, gradient: (gradient, None))


@torch.library.custom_op("planner_tests::at_most", mutates_args=())
def at_most(x: torch.Tensor, rows: int) -> torch.Tensor:
    """Runs out of memory on more rows."""
    return x.clone() if len(x) <= rows else torch.empty(2**60)


at_most.register_fake(lambda x, rows: torch.empty_like(x))
at_most.register_autograd(lambda ctx, gradient: (gradient, None))


@torch.library.custom_op("planner_tests::busy", mutates_args=())
def busy(x: torch.Tensor, folder: str) -> torch.Tensor:
    """Computes for a while, and for much longer in a process whose id is a file in the folder."""
    if in_a_capture():
        return x.clone()
    until_s = time.thread_time() + (0.03 if os.path.exists(f"{folder}/{os.getpid()}") else 0.003)
    while time.thread_time() < until_s:
        pass
    return x.clone()


busy.register_fake(lambda x, folder: torch.empty_like(x))
busy.register_autograd(lambda ctx, gradient: (gradient, None))
