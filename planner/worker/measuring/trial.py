"""One layer with made-up weights and inputs, so that it can be tried anywhere without its model."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from planner.errors import PlannerError
from planner.program.batch import Values
from planner.program.compare import PERIOD, NoRandomness, pattern
from planner.program.function_state import operator_state
from planner.program.graph import Graph, Node, Traced, ref
from planner.program.interpret import Draws, Interpreter, autocast
from planner.program.known_libraries import runs_unknown_code
from planner.program.model import Stage
from planner.program.nested import map_tensors
from planner.program.operators import MayImport, anything, named_arguments, with_argument
from planner.program.settings import current_settings, without_tf32
from planner.program.weight_gradients import WeightGradients
from planner.program.widening import Float32Arithmetic
from planner.protocol.errors import LACKS_MEMORY
from planner.protocol.job_messages import TrialLayer
from planner.worker.devices import Device
from planner.worker.stage import Activation, LoadedStage

_SKETCH_ELEMENTS, _ELEMENTS_AT_ONCE = 4096, 2**18
_MOST_CHARACTERS = 400


def in_words(error: Exception) -> str:
    """An error on one line. A compiler's begins with a heading and a listing, and has its cause at the end."""
    if isinstance(error, PlannerError):
        return " ".join(str(error).split())
    first, *rest = [line.strip() for line in str(error).splitlines() if line.strip(" ^")] or [""]
    words = " ".join([first, *rest[-1:]]) if first.endswith(":") else first
    return f"{type(error).__name__}: {words[:_MOST_CHARACTERS]}" if words else type(error).__name__


def made_up(shape: list[int], dtype: torch.dtype, device: torch.device, scale: float = 1.0) -> torch.Tensor:
    """A tensor of fixed values without structure. Whole numbers are zero, which is a valid index everywhere."""
    tensor = torch.zeros(shape, dtype=dtype, device=device)
    if (dtype.is_floating_point or dtype.is_complex) and not tensor.is_meta:
        flat, period = tensor.view(-1), pattern([min(tensor.numel(), PERIOD)], tensor) * scale
        for start in range(0, len(flat), PERIOD):
            flat[start : start + PERIOD] = period[: len(flat) - start]
    return tensor


class Trial:
    """A `TrialLayer`, loaded on a device with its weights and inputs."""

    def __init__(
        self, layer: TrialLayer, device: torch.device, may_import: MayImport, known: dict[Any, Any] | None = None
    ) -> None:
        """Load the layer. Trials with one `known` share their made-up weights."""
        known = {} if known is None else known
        stage = layer.stage
        self.train: bool = layer.train
        self.loaded = LoadedStage(stage, {}, layer.autocast, device, may_import)
        values = map_tensors(lambda tensor: tensor.to(device).clone(), dict(layer.given))
        for name, (dtype, shape) in layer.made_up.items():
            fan_in = shape[-1] if name in stage.weights and len(shape) > 1 else 1
            layout = name, dtype, *shape
            values[name] = known[layout] if layout in known else made_up(shape, dtype, device, max(fan_in, 1) ** -0.5)
            if name in stage.weights:
                known[layout] = values[name]
        with torch.no_grad(), autocast(device, layer.autocast):
            values.update(Interpreter(layer.prepares, device, may_import).run(values))
        self.weights = {name: values[name].requires_grad_(name in layer.trainable) for name in stage.weights}
        self.inputs = {name: values[name] for name in (*stage.feeds, *stage.receives)}
        self._seeds: list[tuple[str, torch.Tensor]] | None = None

    def forward(self, weight_gradients: WeightGradients | None = None) -> tuple[Values, Activation]:
        """Run the layer's forward on its made-up inputs."""
        return self.loaded.forward(
            self.inputs, self.weights, Draws(0, 0), train=self.train, weight_gradients=weight_gradients
        )

    def seeds(self, activation: Activation) -> list[tuple[str, torch.Tensor]]:
        """Made-up gradients for the outputs that need one."""
        if self._seeds is None:
            outputs = (activation.outputs or {}).items()
            roots = [(name, value) for name, value in outputs if torch.is_tensor(value) and value.requires_grad]
            self._seeds = [(name, made_up(list(root.shape), root.dtype, root.device)) for name, root in roots]
        return self._seeds


def import_libraries(layer: TrialLayer, device: torch.device, may_import: MayImport) -> None:
    """Import what a layer calls, so that a library's code does not count as the layer's memory."""
    LoadedStage(layer.stage, {}, layer.autocast, device, may_import)


def idle_layer() -> TrialLayer:
    """A layer that does next to nothing, and so shows what a call costs by itself."""
    graph = Graph(nodes=(Node(name="y", op="aten.neg.default", args=(ref("x"),)),), outputs=("y",))
    stage = Stage(graph=graph, receives=("x",), sends=("y",), differentiable=("x",))
    return TrialLayer(stage, Graph(), {}, {"x": (torch.float32, [1])}, [], True, None, current_settings())


def sketch(
    layer: TrialLayer, device: torch.device, may_import: MayImport = anything, *, widened: bool = False
) -> Values | str:
    """A spread of each output and gradient, without randomness and at full precision; or why the layer fails.

    The layer runs in both ways that it may train: with autograd alone, and with its weight gradients deferred.
    `widened`, which is for the driver, computes in float32 what the layer has in half precision.
    """
    settings = {name: value for name, value in layer.settings.items() if not name.endswith(("tf32", "precision"))}
    forked = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
    try:
        with without_tf32(**settings), forked, NoRandomness():
            trial = Trial(_without_inner_dropout(layer), device, may_import)
            with Float32Arithmetic() if widened else nullcontext():
                plain = _sketch_run(trial, None)
                deferred = _sketch_run(trial, WeightGradients(trial.loaded.separable, defers=True))
    except Exception as error:
        return LACKS_MEMORY if Device.is_out_of_memory(error) else in_words(error)
    found = {**plain, **{f"{name}, with weight gradients deferred,": value for name, value in deferred.items()}}
    return {**found, **_operators_state(layer.stage.graph)}


def _operators_state(graph: Graph) -> Values:
    """What the custom operators of unknown code read beside their arguments. Made-up inputs need not show it."""
    found: Values = {}
    for node in filter(runs_unknown_code, graph.nodes):
        if node.function is None:
            found.update(
                {f"`{label}`, which {node.op} reads,": text for label, text in operator_state(node.op).items()}
            )
        elif isinstance(body := node.function.body, Traced):
            found.update({**_operators_state(body.forward), **_operators_state(body.backward)})
    return found


def _without_inner_dropout(layer: TrialLayer) -> TrialLayer:
    """Attention and RNNs drop out inside one kernel on a GPU, and by several operators on a CPU, so `NoRandomness`
    cannot make them agree."""

    def plain(node: Node) -> Node:
        rates = named_arguments(node).keys() & {"dropout_p", "dropout"} if node.draw is not None else ()
        return with_argument(node, min(rates), 0.0) if rates else node

    graph = Graph(nodes=tuple(map(plain, layer.stage.graph.nodes)), outputs=layer.stage.graph.outputs)
    return replace(layer, stage=layer.stage.model_copy(update={"graph": graph}))


def _sketch_run(trial: Trial, deferred: WeightGradients | None) -> Values:
    outputs, activation = trial.forward(deferred)
    gradients = trial.loaded.backward(activation, trial.seeds(activation))
    if deferred:
        deferred.settle()
    for name, weight in trial.weights.items():
        if weight.grad is not None:
            gradients[name], weight.grad = weight.grad, None
    found = {f"output {index}": value for index, value in enumerate(outputs.values())}
    found.update(
        {f"gradient {index}": gradients.get(name) for index, name in enumerate([*trial.inputs, *trial.weights])}
    )
    return map_tensors(_spread, found)


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    """Sums over strides, so that no element goes unseen."""
    flat = tensor.detach().to_dense().reshape(-1)
    dtype = torch.complex64 if flat.is_complex() else torch.float32
    if len(flat) <= _SKETCH_ELEMENTS:
        return flat.to(dtype).cpu()
    sums = flat.new_zeros(_SKETCH_ELEMENTS, dtype=dtype)
    for part in flat.split(_ELEMENTS_AT_ONCE):
        padded = torch.cat([part.to(dtype), sums.new_zeros(-len(part) % _SKETCH_ELEMENTS)])
        sums += padded.view(-1, _SKETCH_ELEMENTS).sum(0)
    return sums.cpu()
