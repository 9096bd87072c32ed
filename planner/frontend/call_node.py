"""A call on the workers as one node of the script's autograd graph."""

from __future__ import annotations

from typing import Any

import torch

from planner.driver.call import Call, Gradients
from planner.driver.interface import JobDriver
from planner.errors import CaptureError


class CallNode:
    """Turns autograd's forward, backward and accumulation into the driver's `submit`, `backward` and `commit`."""

    def __init__(self, driver: JobDriver, call: Call) -> None:
        self.driver, self.call = driver, call
        self.names: list[str] = []
        """The results that are the node's outputs."""
        values = call.batch.values
        self.leaves = [name for name in call.entry.feeds if torch.is_tensor(v := values[name]) and v.requires_grad]

    def outputs(self) -> list[Any]:
        """Make the call, and return the program's outputs, whose backward leads here."""
        pre_post, values = self.call.pre_post, self.call.batch.values
        trains = bool(self.call.settings.trainable) and torch.is_grad_enabled()
        # Committing when this leaf gets its gradient tells `backward()` from `autograd.grad`, which must leave none.
        if (anchor := torch.zeros((), device=pre_post.device, requires_grad=trains)).requires_grad:
            anchor.register_post_accumulate_grad_hook(self._accumulated)
        results = _Function.apply(self, anchor, *(values[name] for name in self.leaves))
        return pre_post.finish(values | dict(zip(self.names, results, strict=True)))

    def _accumulated(self, _: torch.Tensor) -> None:
        with self.driver.lock:
            self.commit()

    def forward(self) -> dict[str, Any]:
        """Run the call, and return its results."""
        self.driver.submit(self.call, wait=True)
        return {name: self.driver.result(self.call, name) for name in self.call.settings.wanted}

    def backward(self, gradients: Gradients) -> Gradients:
        """Return the gradients of the inputs, given those of the results."""
        return self.driver.backward(self.call, gradients, wait=True)

    def commit(self) -> None:
        """Add the gradients of the last backward to those that the script sees."""
        self.driver.commit(self.call, self.call.settings.trainable)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: CallNode, anchor: torch.Tensor, *_: torch.Tensor) -> tuple[Any, ...]:
        results, kinds = node.forward(), node.call.pre_post.program.results
        ctx.node, ctx.zero, node.names = node, torch.zeros_like(anchor), list(results)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(v for n, v in results.items() if torch.is_tensor(v) and not kinds[n].differentiable)
        )
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise CaptureError(
                "`create_graph=True` asks for a second derivative through the workers, which they cannot give. "
                "Call `pipe.close()` first."
            )
        node = ctx.node
        with node.driver.lock:
            found = node.backward({name: g for name, g in zip(node.names, incoming, strict=True) if g is not None})
        return None, ctx.zero if ctx.needs_input_grad[1] else None, *map(found.get, node.leaves)
