"""Forward and backward of one stage, for one micro-batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from planner.program.interpret import Draws, Interpreter, autocast
from planner.program.model import Stage
from planner.program.nested import map_tensors
from planner.program.operators import MayImport, anything
from planner.runtime.backlog import Backlog, separable_operators

Values = dict[str, Any]


@dataclass
class Activation:
    """What a micro-batch holds between its forward and its backward."""

    inputs: Values
    weights: Values
    draws: Draws
    backlog: Backlog | None
    outputs: Values | None = None
    """None where the backward has to compute them again."""


class LoadedStage:
    def __init__(
        self,
        stage: Stage,
        constants: Mapping[str, torch.Tensor],
        precision: str | None,
        device: torch.device,
        may_import: MayImport = anything,
    ) -> None:
        self.stage, self.device, self._precision = stage, device, precision
        self._constants = {name: constants[name].to(device) for name in stage.constants}
        self._interpreter = Interpreter(stage.graph, device, may_import)
        self.separable = separable_operators(stage)

    def with_buffers_copied(self, weights: Values) -> Values:
        """For a run that must not move BatchNorm's statistics, or any other buffer."""
        return weights | {name: weights[name].clone() for name in self.stage.overwrites if name in weights}

    def _run(self, activation: Activation) -> Values:
        inputs = activation.inputs
        copies = {name: inputs[name].clone() for name in self.stage.overwrites if name in inputs}
        values, backlog = {**self._constants, **activation.weights, **inputs, **copies}, activation.backlog
        with autocast(self.device, self._precision):
            return self._interpreter.run(values, activation.draws, backlog.operators() if backlog else None)

    def forward(
        self,
        inputs: Values,
        weights: Values,
        draws: Draws,
        *,
        train: bool,
        recompute: bool = False,
        backlog: Backlog | None = None,
    ) -> tuple[Values, Activation]:
        inputs = map_tensors(lambda tensor: tensor.to(self.device).detach(), inputs)
        if train:
            for name in self.stage.differentiable:
                inputs[name].requires_grad_()
        activation = Activation(inputs, weights, draws, backlog)
        later = Activation(inputs, self.with_buffers_copied(weights), draws, backlog) if recompute else activation
        with torch.set_grad_enabled(train and not recompute):
            activation.outputs = outputs = self._run(activation)
        return map_tensors(torch.Tensor.detach, outputs), later

    def backward(self, activation: Activation, gradients: list[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """Adds to the weights' `.grad` or to the backlog, and returns the gradients of the inputs that got one."""
        if activation.backlog:
            activation.backlog.begin_backward()
        if not gradients:
            return {}
        with torch.enable_grad():
            outputs = self._run(activation) if activation.outputs is None else activation.outputs
        roots = [(outputs[name], gradient) for name, gradient in gradients if outputs[name].requires_grad]
        if roots:
            torch.autograd.backward([root for root, _ in roots], [g.to(root).expand_as(root) for root, g in roots])
        found = {name: activation.inputs[name].grad for name in self.stage.differentiable}
        return {name: gradient.to_dense() for name, gradient in found.items() if gradient is not None}
