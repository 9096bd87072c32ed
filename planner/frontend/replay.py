"""Runs a call again in the script's process, for the derivatives that the workers cannot give.

It runs the captured program and not the model's Python, with the call's micro-batches, random draws and buffers. So it
is the same function that the script's outputs came from, and it has no side effect.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from planner.capture.source import current_line
from planner.driver.call import Gradients
from planner.errors import CaptureError
from planner.frontend.call_node import CallNode
from planner.frontend.tensors.future import ordinary
from planner.program.accelerators import kind_of
from planner.program.batch import Batch
from planner.program.graph import Node
from planner.program.interpret import Draws, Interpreter, autocast, load_node
from planner.program.nested import map_tensors
from planner.program.torch_internals import is_batched, unhandled, vector_jacobian_products

if TYPE_CHECKING:
    from planner.frontend.job import JobState

OnWorkers = Callable[[Gradients, Sequence[str]], tuple[Gradients, Gradients]]

_CPU = torch.device("cpu")
_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.08
"""How far, by the norm, the workers' gradient may be from that of the same random draws."""


class Replay:
    """One call, on copies of its inputs and weights. Gradients flow on from those to the parameters."""

    def __init__(self, job: JobState, node: CallNode) -> None:
        call, (forward, self._place) = node.call, node.origin
        self._cause = (
            f"{current_line()}\nasks for a second derivative or a batch of gradients, which workers cannot give."
        )
        self._refuse_changed(job, node)
        program, keys = call.pre_post.program, call.pre_post.program.stages[0].weights.values()
        self._call, self._operators = copy.copy(call), _draws_on_a_gpu(job, node)  # A step would expire the call.
        self._unproven = program.random
        self._reduced = program.autocast is not None
        tensors = {key: job.weights.tensors[key] for key in keys}
        with job.last_resort.fetched(tensors, f"The call at {self._place}", self._cause, copies=2):
            with torch.enable_grad(), torch.autocast("cpu", enabled=False), unhandled():
                self._weights = {key: tensor.to(_CPU, copy=True) for key, tensor in tensors.items()}
                self._inputs = {name: ordinary(call.batch.values[name]).clone() for name in node.leaves}
            self._fresh: dict[str, Any] | None = self._run()
        job.last_resort.expect(forward, self._place, self._cause)

    def _refuse_changed(self, job: JobState, node: CallNode) -> None:
        call = node.call
        if call.error:
            raise call.error
        job.weights.flush()
        if call.versions != job.driver.versions or not call.repeatable or node.inputs_changed():
            raise CaptureError(
                f"{self._cause} The call at {self._place} must run again for that, but its inputs, weights or buffers "
                "have changed since. Take the derivative right after the call."
            )

    def _run(self) -> dict[str, Any]:
        """The call's results. Each backward needs a graph of its own: the script's pass frees what it goes through."""
        call, program = self._call, self._call.pre_post.program
        stage, batch = program.stages[0], Batch(program, self._inputs, call.batch.symbols, call.batch.parts)
        interpreter, pieces = Interpreter(stage.graph, _CPU), []
        weights = {name: (call.buffers or {}).get(key, self._weights[key]) for name, key in stage.weights.items()}
        with torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=()):
            for index in range(len(batch.parts)):
                inputs = {**call.pre_post.constants, **weights}
                inputs |= {name: each[index] for name, each in call.entry.feeds.items()}
                inputs |= {name: batch.feed(name, index) for name in self._inputs}
                inputs |= {name: inputs[name].clone() for name in stage.overwrites}
                with autocast(_CPU, program.autocast):
                    pieces.append(interpreter.run(inputs, Draws(call.settings.seed, index), self._operators))
            return {name: batch.merge(name, [each[name] for each in pieces]) for name in stage.results}

    def backward(self, gradients: Gradients, keys: Sequence[str], on_workers: OnWorkers) -> tuple[Gradients, Gradients]:
        """The gradients of the call's inputs and of these weights, with a graph if gradients are on."""
        if self._unproven and not any(map(is_batched, gradients.values())):
            self._prove(map_tensors(torch.detach, gradients), on_workers)
        return self._differentiate(gradients, keys)

    def _differentiate(self, gradients: Gradients, keys: Sequence[str]) -> tuple[Gradients, Gradients]:
        results, self._fresh = self._fresh or self._run(), None
        names = [name for name in gradients if results[name].requires_grad]
        groups = self._inputs, {key: self._weights[key] for key in keys if self._weights[key].requires_grad}
        found = iter(
            vector_jacobian_products(
                [results[name] for name in names],
                [ordinary(gradients[name]) for name in names],
                [tensor for group in groups for tensor in group.values()],
            )
        )
        inputs, weights = ({name: g for name in group if (g := next(found)) is not None} for group in groups)
        return inputs, weights

    def _prove(self, gradients: Gradients, on_workers: OnWorkers) -> None:
        """Raise unless the random draws were the workers'. Another processor may make others from the same seed."""
        keys = [key for key, weight in self._weights.items() if weight.requires_grad][:1]
        with torch.no_grad():
            sides = on_workers(gradients, keys), self._differentiate(gradients, keys)
        for theirs, ours in zip(*sides, strict=True):
            for name in theirs.keys() & ours.keys():
                half = self._reduced or ours[name].element_size() < 4
                one, other = theirs[name].cpu().double(), ours[name].to_dense().double()
                if (one - other).norm() > (_HALF_TOLERANCE if half else _TOLERANCE) * other.norm():
                    raise CaptureError(
                        f"{self._cause} The call at {self._place} drew random numbers on a device whose draws this "
                        "machine cannot repeat. Call the model again from that line: it then runs here from the start."
                    )
        self._unproven = False


def _draws_on_a_gpu(job: JobState, node: CallNode) -> dict[str, Callable[..., Any]]:
    """Stand-ins for the random operators that ran on a GPU, whose generator gives other numbers than the CPU's."""
    program, plan = node.call.pre_post.program, node.call.plan
    if not (program.random and plan and torch.cuda.is_available()):
        return {}
    stages = zip(job.graphs.numbered(node.call.settings.program).cut(plan).stages, plan.stages, strict=True)
    kinds = {name: info.device_type for name, info in job.driver.workers.items()}
    here = kind_of(torch.device("cuda"))
    draws = {each.draw for own, planned in stages if kinds.get(planned.devices[0]) == here for each in own.graph.nodes}
    return {each.name: _on_a_gpu(each) for each in program.stages[0].graph.nodes if each.draw in draws - {None}}


def _on_a_gpu(node: Node) -> Callable[..., Any]:
    gpu = torch.device("cuda", torch.cuda.current_device())
    operator = load_node(node, gpu)

    def run(*args: Any, **kwargs: Any) -> Any:
        moved, kwargs = map_tensors(lambda tensor: tensor.to(gpu), (args, kwargs))
        with torch.random.fork_rng(devices=[gpu]):
            torch.cuda.default_generators[gpu.index].manual_seed(torch.initial_seed())  # The interpreter has set that.
            result = operator(*moved, **kwargs | {"device": gpu} if "device" in kwargs else kwargs)
        in_place = args and result is moved[0] and torch.is_tensor(result)
        return args[0].copy_(result) if in_place else map_tensors(Tensor.cpu, result)

    return run
