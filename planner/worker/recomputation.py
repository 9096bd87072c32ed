"""Runs a stage one layer at a time, so that a layer can drop its activations and compute them again in its backward.

    forward     x0 ─[0]─ x1 ─[1]─ x2 ─[2]─▶     layers 0 and 1 keep only x0 and x1; layer 2 keeps all that it saves
    backward    back 2,   [1] again, back 1,   [0] again, back 0

Each layer is a stage of its own, so it draws the same random values and changes its buffers once, as under any cuts.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from planner.program.batch import Values
from planner.program.interpret import Draws
from planner.program.weight_gradients import WeightGradients
from planner.worker.devices import Device
from planner.worker.offload import Offloader
from planner.worker.stage import Activation, LoadedStage, Operators


class _Pass(NamedTuple):
    """One layer's forward, which waits for its backward."""

    layer: LoadedStage
    activation: Activation
    on_host: Callable[[], Values] | None
    """Gives the inputs that the activation lacks."""


@dataclass
class LayerActivations:
    """What a micro-batch holds between its forward and its backward, for each layer."""

    passes: list[_Pass]
    weight_gradients: WeightGradients | None
    device: Device

    def owes(self, weight: torch.Tensor) -> bool:
        """Whether a layer whose backward has yet to begin reads this weight."""
        return any(own is weight for each in self.passes for own in each.activation.weights.values())

    def backward(self, gradients: list[tuple[str, torch.Tensor]], *, summed_meanwhile: bool) -> dict[str, torch.Tensor]:
        """Run the layers' backwards, the last first, with the arguments and result of `LoadedStage.backward`."""
        if self.weight_gradients:
            self.weight_gradients.begin_backward()
        while self.passes:
            layer, activation, on_host = self.passes.pop()
            own = [each for each in gradients if each[0] in layer.stage.graph.outputs]
            gradients = [each for each in gradients if each[0] not in layer.stage.graph.outputs]
            if on_host and own:
                activation.inputs = layer.as_leaves({**activation.inputs, **self.device.upload(on_host())})
            gradients += layer.propagate(activation, own, summed_meanwhile=summed_meanwhile).items()
            del activation, on_host, own
        totals: dict[str, torch.Tensor] = {}
        for name, gradient in gradients:  # Several layers may read one of the batch's inputs.
            totals[name] = totals[name] + gradient if name in totals else gradient
        return totals


def forward_by_layer(
    loaded: LoadedStage,
    inputs: Values,
    weights: Values,
    draws: Draws,
    device: Device,
    *,
    recomputed: int,
    spills: bool,
    weight_gradients: WeightGradients | None,
    offloader: Offloader | None,
    operators: Operators | None = None,
) -> tuple[Values, LayerActivations]:
    """As `LoadedStage.forward` for training, with the first layers `recomputed`. If it `spills`, their inputs wait
    in the host's memory."""
    passes: list[_Pass] = []
    results: Values = {}
    crossing = {name: inputs[name] for name in loaded.stage.receives}
    for index, layer in enumerate(loaded.layers):
        stage, recomputes = layer.stage, index < recomputed
        if not (stage.graph.nodes or stage.results):  # It is the layer of another piece.
            continue
        outputs, activation = layer.forward(
            {**crossing, **{name: inputs[name] for name in stage.feeds}},
            {name: weights[name] for name in stage.weights},
            draws,
            train=True,
            recompute=recomputes,
            weight_gradients=weight_gradients,
            offloader=offloader,
            operators=operators,
        )
        on_host = None
        if spills and recomputes:
            on_host = device.download({name: activation.inputs.pop(name) for name in stage.receives})
        passes.append(_Pass(layer, activation, on_host))
        crossing = {name: outputs[name] for name in stage.sends}
        results.update({name: outputs[name] for name in stage.results})
    return {**results, **crossing}, LayerActivations(passes, weight_gradients, device)
