"""Forward and backward of one stage, for one micro-batch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Callable, Dict

import torch

from planner.program.backports import for_this_torch
from planner.program.batch import Values
from planner.program.graph import references
from planner.program.interpret import Draws, Interpreter, autocast
from planner.program.mapped import is_mapped
from planner.program.model import Stage
from planner.program.nested import map_tensors
from planner.program.operators import MayImport, anything
from planner.program.torch_internals import counts_storage_users, storage_users
from planner.program.weight_gradients import Separable, WeightGradients, separable_operators
from planner.worker.attention import ATTENTION, attend
from planner.worker.offload import Fetcher, Offloader

_EMBEDDING = "aten.embedding.default"
Operators = Dict[str, Callable[..., torch.Tensor]]


@dataclass
class Activation:
    """What a micro-batch holds between its forward and its backward."""

    inputs: Values
    weights: Values
    draws: Draws
    weight_gradients: WeightGradients | None
    offloader: Offloader | None = None
    operators: Operators | None = None
    """What runs in the place of some nodes, for this micro-batch alone."""
    outputs: Values | None = None
    """The stage's outputs, or None where the backward has to compute them again."""


def _unshared(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """autograd makes a weight's first gradient its `.grad`, even if an activation's gradient has the same memory.
    Adding to it would then change what a deferred product, a running backward or an unsent message has yet to read."""
    return None if gradient is None else gradient.clone()


def _may_share(stage: Stage, separable: list[Separable]) -> set[str]:
    """All weights but those whose gradients only products and embeddings make, which are new tensors."""
    own = {operator.node.name: operator.weight for operator in separable}
    own.update(
        {node.name: next(iter(references(node.args)), "") for node in stage.graph.nodes if node.op == _EMBEDDING}
    )
    return {name for node in stage.graph.nodes for name in node.reads if name != own.get(node.name)} & {*stage.weights}


class LoadedStage:
    """A stage that is ready to run on a device."""

    def __init__(
        self,
        stage: Stage,
        constants: Mapping[str, torch.Tensor],
        precision: str | None,
        device: torch.device,
        may_import: MayImport = anything,
    ) -> None:
        stage = for_this_torch(stage)
        self.stage, self.device, self._precision = stage, device, precision
        self._constants = {name: constants[name].to(device) for name in stage.constants}
        self._interpreter = Interpreter(stage.graph, device, may_import, stage=stage)
        self.separable = separable_operators(stage)
        self._may_share = _may_share(stage, self.separable)
        self._may_import = may_import
        attending = [node.name for node in stage.graph.nodes if node.op == ATTENTION and device.type == "cuda"]
        self._operators: Operators = dict.fromkeys(attending, attend)
        """What runs in the place of some nodes' own."""
        self._full = stage.with_logits and LoadedStage(stage.with_logits, constants, precision, device, may_import)

    @property
    def with_logits(self) -> LoadedStage:
        """The stage for a call that needs all results."""
        return self._full or self

    @cached_property
    def only_computes(self) -> bool:
        """Whether it runs only torch's own operators, and changes no weight."""
        stage = self.stage
        own = all(not node.function and node.op.startswith(("aten.", "python.")) for node in stage.graph.nodes)
        return own and not stage.once and stage.weights.keys().isdisjoint(stage.overwrites)

    @cached_property
    def layers(self) -> list[LoadedStage]:
        """The stage's layers, each loaded by itself."""
        parts = self._constants, self._precision, self.device, self._may_import
        return [LoadedStage(layer, *parts) for layer in self.stage.layers]

    def with_buffers_copied(self, weights: Values) -> Values:
        """Copy the buffers that the stage changes, for a run that must not move BatchNorm's statistics or the like."""
        return {**weights, **{name: weights[name].clone() for name in self.stage.overwrites if name in weights}}

    def _run(self, activation: Activation) -> Values:
        inputs = activation.inputs
        copies = {name: inputs[name].clone() for name in self.stage.overwrites if name in inputs}
        values = {**self._constants, **activation.weights, **inputs, **copies}
        apart = activation.weight_gradients
        operators = apart.operators_for(self.separable, activation.weights) if apart else {}
        operators, saving = {**operators, **self._operators, **(activation.operators or {})}, nullcontext()
        if activation.offloader:
            saving = self._fetching(activation.offloader, activation.weights, operators)
        with autocast(self.device, self._precision), saving:
            return self._interpreter.run(values, activation.draws, operators)

    def _fetching(self, offloader: Offloader, weights: Values, operators: dict[str, Callable[..., Any]]) -> Any:
        """Have the operators that read an offloaded weight fetch it. Returns the context to run them in."""
        offloaded = {name for name, weight in weights.items() if is_mapped(weight)}
        readers = [step for step in self._interpreter.steps(weights) if not offloaded.isdisjoint(step.reads())]
        order = dict.fromkeys(name for step in readers for name in step.reads() if name in offloaded)
        fetcher = Fetcher(offloader, [weights[name] for name in order])
        for step in readers:
            operators[step.name] = partial(fetcher.call, operators.get(step.name, step.function))
        return fetcher.saving() if offloaded else nullcontext()

    def as_leaves(self, inputs: Values) -> Values:
        """Detach the inputs, and have autograd collect the gradients of those that need one."""
        inputs = map_tensors(torch.Tensor.detach, inputs)
        for name in self.stage.differentiable:
            inputs[name].requires_grad_()
        return inputs

    def forward(
        self,
        inputs: Values,
        weights: Values,
        draws: Draws,
        *,
        train: bool,
        recompute: bool = False,
        weight_gradients: WeightGradients | None = None,
        offloader: Offloader | None = None,
        operators: Operators | None = None,
    ) -> tuple[Values, Activation]:
        """Run one micro-batch. Returns its detached outputs, and what its backward needs."""
        inputs = self.as_leaves(inputs) if train else map_tensors(torch.Tensor.detach, inputs)
        activation = Activation(inputs, weights, draws, weight_gradients, offloader, operators)
        later = replace(activation, weights=self.with_buffers_copied(weights)) if recompute else activation
        with torch.set_grad_enabled(train and not recompute):
            activation.outputs = outputs = self._run(activation)
        return map_tensors(torch.Tensor.detach, outputs), later

    def infer(self, inputs: Values, weights: Values, draws: Draws) -> Values:
        """Run a micro-batch of a stage that `only_computes` in inference mode, which spares each operator autograd's
        counting of views and versions. No backward may ever see the outputs."""
        with torch.inference_mode():
            outputs = self._run(Activation(inputs, weights, draws, None))
        return {
            name: value.detach() if getattr(value, "requires_grad", 0) else value for name, value in outputs.items()
        }

    def backward(
        self, activation: Activation, gradients: list[tuple[str, torch.Tensor]], *, summed_meanwhile: bool = False
    ) -> dict[str, torch.Tensor]:
        """Add to the weights' `.grad`, now or later, and return the gradients of the inputs that got one.

        `summed_meanwhile` says that another thread writes to each `.grad` as soon as it is whole.
        """
        if activation.weight_gradients:
            activation.weight_gradients.begin_backward()
        return self.propagate(activation, gradients, summed_meanwhile=summed_meanwhile)

    def propagate(
        self, activation: Activation, gradients: list[tuple[str, torch.Tensor]], *, summed_meanwhile: bool
    ) -> dict[str, torch.Tensor]:
        """Run this stage's part of a backward that has begun."""
        if not gradients:
            return {}
        with torch.enable_grad():
            outputs = self._run(activation) if activation.outputs is None else activation.outputs
        roots = [(outputs[name], gradient) for name, gradient in gradients if outputs[name].requires_grad]
        weights = map(activation.weights.__getitem__, self._may_share)
        first = [weight for weight in weights if weight.requires_grad and weight.grad is None]
        hooked = summed_meanwhile or not counts_storage_users()
        hooks = [weight.register_hook(_unshared) for weight in first if hooked]
        try:
            if roots:
                torch.autograd.backward([root for root, _ in roots], [g.to(root).expand_as(root) for root, g in roots])
        finally:
            for hook in hooks:
                hook.remove()
        for weight in () if hooked else first:  # This costs the host a tenth of what a hook does.
            if (grad := weight.grad) is not None and (grad.is_sparse or storage_users(grad) > 1):
                weight.grad = _unshared(grad)
        found = {name: activation.inputs[name].grad for name in self.stage.differentiable}
        return {name: gradient.to_dense() for name, gradient in found.items() if gradient is not None}
