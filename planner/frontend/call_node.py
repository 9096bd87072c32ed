"""A call on the workers as one node of the script's autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from planner.driver.call import Call, Gradients
from planner.driver.interface import JobDriver
from planner.errors import CaptureError
from planner.program.torch_internals import version

UNDER_CHECKPOINTS = "has a gradient hook, which runs once for each reentrant checkpoint, and a capture has none."


class CallNode:
    """Turns autograd's forward, backward and accumulation into the driver's `submit`, `backward` and `commit`."""

    origin: tuple[Callable[..., Any], str]
    """The forward that was called, and the script's line."""
    inlines_checkpoints = False
    """Whether its program has the code of reentrant checkpoints, whose backwards are then one."""
    repeats_when_checkpointed = False
    """Whether its backward has activation checkpointing repeat the Python around it, as an operator's would."""

    postponed: Collection[str] = ()
    """The results that `forward` leaves out. They are to be `attached` to the graph later, if at all."""

    def __init__(self, driver: JobDriver, call: Call) -> None:
        self.driver, self.call = driver, call
        self.names: list[str] = []
        """The results that are the node's outputs."""
        values = call.batch.values
        self.leaves = [name for name in call.entry.feeds if torch.is_tensor(v := values[name]) and v.requires_grad]
        self._versions = [version(values[name]) for name in self.leaves]
        self.detour: Callable[[CallNode, Gradients], Gradients] | None = None
        """What the running pass has it do in the place of `backward` and `commit`."""
        self.chosen: Collection[str] | None = None
        """The weights to which that pass is limited."""
        self.late_gradients: Gradients = {}
        """The gradients of the postponed results, on their way to this node within one pass."""

    @contextmanager
    def diverted(
        self, detour: Callable[[CallNode, Gradients], Gradients] | None, chosen: Collection[str] | None
    ) -> Iterator[None]:
        """A context in which the node has this `detour` and these `chosen` weights."""
        before, self.detour, self.chosen = (self.detour, self.chosen), detour, chosen
        try:
            yield
        finally:
            self.detour, self.chosen = before

    def trainable(self) -> list[str]:
        """The call's weights that get a gradient."""
        keys = self.call.settings.trainable
        return list(keys if self.chosen is None else filter(self.chosen.__contains__, keys))

    def inputs_changed(self) -> bool:
        """Whether the script has written to an input that needs a gradient, since the call."""
        return self._versions != [version(self.call.batch.values[name]) for name in self.leaves]

    def outputs(self) -> list[Any]:
        """Make the call, and return the program's outputs, whose backward leads here."""
        return self.outputs_and_joint()[0]

    def outputs_and_joint(self) -> tuple[list[Any], torch.Tensor | None]:
        """Also return the tensor that postponed results are to hang on. The node must not keep it: that is a cycle."""
        pre_post, values = self.call.pre_post, self.call.batch.values
        trains = bool(self.call.settings.trainable) and torch.is_grad_enabled()
        # Committing when this leaf gets its gradient tells `backward()` from `autograd.grad`, which must leave none.
        if (anchor := torch.zeros((), device=pre_post.device, requires_grad=trains)).requires_grad:
            anchor.register_post_accumulate_grad_hook(self._accumulated)
        results = list(_Function.apply(self, anchor, *(values[name] for name in self.leaves)))
        joint = results.pop() if self.postponed else None
        return pre_post.finish(values | dict(zip(self.names, results, strict=True))), joint

    def attached(self, joint: torch.Tensor, results: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The postponed results, with a backward that leads here."""
        return dict(zip(results, _Attachment.apply(joint, self, results), strict=True))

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
        self.driver.commit(self.call, self.trainable())


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: CallNode, anchor: torch.Tensor, *_: torch.Tensor) -> tuple[Any, ...]:
        results, kinds = node.forward(), node.call.pre_post.program.results
        ctx.node, ctx.zero, node.names = node, torch.zeros_like(anchor), list(results)
        ctx.save_for_backward(*[anchor] * node.repeats_when_checkpointed)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(v for n, v in results.items() if torch.is_tensor(v) and not kinds[n].differentiable)
        )
        return (*results.values(), torch.zeros_like(anchor)) if node.postponed else tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        node, _ = ctx.node, ctx.saved_tensors if ctx.node.repeats_when_checkpointed else ()
        gradients = {name: g for name, g in zip(node.names, incoming, strict=False) if g is not None}
        if node.postponed and incoming[-1] is not None:
            gradients, node.late_gradients = gradients | node.late_gradients, {}
        if torch.is_grad_enabled() and not node.detour:
            raise CaptureError(
                "The workers give no second derivative, and the pipeline is closed. Call the model again."
            )
        with node.driver.lock:
            found = node.detour(node, gradients) if node.detour else node.backward(gradients)
        commits = ctx.needs_input_grad[1] and not node.detour
        return None, ctx.zero if commits else None, *map(found.get, node.leaves)


class _Attachment(torch.autograd.Function):
    """Hands the gradients of postponed results to their call's node, which the same pass reaches next."""

    @staticmethod
    def forward(ctx: Any, joint: torch.Tensor, node: CallNode, results: dict[str, torch.Tensor]) -> tuple[Any, ...]:
        kinds = node.call.pre_post.program.results
        ctx.owner, ctx.names, ctx.zero = node, list(results), torch.zeros_like(joint)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(value for name, value in results.items() if not kinds[name].differentiable))
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        ctx.owner.late_gradients = {name: g for name, g in zip(ctx.names, incoming, strict=True) if g is not None}
        return ctx.zero, None, None
