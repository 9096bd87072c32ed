"""Serves the backward passes that ask more of the workers than to add to every `.grad`.

A call on the workers is one node of the script's graph, and its parameters are no inputs of that node. So autograd
knows nothing of their hooks, and cannot give their gradients to `autograd.grad`. Both are done here, around the pass.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from planner.driver.call import Gradients
from planner.errors import CaptureError
from planner.frontend.call_node import UNDER_CHECKPOINTS, CallNode
from planner.frontend.replay import Replay
from planner.frontend.tensors import hooks
from planner.frontend.tensors.copies import Slot
from planner.frontend.tensors.host_backed import on_host, show, shown_device
from planner.program.torch_internals import (
    BackwardPass,
    around_backward_passes,
    has_gradient_hooks,
    in_backward,
    is_batched,
    unhandled,
)

if TYPE_CHECKING:
    from planner.frontend.job import JobState

Run = Callable[[BackwardPass], Any]


class Backwards:
    """Stands before autograd's engine for one job. A pass that needs nothing of it goes straight through."""

    def __init__(self, job: JobState) -> None:
        self._job, self._weights = job, job.weights
        self._replays: weakref.WeakKeyDictionary[CallNode, Replay] = weakref.WeakKeyDictionary()
        serve = weakref.WeakMethod(self._serve)  # The patch is the whole process's, and must keep no job alive.
        patch = around_backward_passes(
            lambda run, asked: own(run, asked) if (own := serve()) else run(asked),
            "autograd does not know the parameters behind a call on the workers.",
        )
        job.weights.patches.callback(weakref.finalize(self, patch.undo))

    def _serve(self, run: Run, asked: BackwardPass) -> Any:
        weights, batched = self._weights, any(map(is_batched, asked.gradients))
        if not (asked.inputs or asked.create_graph or weights.hooked or weights.on_driver or self._replays):
            return run(asked)
        inputs = [weights.key_of(_leaf(each)) for each in asked.inputs]
        chosen = set(filter(None, inputs)) if asked.inputs else None
        nodes, anchors, reached = self._walk(asked.roots)
        if not (nodes or reached or chosen):
            return run(asked)
        if self._job.capturing and in_backward() and not nodes:  # The capture has the lock, and waits for this.
            return run(asked)
        sums: Gradients = {}
        with ExitStack() as stack:
            with weights.lock:
                hooked = self._hooked(reached if chosen is None else reached & chosen)
                if hooked or chosen:  # Another thread must neither see nor add to the gradients meanwhile.
                    stack.enter_context(self._job.driver.lock.reserved(sys._getframe()))
            if not (hooked or chosen or (nodes and (asked.create_graph or batched or self._replays))):
                return run(asked)
            for node in nodes:
                if node.inlines_checkpoints and (late := set(hooked).intersection(node.call.settings.trainable)):
                    raise CaptureError(f"{min(late)} {UNDER_CHECKPOINTS} Register it before the call of the model.")
                stack.enter_context(node.diverted(self._detour(asked, sums, here=batched), chosen))
            if chosen:
                stack.enter_context(weights.choosing())
            # Without its anchor among the inputs, autograd would pass over a call.
            widened = asked._replace(inputs=(*asked.inputs, *anchors), allow_unused=True) if chosen else asked
            if asked.accumulates:
                return self._accumulate(lambda: run(widened), hooked, sums, asked.create_graph)
            with hooks.muted(weights.tensors[key] for key in hooked):
                found = run(widened)
        with torch.set_grad_enabled(asked.create_graph):
            results = tuple(self._result(key, sums.get(key or ""), each, hooked) for key, each in zip(inputs, found))  # noqa: B905
        if not asked.allow_unused and any(each is None for each in results):
            raise RuntimeError(
                f"Input {[each is None for each in results].index(True)} of `autograd.grad` appears to not have been "
                "used in the graph. Set allow_unused=True if this is the desired behavior."
            )
        return results

    def _walk(self, roots: Iterable[Any]) -> tuple[list[CallNode], list[Tensor], set[str]]:
        """The job's calls that a pass may reach, their anchors, and the parameters that it may reach."""
        with unhandled():
            waiting: list[Any] = [root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots]
        nodes, anchors, reached, seen = [], [], set(), set()
        while waiting:
            if (step := waiting.pop()) is None or step in seen:
                continue
            seen.add(step)
            following = [each for each, _ in step.next_functions]
            waiting += following
            if isinstance(node := getattr(step, "node", None), CallNode) and node.driver is self._job.driver:
                nodes.append(node)
                anchors += [following[0].variable] if following[0] else []
                reached.update(node.call.settings.trainable)
            elif not following and (key := self._weights.key_of(getattr(step, "variable", step))):
                reached.add(key)
        return nodes, anchors, reached

    def _hooked(self, keys: Collection[str]) -> list[str]:
        """Those of these parameters that have hooks, from the last to the first, as autograd mostly reaches them."""
        weights = self._weights
        weights.forget_removed_hooks()
        candidates = (weights.hooked | weights.on_driver).intersection(keys) - weights.lent_keys
        return [
            key for key, each in reversed(weights.tensors.items()) if key in candidates and has_gradient_hooks(each)
        ]

    def _detour(
        self, asked: BackwardPass, sums: Gradients, *, here: bool
    ) -> Callable[[CallNode, Gradients], Gradients]:
        """What a call does in the place of its backward. The gradients that the workers do not keep go to `sums`."""

        def backward(node: CallNode, gradients: Gradients) -> Gradients:
            keys = node.trainable()
            own: Gradients = {}
            if (asked.create_graph or here) and node not in self._replays:
                self._replays[node] = Replay(self._job, node)
            if replay := self._replays.get(node):
                found, own = replay.backward(gradients, keys, lambda given, few: self._apart(node, given, few))
            elif asked.accumulates:
                found = node.backward(gradients)
                node.commit() if keys else None
            else:
                found, own = self._apart(node, gradients, keys)
            sums.update({key: sums[key] + each if key in sums else each for key, each in own.items()})
            return found

        return backward

    def _apart(self, node: CallNode, gradients: Gradients, keys: Sequence[str]) -> tuple[Gradients, Gradients]:
        """The workers' gradients for a call's inputs and for these weights. No `.grad` changes."""
        weights = self._weights
        with node.diverted(None, keys), torch.no_grad():
            found = node.backward(gradients)
            earlier = weights.take_grads(keys)
            try:
                node.commit() if keys else None
            finally:
                own = weights.take_grads(keys)
                weights.give_grads(earlier)
        return found, {key: on_host(gradient) for key, gradient in own.items()}

    def _result(
        self, key: str | None, own: Tensor | None, found: Tensor | None, hooked: Sequence[str]
    ) -> Tensor | None:
        """What `autograd.grad` gives for an input: the sum over its uses, after its hooks."""
        if key is None or (own is None and found is None):
            return found
        parameter = self._weights.tensors[key]
        with unhandled():
            total: Any = found if own is None else own.to(parameter.device) if found is None else found + own.to(found)
        total = show(total, device) if (device := shown_device(parameter)) else total
        return hooks.before_accumulation(parameter, total) if key in hooked else total

    def _accumulate(self, run: Callable[[], Any], hooked: Sequence[str], sums: Gradients, create_graph: bool) -> Any:
        """Run a pass that adds to `.grad`. The `hooked` parameters start with none, and so get its gradient alone."""
        weights, tensors = self._weights, [self._weights.tensors[key] for key in hooked]
        if hooked:
            self._job.driver.witness.give_up(f"it has a gradient hook on {hooked[0]}")
        earlier, unseen = weights.take_grads(hooked), list(hooked)
        try:
            with hooks.muted(tensors):
                result = run()
            with torch.set_grad_enabled(create_graph):
                weights.add_grads(sums)
                trained = [key for key in hooked if weights.tensors[key].grad is not None]
                for key in trained:
                    self._pass_through_hooks(key, earlier.get(key))
                    unseen.remove(key)
        finally:
            for key in unseen:
                weights.tensors[key].grad = earlier.get(key)
        earlier.clear()
        with torch.set_grad_enabled(create_graph):
            for key in trained:
                hooks.after_accumulation(weights.tensors[key])
        return result

    def _pass_through_hooks(self, key: str, earlier: Tensor | None) -> None:
        """Add to the `earlier` gradient what the hooks make of the new one. That is fetched only if they read it."""
        weights, parameter = self._weights, self._weights.tensors[key]
        new: Any = parameter.grad
        given = new if new.requires_grad else new.detach()
        del new
        gradient = hooks.before_accumulation(parameter, given)
        if earlier is not None:
            parameter.grad = earlier + gradient if torch.is_grad_enabled() else earlier.add_(gradient)
        elif gradient is not given:
            parameter.grad = gradient.clone()
        else:
            del gradient, given
            if key in weights.on_driver or weights.is_referenced(Slot(key, "grad")):  # A hook may have kept it.
                parameter.grad = parameter.grad.clone()  # type: ignore[union-attr]


def _leaf(given: Any) -> Any:
    """The tensor that one of a pass's `inputs` stands for."""
    return getattr(given.node, "variable", None) if isinstance(given, GradientEdge) else given
